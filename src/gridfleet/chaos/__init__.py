"""Seeded campaigns of faults against the fleet, each run verified by the invariant checker."""
