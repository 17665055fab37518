"""SHIM"""

from certmark_core.models.networks import plain_network
