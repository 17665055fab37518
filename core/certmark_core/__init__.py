"""The mathematics of certmark, and the readers of models and data."""
