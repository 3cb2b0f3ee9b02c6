"""What a database says about its run. Nothing here writes."""
