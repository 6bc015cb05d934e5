"""Random compositions of spellings, extents, norms, layouts and dtypes."""

from functools import partial

import pytest
import torch

from fuserope.testing import assert_fuses, assert_refuses

from support.marks import every_other
from support.spellings import compose
from support.variants import with_formulas


def check(seed, device, fuses=assert_fuses, **options):
    program = compose(seed, device)
    print(program.description)
    with torch.no_grad():
        if not program.rotates:
            assert_refuses(program.function, *program.args, **options)
            return
        report = fuses(program.function, *program.args, count=1, **options)
    assert not report.missed


@pytest.mark.parametrize("seed", every_other(range(120)))
def test_rotations_fuse_and_everything_has_eagers_bits(seed, device):
    check(seed, device)


@pytest.mark.parametrize("seed", every_other(range(200, 215)))
def test_with_dynamic_shapes(seed, device):
    check(seed, device, dynamic=True)


@pytest.mark.parametrize("seed", every_other(range(300, 340)))
def test_generated_kernels(seed, kernel_device):
    check(seed, kernel_device, dynamic=seed % 5 == 0)


@pytest.mark.interpreted
@pytest.mark.parametrize("kernel_device", ["cpu"], indirect=True)
@pytest.mark.parametrize("seed", every_other(range(300, 340)))
def test_the_formulas_in_generated_kernels(seed, kernel_device):
    check(seed, kernel_device, partial(with_formulas, assert_fuses), dynamic=seed % 5 == 0)
