"""The `certmark` command."""
