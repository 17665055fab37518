"""Architectures and model file readers."""
