"""The fleet's daemons, the model they share and the grid they work on."""
