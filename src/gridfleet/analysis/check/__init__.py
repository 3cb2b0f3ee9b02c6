"""What a scenario's timers imply, worked out without running it."""
