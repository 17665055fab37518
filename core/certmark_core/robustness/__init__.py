"""Robustness to changed inputs: envelopes, attacks and recipes."""
