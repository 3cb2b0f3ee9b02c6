"""Seeded campaigns of faults against the fleet, each run judged by the checker."""
