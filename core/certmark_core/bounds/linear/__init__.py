"""Planes that bound linear functions of a network's outputs while its input moves."""
