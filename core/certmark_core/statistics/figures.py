"""SHIM"""

from certmark_core.claims.watermark.figures import (
    COLLAPSE_RATE,
    weight_scale,
    accuracy_at,
    required_radius,
    meets,
    control_counts,
    is_collapsed,
    figures,
)
from certmark_core.claims.curves import median
