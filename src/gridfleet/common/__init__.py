"""What every daemon stands on: states, store, bus, clock, chance, settings and the loop."""
