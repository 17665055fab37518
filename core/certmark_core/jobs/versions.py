"""SHIM"""

from certmark_core.jobs.drafting import versions
