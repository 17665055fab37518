"""SHIM"""

from certmark_app.secret_files import log, API_KEY_FILE, ensure_api_key
