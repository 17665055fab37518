"""SHIM"""

from certmark_core.claims.watermark.figures import (
    Radii,
    event_alpha,
    smoothed,
    deterministic,
    estimated,
)
