"""Noise over weights, and counting what survives it."""
