"""SHIM"""

from certmark_core.claims.departures import departures_of, basis_of
