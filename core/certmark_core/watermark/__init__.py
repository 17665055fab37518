"""Triggers, and what is done with them."""
