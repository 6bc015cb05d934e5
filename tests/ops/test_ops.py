"""The public ops under torch's own machinery. Their arithmetic is tested in kernels/decode."""

import random

import pytest
import torch
from torch.testing import assert_close

from fuserope import ops

from support.decode_ops import (
    DRAFTS,
    SLOTS,
    delta_tokens,
    on_device,
    randn,
    random_metadata,
    same_bits,
)
from support.marks import with_and_without_inductor

ROWS, TOKENS, DIM = 3, 10, 136


def conv_call(device):
    """The op's name, its tensors with the state last, and its options."""
    x, weight = randn(TOKENS, DIM, device=device), randn(DIM, 4, device=device)
    state = randn(SLOTS, DIM, 2 + DRAFTS, device=device)
    return "causal_conv1d", {"x": x, "weight": weight, "conv_state": state}, {"activation": "silu"}


def delta_call(device):
    tensors = dict(zip(("q", "k", "v", "g", "beta"), delta_tokens(1, TOKENS, device)))
    tensors["initial_state"] = randn(SLOTS, 2, 16, 12, device=device)
    return "gated_delta_rule", tensors, {"use_qk_l2norm_in_kernel": True}


both = pytest.mark.parametrize("make", [conv_call, delta_call])


def metadata_for(make, rng, device):
    return on_device(random_metadata(rng, ROWS, TOKENS, make is delta_call), device)


@both
def test_opcheck(make, device):
    name, tensors, options = make(device)
    op = getattr(torch.ops.fuserope, name).default
    written = [x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]
    assert written == list(tensors)[-1:]
    torch.library.opcheck(op, (), tensors | options | metadata_for(make, random.Random(0), device))


@both
@with_and_without_inductor
def test_under_torch_compile(make, options, device):
    name, tensors, keywords = make(device)
    copies = {key: tensor.clone() for key, tensor in tensors.items()}
    metadata, op = metadata_for(make, random.Random(0), device), getattr(ops, name)
    compiled = torch.compile(
        lambda given: op(**given, **keywords), backend="fuserope", fullgraph=True, options=options
    )
    assert torch.equal(compiled(tensors | metadata), op(**copies, **metadata, **keywords))
    assert_close(tensors, copies, rtol=0, atol=0)


@both
def test_autograd_sees_the_write(make, kernel_device):
    name, tensors, options = make(kernel_device)
    state = list(tensors.values())[-1]
    product = (state * torch.ones((), device=kernel_device, requires_grad=True)).sum()
    getattr(ops, name)(**tensors, **options)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@both
@pytest.mark.gpu
def test_one_captured_graph_follows_its_metadata(make):
    name, tensors, options = make("cuda")
    op, reference = getattr(ops, name), getattr(ops, f"{name}_reference")
    rng, (*inputs, state_name) = random.Random(0), tensors
    state, metadata = tensors[state_name], metadata_for(make, rng, "cuda")
    op(**tensors, **metadata, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = op(**tensors, **metadata, **options)
    for _ in range(100):
        fresh = make("cuda")[1] | metadata_for(make, rng, "cuda")
        for key in (*inputs, *metadata):
            (tensors | metadata)[key].copy_(fresh[key])
        expected, before = state.clone(), state.clone()
        want = reference(**tensors | {state_name: expected}, **metadata, **options)
        out.fill_(torch.nan)
        graph.replay()
        assert_close(out, want)
        assert_close(state, expected)
        unused = (expected == before).flatten(1).all(1)
        assert unused.any() and same_bits(state[unused], before[unused])


@both
def test_a_write_to_an_inference_tensor_raises(make, device):
    name, tensors, options = make(device)
    with torch.inference_mode():
        key, state = tensors.popitem()
        tensors[key] = state.clone()
    with pytest.raises(RuntimeError, match="update to inference tensor outside InferenceMode"):
        getattr(ops, name)(**tensors, **options, **metadata_for(make, random.Random(0), device))
