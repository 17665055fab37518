"""SHIM"""

from certmark_core.claims.ownership.commitment import (
    SALT_BYTES,
    digest,
    write_triggers,
    read_seal,
    open_seal,
    trusted_commitment,
)
