"""A seeded differential fuzzer: random programs, compared with eager. See `__main__`."""
