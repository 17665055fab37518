"""The process that claims shards and runs the core on them."""
