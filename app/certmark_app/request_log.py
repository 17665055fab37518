"""SHIM"""

from certmark_app.middleware import log, RequestLog
