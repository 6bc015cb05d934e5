"""Kernels for the decode steps: two handwritten ones, and those generated from plans."""
