"""SHIM"""

from certmark_store.cleanup import collect_orphans, sweep_scratch
