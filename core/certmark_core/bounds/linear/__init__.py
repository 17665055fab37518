"""Planes that bound a classifier's margins while its input moves."""
