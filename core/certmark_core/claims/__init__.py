"""Each kind of signed statement, and the registry of them all. No torch."""
