"""SHIM"""

from certmark_worker.embedded import Supervisor
