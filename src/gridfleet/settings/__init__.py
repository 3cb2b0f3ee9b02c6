"""The settings that all daemons and services share."""
