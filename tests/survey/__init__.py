"""Tries fuserope on every model family that builds at a tiny size; see docs/coverage.md."""
