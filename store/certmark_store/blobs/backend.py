"""SHIM"""

from certmark_store.blobs import BlobsUnreachableError
