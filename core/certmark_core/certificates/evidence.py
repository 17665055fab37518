"""SHIM"""

from certmark_core.claims.ownership.evidence import (
    Evidence,
    draft_evidence,
    recheck,
    check_evidence as check_claim,
    envelope_in,
)
