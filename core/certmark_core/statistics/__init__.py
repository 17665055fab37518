"""Confidence bounds, radius formulas and the ownership test."""
