"""Each rule that moves elements, against the real op: by the evaluator, and as PyTorch ops."""

import itertools

import pytest
import torch

from fuserope.graph.examples import example
from fuserope.graph.flow import Flow
from fuserope.graph.rules import RULES, Kind, op_name
from fuserope.graph.trace import Mode, Tracer
from fuserope.graph.translate import Translator
from fuserope.ir import index
from fuserope.ir.elements import Evaluator
from fuserope.ir.index import Box
from fuserope.ir.sizes import Hints
from fuserope.kernels.reference import Reference

from support.plans import dynamo_graph

aten = torch.ops.aten


def written(blank):
    def function(x):
        out = blank(x)
        out[..., 0::2] = x[..., 3:]
        out[..., 1::2].copy_(x[..., :3])
        return out

    return function


def half_written(blank):
    def function(x):
        out = blank(x)
        out[:, 1:3] = x[:, :2]
        return out

    return function


def assigned(write):
    def function(x):
        out = x.flip(0)
        write(out, x)
        return out

    return function


def as_complex(x):
    return torch.view_as_complex(x.unflatten(-1, (3, 2)))


# Each takes x[2, 4, 6].
MOVES = {
    "view": lambda x: x.view(8, 3, 2),
    "reshape of a transpose": lambda x: x.transpose(0, 1).reshape(4, 12),
    "squeeze": lambda x: x[:, :1].squeeze(1).unsqueeze(-1),
    "alias": lambda x: aten._reshape_alias(aten.alias(x).detach(), [8, 6], [6, 1]),
    "lift": lambda x: aten.lift_fresh_copy(aten.lift_fresh(x)),
    "expand": lambda x: x[:, :1].expand(3, 2, 5, 6),
    "permute": lambda x: x.permute(2, 0, -2),
    "t": lambda x: x[1].t(),
    "slice": lambda x: x[:, -3:, 1:5:2],
    "slice past the ends": lambda x: x[-9:, 1:99],
    "select": lambda x: x.select(-1, -2),
    "split": lambda x: torch.cat(x.split(4, -1)[::-1], -1),
    "split with sizes": lambda x: x.split([1, 3], 1)[1],
    "unbind": lambda x: torch.stack(x.unbind(1)[::-1], -1),
    "slice_scatter": lambda x: x.slice_scatter(x[..., :2], -1, 1, 5, 2),
    "select_scatter": lambda x: x.select_scatter(x[:, 0], 1, -2),
    "slice_backward": lambda x: aten.slice_backward(x, [2, 4, 15], -1, 2, 14, 2),
    "select_backward": lambda x: aten.select_backward(x, [2, 3, 4, 6], 1, -2),
    "convert": lambda x: torch.ops.prims.convert_element_type(x, torch.float64),
    "flip": lambda x: x.flip(0, -1),
    "roll": lambda x: x.roll((1, -2), (1, 2)),
    "repeat": lambda x: x.repeat(2, 1, 1, 3),
    "repeat_interleave": lambda x: x.repeat_interleave(2, -1),
    "stack": lambda x: aten.stack([x, x.flip(1)], 1),
    "complex": lambda x: torch.view_as_real(torch.complex(x[..., :3], x[..., 3:])),
    "conjugate": lambda x: torch.view_as_real(as_complex(x).conj().clone()),
    "imaginary part": lambda x: as_complex(x).imag,
    "cast": lambda x: x.double(),
    "where": lambda x: torch.where(torch.arange(6) % 3 == 0, x, x.flip(-1)),
    "index": lambda x: x[..., torch.arange(6) ^ 1],
    "index by a list": lambda x: x[:, [2, 3, 0, 1]],
    "index_select": lambda x: x.index_select(2, torch.arange(6).roll(3)),
    "gather": lambda x: x.gather(2, (torch.arange(6) ^ 1).expand(2, 4, 6)),
    "index twice": lambda x: x[:, [2, 3], [5, 0]],
    "indices that are apart": lambda x: x[None].transpose(0, 1)[:, [0, 0], :, [0, 2]],
    "index_put": assigned(lambda out, x: out.__setitem__((..., [4, 1, 0]), x[..., :3])),
    "index_copy": assigned(lambda out, x: out.index_copy_(2, torch.arange(6).roll(2), x)),
    "fill": assigned(lambda out, x: (out[0].fill_(2), out[:, 1].zero_())),
    "as_strided": lambda x: x.as_strided((2, 3, 2), (24, 6, 3), 7),
    "pad": lambda x: torch.nn.functional.pad(x, (1, -2, 0, 1), value=3.0),
    "ones": half_written(lambda x: torch.ones(x.shape)),
    "ones_like": half_written(torch.ones_like),
    "new_ones": half_written(lambda x: x.new_ones(x.shape)),
    "full": half_written(lambda x: torch.full(x.shape, 0.5)),
    "full_like": half_written(lambda x: torch.full_like(x, -2)),
    "new_full": half_written(lambda x: x.new_full(x.shape, 7)),
    "scalar_tensor": half_written(lambda x: torch.scalar_tensor(4).expand(x.shape).clone()),
    "empty": written(lambda x: torch.empty(x.shape)),
    "empty_like": written(torch.empty_like),
    "empty_strided": written(lambda x: torch.empty_strided(x.shape, (1, 2, 8))),
    "new_empty": written(lambda x: x.new_empty(x.shape)),
    "new_empty_strided": written(lambda x: x.new_empty_strided(x.shape, x.stride())),
    "zeros": half_written(lambda x: torch.zeros(x.shape)),
    "zeros_like": half_written(torch.zeros_like),
    "new_zeros": half_written(lambda x: x.new_zeros(x.shape)),
}


def translated(function, x):
    """The plan of the whole function, and the ops that its nodes dispatch."""
    with torch.no_grad():
        flow = Flow(dynamo_graph(function, x), Mode.current(), Tracer())
        translator, ops = Translator(flow, ()), set()
        for node in flow.graph.nodes:
            constant = getattr(example(node), "dtype", None) in (torch.int64, torch.bool)
            if node.op.startswith("call") and not constant:
                translator.run(node)
                trace = flow.facts[node].trace
                ops |= {op_name(step.op) for step in (trace.steps if trace else ())}
        return translator.plan(flow.graph.output_node().all_input_nodes, "cpu"), ops


def evaluated(term, point, x):
    if term.op == "load":
        return float(x[tuple(coordinate.at(point) for coordinate in term.attrs[1])])
    if term.op == "number":
        return term.attrs[0]
    (arg,) = term.args
    return {"cast": 1, "neg": -1}[term.op] * evaluated(arg, point, x)


@pytest.mark.parametrize("name", MOVES)
def test_rule_agrees_with_the_op(name):
    x = torch.arange(1.0, 49.0).view(2, 4, 6)
    want, (plan, _) = MOVES[name](x), translated(MOVES[name], x)
    value, got = plan.outputs[0].value, torch.full_like(want, torch.nan)
    for box, term in Evaluator(Hints(()), "cpu").pieces(value, Box.covering("at", value.shape)):
        for point in index.points(box.vars):
            got[tuple(coordinate.at(point) for coordinate in box.index)] = evaluated(term, point, x)
    assert torch.equal(got, want)
    if want.is_contiguous():
        assert torch.equal(Reference(plan)(x)[0], want)


def test_every_such_rule_is_tested():
    moving = Kind.VIEW | Kind.COPY | Kind.JOIN | Kind.CAST | Kind.BLANK
    tested = (translated(function, torch.randn(2, 4, 6))[1] for function in MOVES.values())
    rules = {name for name, rule in RULES.items() if rule.kind & moving}
    assert not rules - set(itertools.chain(*tested))
