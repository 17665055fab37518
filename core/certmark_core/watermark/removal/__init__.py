"""Attacks on a watermark, and how they compare with its certificate."""
