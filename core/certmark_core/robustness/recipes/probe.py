"""SHIM"""

from certmark_core.robustness.probe import Probe, probe_size
