"""Generates and runs the kernels of the decode steps' plans."""
