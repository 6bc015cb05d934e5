"""A change to a module after the first call is noticed."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn.modules import module as modules

import fuserope

from support.compare import assert_as_eager


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.up = nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 8)
        self.conv = nn.Conv2d(2, 2, 2)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = self.norm(x + self.up(x))
        y = self.conv(x.to(self.up.weight.dtype).view(1, 2, 4, 8))
        return y if y.is_contiguous() else -y


TOKENS = torch.arange(8)


def triple(module, *args):
    """Scales the result, the arguments or the gradients, whichever the hook may replace."""
    if type(module) is nn.Linear:
        given = args[0] if isinstance(args[-1], tuple) else args[-1]
        return tuple(x * 3 for x in given) if isinstance(given, tuple) else given * 3


HOOKS = {
    "forward": lambda m: m.register_forward_hook(triple),
    "pre": lambda m: m.register_forward_pre_hook(triple),
    "backward": lambda m: m.register_full_backward_hook(triple),
    "backward pre": lambda m: m.register_full_backward_pre_hook(triple),
    "global forward": lambda m: modules.register_module_forward_hook(triple),
    "global pre": lambda m: modules.register_module_forward_pre_hook(triple),
    "global backward": lambda m: modules.register_module_full_backward_hook(triple),
    "global backward pre": lambda m: modules.register_module_full_backward_pre_hook(triple),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_is_added_and_removed(kind):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def scenario(run):
        def call():
            y = run(x := torch.ones(2, 4, requires_grad=True))
            return torch.cat([y, *torch.autograd.grad(y.sum(), x)])

        before = call()
        with HOOKS[kind](model[0]):
            during = call()
        assert not torch.equal(before, during)
        return before, during, call()

    assert_as_eager(scenario, lambda x: model(x))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_backward_hook_is_added_to_a_call_that_turns_gradients_on():
    model = nn.Linear(4, 4)

    def scenario(run):
        def call():
            with torch.no_grad():
                y = run(x := torch.ones(2, 4, requires_grad=True))
            return torch.autograd.grad(y, x, torch.ones(2, 4))[0]

        before = call()
        with HOOKS["backward"](model):
            return before, call()

    assert_as_eager(scenario, torch.enable_grad()(lambda x: model(x)))


def test_another_instance_has_a_hook():
    plain, hooked = Model(), Model()
    hooked.up.register_forward_hook(triple)
    with torch.no_grad():
        scenario = lambda run: [run(model) for model in (plain, hooked, plain)]  # noqa: E731
        assert_as_eager(scenario, lambda m: m(TOKENS), options={"fuserope.capture": False})


def test_the_forward_of_a_class_is_replaced():
    class Layer(nn.Module):
        pass

    def scenario(run):
        Layer.forward = lambda self, x: x.sin()
        before = run(torch.ones(2))
        Layer.forward = lambda self, x: x.cos()
        return before, run(torch.ones(2))

    assert_as_eager(scenario, nn.Sequential(Layer()))


def test_a_buffer_and_a_plain_attribute_change_their_dtypes():
    holder = nn.Module()

    def scenario(run):
        holder.buffer, holder.plain = nn.Buffer(torch.rand(8)), torch.rand(8)
        results = [run(x := torch.rand(8).bfloat16()), run(x)]
        for tensor in (holder.buffer, holder.plain):
            tensor.data = tensor.data.bfloat16()
            results.append(run(x))
        return results

    assert_as_eager(scenario, lambda x: x * holder.buffer + holder.plain)


def replace_data(model, change):
    model.embed.weight.data = change(model.embed.weight.data)


CHANGES = {
    "half": lambda m: m.half(),
    "channels last": lambda m: m.to(memory_format=torch.channels_last),
    "strides": lambda m: replace_data(m, lambda x: x.T.contiguous().T),
    "shape": lambda m: replace_data(m, lambda x: x.repeat(2, 1)),
    "frozen": lambda m: m.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_weight_changes_in_place(change, device):
    model, tokens = Model().to(device, torch.bfloat16), TOKENS.to(device)
    compiled = torch.compile(model, backend="fuserope", options={"fuserope.capture": False})
    with fuserope.record() as report, torch.no_grad():
        for _ in range(3):
            compiled(tokens)
        CHANGES[change](model)
        torch.testing.assert_close(compiled(tokens), model(tokens), rtol=0, atol=0)
    assert len(report.graphs) == 2


@pytest.mark.gpu
def test_a_model_moves_to_another_device():
    model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.GELU()).requires_grad_(False)

    def run(tokens):
        return model(tokens.to(model[0].weight.device))

    compiled = torch.compile(run, backend="fuserope")
    for device in ("cpu", "cpu", "cuda", "cuda", "cpu"):
        model.to(device)
        assert torch.equal(compiled(TOKENS), run(TOKENS))


def test_equal_models_share_one_graph():
    model = Model()
    with fuserope.record() as report, torch.no_grad():
        for instance in (model, copy.deepcopy(model), model):
            torch.compile(instance, backend="fuserope")(TOKENS)
    assert len(report.graphs) == 1


def test_other_backends_keep_their_guards():
    model, counter = Model(), CompileCounter()
    with torch.no_grad():
        torch.compile(model, backend="fuserope")(TOKENS)
        (compiled := torch.compile(model, backend=counter))(TOKENS)
        model.up.register_forward_hook(triple)
        compiled(TOKENS)
    assert counter.frame_count == 1


def test_the_sign_of_a_zero_is_guarded():
    compiled = torch.compile(lambda x, s: x / s + 1, backend="fuserope", dynamic=False)
    assert [compiled(torch.ones(1), s).item() for s in (0.0, -0.0)] == [torch.inf, -torch.inf]
