"""From users' files to one validated scenario."""
