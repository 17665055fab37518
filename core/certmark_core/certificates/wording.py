"""SHIM"""

from certmark_core.certificates.formatting import figure, percent, visible
