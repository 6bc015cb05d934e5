"""A grid that a rotation reads with `tolist()` does not break the graph, and is never stale."""

import torch
import torch.nn.functional as F

import fuserope

from support.programs import rope


def turn(x, grids, cos, sin):
    lengths = [rows * columns for rows, columns in grids.tolist()]
    parts = [(rope(x[i, :n], cos[:n], sin[:n]), x[i, n:]) for i, n in enumerate(lengths)]
    return torch.stack([torch.cat(pair) for pair in parts])


def layer(q, k, grids, cos, sin):
    return [turn(F.rms_norm(x, (8,)), grids, cos, sin) for x in (q, k)]


def arguments(grids):
    return *torch.randn(2, 1, 12, 2, 8), torch.tensor(grids), *torch.randn(2, 12, 1, 8)


def run(function, *calls):
    compiled = torch.compile(function, backend="fuserope")
    with fuserope.record() as report:
        for args in calls:
            want = function(*(x.clone() for x in args))
            torch.testing.assert_close(compiled(*args), want, rtol=0, atol=0)
    return report


def test_q_k_and_their_norms_share_a_call():
    report = run(layer, arguments([[2, 5]]), arguments([[2, 5]]))
    assert len(report.graphs) == len(report.fused) == 1 and report.fused[0].norm


def test_a_grid_that_the_model_builds_needs_no_guard():
    def model(q, k, _, cos, sin):
        return layer(q, k, torch.stack([torch.tensor((3, x.shape[1] // 2)) for x in q]), cos, sin)

    assert len(run(model, arguments([[0, 0]])).graphs) == 1


def test_other_grids_give_their_own_results_without_endless_compiles():
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        run(layer, *(arguments([[1, n]]) for n in range(2, 13)))


def test_a_grid_that_was_changed_is_read_back():
    def model(q, k, grids, cos, sin):
        grids[0, 0] += 1
        return layer(q, k, grids, cos, sin)

    run(model, arguments([[1, 4]]), arguments([[1, 4]]))
