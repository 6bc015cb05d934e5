"""Attention of one token to a cache, for the backend that need not have eager's bits."""
