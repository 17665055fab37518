"""SHIM"""

from certmark_core.claims.watermark.statement import (
    WatermarkCertificate,
    draft_certificate,
    recheck,
)
