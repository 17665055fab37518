"""SHIM"""

from certmark_core.claims.inputs.statement import InputsCertificate, draft_certificate, recheck
