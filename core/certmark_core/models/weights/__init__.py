"""Files that hold bare weights, and how their tensors find their places in a network."""
