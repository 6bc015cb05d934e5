"""A ``torch.compile`` backend that runs norm and RoPE as one bit-exact kernel.

model = torch.compile(model, backend="fuserope")
"""

from fuserope import backend as _backend
from fuserope import ops, testing
from fuserope.explain import explain, record
from fuserope.ir.remarks import Reason
from fuserope.report.report import Report

_backend.register()

__all__ = ["Reason", "Report", "explain", "ops", "record", "testing"]
