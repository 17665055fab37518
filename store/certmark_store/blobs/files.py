"""SHIM"""

from certmark_store.blobs import Blobs, DamagedBlobError, StoredFile, prefix
