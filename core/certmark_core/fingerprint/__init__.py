"""Secret patterns in the weights: making them, looking for them, and trying to remove them."""
