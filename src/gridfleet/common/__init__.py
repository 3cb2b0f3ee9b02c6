"""What all daemons share: states, store, bus, clocks, random numbers, settings and the loop."""
