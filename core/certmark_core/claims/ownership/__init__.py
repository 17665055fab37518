"""The commitment to a trigger set's labels, and the evidence that a suspect knows them."""
