"""Branch and bound: settle a property, or an input, that one pass of bounds leaves open."""
