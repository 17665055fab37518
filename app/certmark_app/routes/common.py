"""SHIM"""

from certmark_app.routes.dependencies import (
    Cursor,
    Limit,
    Sha256,
    DEFAULT_LIMIT,
    Download,
    download,
)
