"""Explains what was not fused: near misses of RoPE, and the ops that are left with ATen."""
