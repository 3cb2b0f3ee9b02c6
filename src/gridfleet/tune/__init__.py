"""`gridfleet tune`: the search for the best policy, on the sweep's runner and results file."""
