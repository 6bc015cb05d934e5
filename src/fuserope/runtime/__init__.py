"""Runs a rewritten graph."""
