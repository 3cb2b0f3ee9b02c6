"""Ways to run the fleet: on virtual time, as processes, or one daemon at a time."""
