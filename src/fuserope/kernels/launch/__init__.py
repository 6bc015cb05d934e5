"""Builds printed kernels, and launches them with little host time."""
