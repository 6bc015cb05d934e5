"""Prints scheduled sections as Triton or C++."""
