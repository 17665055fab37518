"""SHIM"""

from certmark_store.lookup import ID_PATTERN, find_certificate, find_job, find_upload, page, standing_certificate
