"""SHIM"""

