"""The noise families, one to a file. Nothing here may import torch or numba."""
