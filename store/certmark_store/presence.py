"""SHIM"""

from certmark_store.heartbeat import DRAWS, SHARD_BUCKETS, SHARD_SECONDS, live_devices, shard_bucket
