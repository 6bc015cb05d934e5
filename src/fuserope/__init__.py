"""A ``torch.compile`` backend that runs norm and RoPE as one bit-exact kernel.

model = torch.compile(model, backend="fuserope")
"""

from fuserope import backend as _backend

_backend.register()

__all__: list[str] = []
