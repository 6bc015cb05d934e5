"""A `cat` of the parts of one tensor is that tensor, unless the difference could be seen."""

import pytest
import torch

from support.compare import assert_as_eager


def whole(x):
    return x.cumsum(0)


def sliced(x):
    h = whole(x)
    return torch.cat([h[:, :2], h[:, 2:]], 1).cumsum(1)


def split(x):
    return torch.cat(whole(x).split([1, 3, 4], -1), -1).cumsum(1)


def twice(x):
    h = torch.cat(whole(x).chunk(2, 1), 1)
    return torch.cat(h.chunk(2, 2), 2).cumsum(1)


def swapped(x):
    return torch.cat(whole(x).chunk(2, 1)[::-1], 1).cumsum(1)


def repeated(x):
    h = whole(x)
    return torch.cat([h[:, :3], h[:, :3]], 1).cumsum(1)


def interleaved(x):
    h = whole(x)
    return torch.cat([h[:, ::2], h[:, 1::2]], 1).cumsum(1)


def of_two_tensors(x):
    return torch.cat([whole(x)[:, :2], x.cumsum(1)[:, 2:]], 1).cumsum(1)


def transposed(x):
    return torch.cat(whole(x).mT.chunk(2, 1), 1).cumsum(1)


def of_an_argument(x):
    return torch.cat(x.chunk(2, 1), 1).cumsum(1)


def returned(x):
    h = whole(x)
    return h, torch.cat(h.chunk(2, 1), 1)


def join_is_written(x):
    h = whole(x)
    return torch.cat(h.chunk(2, 1), 1).cumsum_(1) @ h.mT


def whole_is_written(x):
    h = whole(x)
    joined = torch.cat(h.chunk(2, 1), 1)
    return h.cumsum_(1) @ joined.mT


REJOINED = sliced, split, twice
KEPT = swapped, repeated, interleaved, of_two_tensors, transposed, of_an_argument, returned


def copies(report):
    return [x for x in report.outside if x.op == "cat"] + list(report.glue)


@pytest.mark.parametrize("model", [*REJOINED, *KEPT, join_is_written, whole_is_written])
def test_only_a_faithful_and_unseen_copy_goes(model, device):
    report = assert_as_eager(lambda run: run(torch.randn(2, 6, 8, device=device)), model)
    assert bool(copies(report)) == (model not in REJOINED)


def test_with_dynamic_sizes():
    def scenario(run):
        return [run(torch.randn(2, tokens, 8)) for tokens in (6, 9, 2)]

    assert not copies(assert_as_eager(scenario, sliced, dynamic=True))


def test_not_with_gradients():
    def scenario(run):
        x = torch.randn(2, 6, 8, requires_grad=True)
        return torch.autograd.grad(run(x).sum(), x)

    assert copies(assert_as_eager(scenario, sliced))
