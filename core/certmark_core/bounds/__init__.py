"""Interval and linear bounds on what a graph computes."""
