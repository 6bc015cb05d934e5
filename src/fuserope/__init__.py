"""A ``torch.compile`` backend that fuses a model and keeps eager's bits.

model = torch.compile(model, backend="fuserope")
"""

from fuserope import backend as _backend
from fuserope import ops, testing
from fuserope.deploy.export import rewrite
from fuserope.deploy.inductor import InductorPass
from fuserope.explain import explain, record
from fuserope.ir.remarks import Reason
from fuserope.passes.definitions import define
from fuserope.report.report import Report

__version__ = "0.2.0"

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
