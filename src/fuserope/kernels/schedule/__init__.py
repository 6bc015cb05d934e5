"""Decides which program of a launch computes which elements."""
