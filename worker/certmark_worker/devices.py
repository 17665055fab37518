"""SHIM"""

from certmark_worker.loop import usable_devices
