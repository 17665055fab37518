"""SHIM"""

from certmark_worker.cluster import answers_here, run_worker
