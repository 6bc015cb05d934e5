from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fuserope
from fuserope.kernels.custom_ops import segment_attention as segment_op
from fuserope.kernels.custom_ops.segment_attention import segment_attention

from support import zoo
from support.marks import with_and_without_inductor
from support.varlen import compile_and_compare, device_read_backs, hoists, outer_ops, packed, stalls

OP = "fuserope::segment_attention"


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, scale=0.3).transpose(1, 2).contiguous()


def tower(attend=attend, layers=2):
    def layer(x, cu_seqlens):
        heads = x.transpose(0, 1)[None]
        lengths = cu_seqlens[1:] - cu_seqlens[:-1]
        splits = [torch.split(y, lengths.tolist(), dim=2) for y in (heads, heads.cos(), heads + 1)]
        outputs = [attend(q, k, v) for q, k, v in zip(*splits)]
        return torch.cat(outputs, dim=1).reshape(x.shape)

    def model(x, cu_seqlens):
        for _ in range(layers):
            x = layer(x, cu_seqlens)
        return x

    return model


@with_and_without_inductor
def test_any_number_of_segments_shares_one_dynamic_graph(options, device):
    sizes = [(5, 7), (3, 1, 4, 9), (2, 0, 6), (1, 1, 1, 1, 8, 2, 3)]
    calls = [packed(*lengths, device=device) for lengths in sizes]
    compiled, report = compile_and_compare(tower(), *calls, options=options, dynamic=True)
    assert len(report.graphs) == (2 if options else 1)
    assert hoists(report) == {"read-back (tolist)": 5}
    assert outer_ops(compiled, *calls[0])[OP] == 2


def test_another_spelling(device):
    def model(x, lengths):
        sizes = lengths.tolist()
        qs, ks, vs = (y.split(sizes) for y in (x, x[:, :1].sin(), x[:, :1]))
        outputs = [
            F.scaled_dot_product_attention(
                q.transpose(0, 1),
                k.permute(1, 0, 2),
                v.movedim(0, 1),
                is_causal=q.size(0) > 1,
                enable_gqa=True,
            )
            for q, k, v in zip(qs, ks, vs)
        ]
        return torch.cat(outputs, 1)

    args = packed(12, device=device)[0], torch.tensor([4, 1, 7])
    compiled, _ = compile_and_compare(model, args)
    assert outer_ops(compiled, *args)[OP] == 1


def test_autocast(device):
    with torch.autocast(device, torch.bfloat16):
        compiled, _ = compile_and_compare(tower(), args := packed(5, 7, device=device))
        assert outer_ops(compiled, *args)[OP] == 2


def test_lengths_that_do_not_add_up_are_an_error():
    compiled = torch.compile(tower(), backend="fuserope")
    x, cu_seqlens = packed(5, 7)
    compiled(x, cu_seqlens)
    with pytest.raises(RuntimeError, match="sum exactly to 12"):
        compiled(x, cu_seqlens * 2)


def with_math_kernel(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return attend(q, k, v)


OTHER_BODIES = {
    "more work": lambda q, k, v: attend(q, k, v) * 2,
    "long ones differ": lambda q, k, v: attend(q, k, v if q.shape[2] < 5 else k),
    "short ones differ": lambda q, k, v: attend(q, k, v if q.shape[2] > 1 else k),
    "length as a number": lambda q, k, v: F.scaled_dot_product_attention(
        q, k, v, scale=1 / q.shape[2]
    ).transpose(1, 2),
    "dropout": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, None, 0.5).transpose(1, 2),
    "draws numbers": lambda q, k, v: (torch.rand(1), attend(q, k, v))[1],
    "across heads": lambda q, k, v: F.scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    ),
    "chosen kernel": with_math_kernel,
}


@pytest.mark.parametrize("body", OTHER_BODIES)
def test_other_loops_are_left_alone_and_reported(body):
    args = packed(1, 4, 7)
    compiled, report = compile_and_compare(tower(OTHER_BODIES[body], layers=1), args)
    assert not outer_ops(compiled, *args)[OP]
    (remark,) = stalls(report)
    assert "lengths.tolist()" in remark.location.code


def test_side_effects_happen_once_per_segment():
    seen = []

    def counting(q, k, v):
        seen.append(None)
        return attend(q, k, v)

    torch.compile(tower(counting, layers=1), backend="fuserope")(*packed(1, 4, 3, 2, 2))
    assert len(seen) == 5


def with_options(q, k, v):
    options = {}
    options["scale"] = 0.3
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)


def test_a_dict_of_one_call_is_no_side_effect(device):
    compiled, _ = compile_and_compare(tower(with_options), args := packed(5, 7, device=device))
    assert outer_ops(compiled, *args)[OP] == 2


def test_a_dict_that_outlives_the_call_counts_every_segment():
    def model(x, cu_seqlens):
        counts = {"segments": 0}

        def counting(q, k, v):
            mine = counts
            mine["segments"] += 1
            return attend(q, k, v)

        return tower(counting)(x, cu_seqlens) * counts["segments"]

    assert not hoists(compile_and_compare(model, packed(5, 7, 2))[1])


def test_training_is_left_alone():
    x, cu_seqlens = packed(5, 7)
    model = tower(layers=1)
    x.requires_grad_()
    with fuserope.record() as report:
        results = [run(x, cu_seqlens) for run in (torch.compile(model, backend="fuserope"), model)]
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in results))
    assert "backward" in stalls(report)[0].detail


def test_the_op_keeps_its_contract(device):
    q = torch.randn(1, 2, 12, 16, device=device)
    args = q, q + 1, q * 2, torch.tensor([5, 7]), False, None, False, [0, 2, 1, 3]
    torch.library.opcheck(segment_attention, args, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("name", ["qwen2_vl_vision", "qwen2_5_vl_vision", "kimi_k25_vision"])
@torch.no_grad()
def test_library_towers(name, device):
    model, kwargs = zoo.CASES[name].build(torch.bfloat16, device)
    compiled = torch.compile(model, backend="fuserope")
    with fuserope.record() as report:
        assert all(map(torch.equal, zoo.flatten(compiled(**kwargs)), zoo.flatten(model(**kwargs))))
    assert not stalls(report)
    assert outer_ops(compiled, **kwargs)[OP] == 2


def by_lengths(q, k, v, lengths):
    splits = [torch.split(x, lengths.tolist(), dim=2) for x in (q, k, v)]
    outputs = [F.scaled_dot_product_attention(q, k, v).transpose(1, 2) for q, k, v in zip(*splits)]
    return torch.cat(outputs, dim=1)


def test_equal_segments_keep_their_bits_on_every_input(device):
    """ATen's math kernel gives a batch other bits, but so rarely that one sample shows nothing."""
    compiled, lengths = torch.compile(by_lengths, backend="fuserope"), torch.full([4], 4)
    with sdpa_kernel(SDPBackend.MATH):
        for _ in range(100):
            qkv = torch.randn(3, 1, 16, 2, 32, device=device).half().transpose(2, 3)
            assert torch.equal(compiled(*qkv, lengths), by_lengths(*qkv, lengths))
        assert outer_ops(compiled, *qkv, lengths)[OP] == 1


@pytest.mark.parametrize(("length", "calls"), [(4, 4), (16, 1)])
def test_only_segments_that_are_large_enough_to_check_share_a_call(length, calls, monkeypatch):
    attend = mock.Mock(wraps=F.scaled_dot_product_attention)
    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
    monkeypatch.setattr(segment_op, "verify", lambda *_: "")
    qkv = torch.randn(3, 1, 2, 4 * length, 32).half()
    segment_attention(*qkv, torch.full([4], length), False, None, False, [0, 2, 1, 3])
    assert attend.call_count == calls


@pytest.mark.gpu
@with_and_without_inductor
@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("on_host", [False, True])
def test_read_backs_on_the_gpu(options, cuda_graphs, on_host):
    layers = tower()

    def model(x, cu_seqlens):
        return layers(x, cu_seqlens.to(x.device))

    tolerance, options = 1e-2 if options else 0, options | {"triton.cudagraphs": cuda_graphs}
    compiled = torch.compile(model, backend="fuserope", options=options)
    for lengths in [(5, 70)] * 3 + [(60, 15)] * 3:
        x, ends = packed(*lengths, device="cuda", dtype=torch.float16)
        args = x, ends.cpu() if on_host else ends
        torch.testing.assert_close(compiled(*args), model(*args), atol=tolerance, rtol=tolerance)
    assert device_read_backs(compiled, *args) == (0 if on_host else 1)
