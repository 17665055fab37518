"""SHIM"""

from certmark_core.noise.families import FAMILIES
from certmark_core.noise.families import family_of
from certmark_core.noise.gaussian import Gaussian
from certmark_core.noise.law import Noise
from certmark_core.noise.mollifier import Mollifier
