"""The simulated services. Each is a library over its own tables."""
