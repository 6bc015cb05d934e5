"""Recognises the decode steps of linear-attention layers: gated delta rule and convolution."""
