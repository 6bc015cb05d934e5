"""Calls of `scaled_dot_product_attention`, and cheaper operands for them."""
