"""SHIM"""

from certmark_core.claims.inputs.figures import accuracy_at, input_figures
