"""Nodes and their attempts, after CRAB3 (https://github.com/dmwm/CRABServer)."""
