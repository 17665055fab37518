"""The `certify_property` job."""
