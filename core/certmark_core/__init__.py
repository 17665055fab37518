"""The mathematics of certmark, and the readers of models and data."""

__version__ = "0.2.0"
