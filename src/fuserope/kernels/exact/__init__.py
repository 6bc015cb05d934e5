"""Finds the formulas that have ATen's bits on a device, and compares results."""
