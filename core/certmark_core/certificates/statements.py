"""SHIM"""

from certmark_core.claims.registry import complete, check_certificate, CheckedCertificate
