"""The HTTP API, which also holds the signing key."""
