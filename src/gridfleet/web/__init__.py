"""Pages, reports, and the routes that stand in for real servers."""
