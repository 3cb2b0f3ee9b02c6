"""Jobs and their files, after BNL's CRS batch system."""
