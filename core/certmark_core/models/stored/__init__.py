"""A model's tensors as its files store them, read and rewritten with no need for a graph."""
