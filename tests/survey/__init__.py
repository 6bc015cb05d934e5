"""Compares every model family that builds at a tiny size with eager; see docs/coverage.md."""
