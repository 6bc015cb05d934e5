"""Makes plans into checked `torch.ops.fuserope` operators."""
