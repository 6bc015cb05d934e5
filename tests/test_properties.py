"""Random compositions of spellings, extents, norms, layouts and dtypes."""

import pytest
import torch

from fuserope.testing import assert_fuses, assert_refuses

from support.marks import every_other
from support.spellings import compose


def check(seed, device, **options):
    program = compose(seed, device)
    print(program.description)
    with torch.no_grad():
        if not program.rotates:
            return assert_refuses(program.function, *program.args, **options)
        report = assert_fuses(program.function, *program.args, count=1, **options)
    assert not report.missed
    return report


@pytest.mark.parametrize("seed", every_other(range(120)))
def test_rotations_fuse_and_everything_has_eagers_bits(seed, device):
    assert all(record.exact for record in check(seed, device).fused)


@pytest.mark.parametrize("seed", every_other(range(200, 215)))
def test_with_dynamic_shapes(seed, device):
    assert all(record.exact for record in check(seed, device, dynamic=True).fused)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("seed", every_other(range(300, 340)))
def test_generated_kernels(seed, exact, kernel_device):
    report = check(seed, kernel_device, dynamic=seed % 5 == 0, options={"fuserope.exact": exact})
    assert all(record.exact or not exact for record in report.fused)
