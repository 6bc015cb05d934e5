"""A ``torch.compile`` backend that fuses a model and keeps eager's bits.

model = torch.compile(model, backend="fuserope_eager")
"""

from fuserope import backend as _backend
from fuserope import ops, testing
from fuserope.deploy import InductorPass, rewrite
from fuserope.explain import explain, record
from fuserope.ir.remarks import Reason
from fuserope.passes.definitions import define
from fuserope.report.report import Report

_backend.register()

__all__ = [
    "InductorPass",
    "Reason",
    "Report",
    "define",
    "explain",
    "ops",
    "record",
    "rewrite",
    "testing",
]
