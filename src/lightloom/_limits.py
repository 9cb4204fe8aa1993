"""Bounds that the library and the command line share. Nothing here imports PyTorch."""

# PyTorch's CPU generator ignores the higher bits, so larger seeds would repeat smaller ones.
MAX_SEED = 2**32 - 1
# The largest count that float64 holds exactly.
MAX_SHOTS = 2**53
