"""Signed statements, and how to check one."""
