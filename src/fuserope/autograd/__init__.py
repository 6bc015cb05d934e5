"""The backward pass of a fused region: the ops that autograd would run, traced and fused."""
