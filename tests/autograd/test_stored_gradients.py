"""The ops of a rewritten program have eager's gradients."""

import pytest
import torch
from torch.autograd import grad
from torch.autograd.functional import jacobian
from torch.fx.experimental.proxy_tensor import make_fx

import fuserope
from fuserope.deploy.stored_nodes import load_nodes
from fuserope.ir.plan_text import dump_op, load_op

from support.gradients import FUNCTIONS, gate, is_fused, leaves, narrowing, penalised, tanh
from support.programs import rope


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, w):
        return self.function(x, w)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_exported_program_has_eagers_gradients(function, device, one_thread, tmp_path, caplog):
    def scenario(run):
        torch.manual_seed(0)
        found = []
        for rows in (6, 1, 9):
            args = leaves(device, rows)
            with narrowing():
                hooked = run(*args)
            found += [grad(y.square().sum(), args) for y in (run(*args), hooked)]
        return found, penalised(run, args), jacobian(run, tuple(args), vectorize=True)

    sizes = {0: torch.export.Dim("rows")}, None
    program = torch.export.export(Module(function), tuple(leaves(device)), dynamic_shapes=sizes)
    with fuserope.record() as report:
        torch.export.save(fuserope.rewrite(program), tmp_path / "program.pt2")
    with caplog.at_level("INFO", "fuserope"):
        got = scenario(torch.export.load(tmp_path / "program.pt2").module())
    assert is_fused(report) and "runs unfused" not in caplog.text
    torch.testing.assert_close(got, scenario(function), rtol=0, atol=0)


def test_a_rewritten_graph_under_transforms_and_aot_autograd():
    x, w = args = leaves("cpu", rows=7)  # so that Dynamo is the first to call this op
    rewritten = fuserope.rewrite(make_fx(gate, tracing_mode="fake")(x.detach(), w.detach()))

    def scenario(run):
        compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
        return (
            torch.func.grad(lambda x: run(x, w).sum())(x),
            torch.func.jvp(run, (x, w), (x.sin(), w.sin())),
            grad(compiled(x, w).sum(), args),
            penalised(run, args),
        )

    torch.testing.assert_close(scenario(rewritten), scenario(gate), rtol=0, atol=0)


def test_a_stored_write_passes_its_gradient_to_the_target():
    def function(x, cos, sin, cache):
        cache[1:] = rope(x, cos, sin)
        return cache.cumsum(0)

    args = [torch.randn(n, 8) for n in (5, 5, 5, 6)]
    rewritten = fuserope.rewrite(make_fx(function, tracing_mode="fake")(*args))
    assert "stored_writing" in rewritten.code
    x = args[0].requires_grad_()
    got, want = (
        grad(f(*args[:3], args[3].clone()).square().sum(), x) for f in (rewritten, function)
    )
    assert torch.equal(*got, *want)


def stored_call(function, args):
    rewritten = fuserope.rewrite(make_fx(function, tracing_mode="fake")(*args))
    (call,) = (node for node in rewritten.graph.nodes if "stored" in str(node.target))
    return rewritten, call


def test_a_call_without_its_nodes_has_the_gradients_of_its_plan():
    rewritten, call = stored_call(tanh, args := leaves("cpu"))
    call.update_arg(0, dump_op(load_op(call.args[0])[1]))
    rewritten.recompile()
    torch.testing.assert_close(penalised(rewritten, args), penalised(tanh, args))


@pytest.mark.parametrize(("old", "new"), [("aten.tanh.", "aten.tan."), ('"nodes"', '"notes"')])
def test_damage_to_the_nodes_is_refused(old, new):
    text = stored_call(tanh, leaves("cpu"))[1].args[0]
    with pytest.raises(ValueError, match="damaged"):
        load_op(text.replace(old, new))


@pytest.mark.parametrize("target", ["eval", "os.path.join", "prims.add.default", "aten.add.name"])
def test_stored_nodes_name_only_aten_ops(target):
    with pytest.raises(ValueError, match="damaged"):
        load_nodes([[target, [], [], []], ["output", [[{"node": 0}]], [], []]])
