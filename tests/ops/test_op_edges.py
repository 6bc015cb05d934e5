"""At the edges of their arguments, the public ops agree with their references."""

import itertools
import random

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from fuserope import ops
from fuserope.kernels.launch import specialise
from fuserope.kernels.launch.binaries import Kernel
from fuserope.kernels.launch.fallback import Fallback
from fuserope.ops import conv, delta
from fuserope.testing import assert_fuses

from support.compare import assert_as_eager
from support.decode_ops import delta_tokens, randn
from support.decode_steps import concatenated, conv_inputs, delta_inputs, in_place

TOKENS, SLOTS = 9, 5
PARAMETERS = {
    "causal_conv1d": ["x", "conv_state", "weight"],
    "gated_delta_rule": ["q", "k", "v", "g", "beta", "initial_state"],
}
both_ops = pytest.mark.parametrize("name", PARAMETERS)


def arguments(name, device):
    """For packed tokens."""
    if name == "causal_conv1d":
        tensors = [randn(*shape, device=device) for shape in [(TOKENS, 8), (SLOTS, 8, 3), (8, 4)]]
    else:
        tensors = [*delta_tokens(1, TOKENS, device), randn(SLOTS, 2, 16, 12, device=device)]
    return dict(zip(PARAMETERS[name], tensors))


def assert_as_reference(name, make, starts):
    """`make` gives the arguments. The reference gets copies, in which nothing overlaps."""
    ours = make()
    theirs = {key: x.clone() for key, x in ours.items()}
    starts = torch.tensor(starts, device=next(iter(ours.values())).device)
    got = getattr(ops, name)(**ours, query_start_loc=starts)
    want = getattr(ops, f"{name}_reference")(**theirs, query_start_loc=starts)
    (state,) = (key for key in ours if key.endswith("state"))
    assert_close((got, ours[state]), (want, theirs[state]), rtol=1e-4, atol=1e-4)


@both_ops
def test_starts_in_any_order(name, device):
    rng, tried = random.Random(0), [[0, 2, 4, -1], [0, 2, 4, 0, 0], [5, 7, 0, 2], [3], [99, -1]]
    while len(tried) < 14:
        starts = [rng.randint(-2, TOKENS + 2) for _ in range(rng.randint(2, SLOTS))]
        covered = [t for a, b in itertools.pairwise(starts) for t in range(a, b)]
        tried += [starts] * (len(covered) == len(set(covered)))
    for starts in tried:
        torch.full((TOKENS * 24,), torch.nan, device=device)  # the result may get this memory
        assert_as_reference(name, lambda: arguments(name, device), starts)


@pytest.mark.parametrize(
    ("name", "inside"),
    [
        ("causal_conv1d", "x"),
        ("causal_conv1d", "weight"),
        ("gated_delta_rule", "k"),
        ("gated_delta_rule", "v"),
    ],
)
def test_an_argument_inside_the_state_is_read_before_any_write(name, inside, device):
    def make():
        given = arguments(name, device)
        (state,) = (x for key, x in given.items() if key.endswith("state"))
        return given | {inside: state.view(-1)[: given[inside].numel()].view_as(given[inside])}

    assert_as_reference(name, make, [0, 3, 6, 9])


@both_ops
@pytest.mark.parametrize("suffix", ["", "_reference"])
def test_a_missing_tensor_is_named(suffix, name):
    for missing in PARAMETERS[name]:
        given = arguments(name, "cpu") | {missing: None}
        with pytest.raises(TypeError, match=f"^{missing} must be a tensor, not NoneType"):
            getattr(ops, name + suffix)(**given, query_start_loc=torch.tensor([0, TOKENS]))


def test_a_tangent_is_refused():
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="weight has a tangent"):
        x, state, weight = arguments("causal_conv1d", "cpu").values()
        ops.causal_conv1d(x[:2], state, forward_ad.make_dual(weight, weight))


def test_bfloat16_denormals_are_kept(device):
    args = [torch.full_like(x, 1e-40) for x in conv_inputs(device, dtype=torch.bfloat16)]
    assert_fuses(concatenated, *args, count=1)
    x, weight, _, state = args
    assert ops.causal_conv1d(x, state, torch.ones_like(weight)).gt(0).all() and state.gt(0).all()


def full_disk(*_):
    raise OSError(28, "No space left on device")


@both_ops
def test_an_op_whose_kernel_fails_runs_its_reference(name, kernel_device, monkeypatch):
    monkeypatch.setattr((conv if name == "causal_conv1d" else delta).OP, "fallback", Fallback())
    monkeypatch.setattr(specialise, "_LOADED", type(specialise._LOADED)(8))
    monkeypatch.setattr(Kernel, "load", full_disk)
    with pytest.warns(RuntimeWarning, match="PyTorch ops replace it"):
        assert_as_reference(name, lambda: arguments(name, kernel_device), [0, 4, 9])


def test_a_step_whose_kernel_fails_later_runs_as_pytorch_ops(kernel_device, monkeypatch):
    def scenario(run):
        run(*delta_inputs(kernel_device, values=20))
        q, *rest = delta_inputs(kernel_device, values=20)
        misaligned = torch.cat([q.new_zeros(1), q.flatten()])[1:].view_as(q)
        with monkeypatch.context() as patch:
            patch.setattr(Kernel, "load", full_disk)
            return run(misaligned, *rest), rest[-1]

    with pytest.warns(RuntimeWarning, match="PyTorch ops replace it"):
        assert assert_as_eager(scenario, in_place).fused
