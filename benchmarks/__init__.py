"""Benchmarks. Every figure is a ratio within one run."""
