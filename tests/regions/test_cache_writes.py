"""V is written with K in the rotation's launch, by any kind of index and in any order."""

import itertools

import pytest
import torch

from fuserope.testing import assert_fuses

from support.programs import rope


def by_index(cache, part, slots, x):
    cache[part, 1].index_copy_(0, slots % 4, x)


def by_slice(cache, part, slots, x):
    cache[part, 2, 1:] = x


def by_slot(cache, part, slots, x):
    cache.unbind()[part].view(-1, 2, 8)[slots] = x


def by_block_and_offset(cache, part, slots, x):
    cache[part, slots // 4, slots % 4] = x


def by_indices_that_are_apart(cache, part, slots, x):
    cache[part].transpose(1, 2)[slots // 4, :, slots % 4] = x


WRITES = [by_index, by_slice, by_slot, by_block_and_offset, by_indices_that_are_apart]


def check(write, order, device, **options):
    def layer(packed, cos, sin, cache, slots):
        q, k, v = packed.chunk(3, 1)
        made = {}
        steps = {
            "q": lambda: made.update(q=rope(q, cos, sin)),
            "k": lambda: write(cache, 0, slots, rope(k, cos, sin)),
            "v": lambda: write(cache, 1, slots, v),
        }
        for name in order:
            steps[name]()
        return made["q"]

    shapes = (3, 6, 8), (3, 1, 8), (3, 1, 8), (2, 3, 4, 2, 8)
    args = [torch.randn(shape, device=device) for shape in shapes]
    slots = torch.tensor([5, 2, -1], device=device)
    report = assert_fuses(layer, *args, slots, count=1, **options)
    assert not report.missed
    assert not {"setitem", "index_copy_"} & {item.op for item in report.outside}
    assert not [region for region in report.glue if "setitem" in region.formula]


@pytest.mark.parametrize("order", ["".join(x) for x in itertools.permutations("qkv")])
@pytest.mark.parametrize("write", WRITES)
def test_both_writes_are_in_the_rotations_call(write, order):
    check(write, order, "cpu")


@pytest.mark.parametrize("write", WRITES)
def test_the_kernel_writes_both(write, kernel_device):
    check(write, "qkv", kernel_device)
