"""SHIM"""

from certmark_core.certificates.envelope import expect, parse
from certmark_core.claims.kinds import draft, SIGNATURE_LIMIT, ARITHMETIC_LIMIT, FLOAT32_LIMIT
