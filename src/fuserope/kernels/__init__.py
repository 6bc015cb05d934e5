"""Runs plans, as generated Triton kernels or as PyTorch ops. Knows nothing of FX."""
