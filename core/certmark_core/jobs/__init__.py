"""Job kinds: each is a schema and two functions."""
