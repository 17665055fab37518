"""Policies: what a model must be certified for, decided online or from certificates alone."""
