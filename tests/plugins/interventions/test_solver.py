"""The edit against its optimality condition and against a generic optimiser."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from glasswork import kit
from glasswork_interventions.pinning import Pinned
from glasswork_interventions.probe import Examples, measured
from glasswork_interventions.steering import Nearest

MIXED = kit.Concepts(
    (
        kit.Label("a", "binary", (0, 1)),
        kit.Label("b", "categorical", ("x", "y", "z")),
        kit.Label("c", "continuous", (), 5.0, 2.0),
        kit.Label("d", "binary", (0, 1)),
    )
)


def problem(seed, width=9, hidden=0, rows=12, gain=1.0):
    """A random probe in float64, activations, and values of which a third are left alone."""
    with kit.seeded(seed):
        z = (torch.randn(200, width) @ torch.randn(width, width) / width**0.5 + 1).double()
        codes = torch.rand(200, 4) * torch.tensor([2, 3, 10, 2])
        codes[:, [0, 1, 3]] = codes[:, [0, 1, 3]].floor()
        examples = Examples(z, MIXED.spread(codes))
        weight = gain * torch.randn(6 + hidden, width) / width**0.5
        parts = z.mean(0), weight, torch.randn(6 + hidden), torch.randn(6, hidden) / 3
        codes[torch.rand(200, 4) < 1 / 3] = torch.nan
    return measured(MIXED, parts, examples, examples, 0), z[:rows], MIXED.spread(codes[:rows]), z


def loss(probe, z, values):
    """Written apart from the solver: cross-entropies and a Gaussian log-likelihood."""
    raw, known, filled = probe(z), ~values.isnan(), values.nan_to_num().double()
    binary = F.binary_cross_entropy_with_logits(raw, filled.clamp(0, 1), reduction="none") * known
    level = -(raw[:, 1:4].log_softmax(1) * filled[:, 1:4]).sum(1)
    measure = known[:, 4] * ((raw[:, 4] - (filled[:, 4] - 5) / 2) / probe.noise[4]) ** 2 / 2
    return binary[:, 0] + binary[:, 5] + level + measure


def solver(probe, distance, strength):
    return Nearest(distance, (strength,) * 4).bind(MIXED, probe, torch.device("cpu"))


@given(
    seed=st.integers(0, 999),
    width=st.sampled_from([1, 2, 5, 40]),
    strength=st.sampled_from([0.3, 2.0, 30.0, 1e3, 1e6]),
    gain=st.sampled_from([0.1, 1.0, 30.0]),
)
def test_linear_edit_meets_the_optimality_condition(seed, width, strength, gain):
    probe, z, values, _ = problem(seed, width, gain=gain)
    solve = solver(probe, "euclidean", strength)
    edit = solve(z, values)
    edited = (z + edit.shift).requires_grad_()
    (gradient,) = torch.autograd.grad(loss(probe, edited, values).sum(), edited)
    force, moved = gradient * strength * solve.unit, edit.shift.any(1)
    assert edit.converged.all()
    assert (force[~moved].norm(dim=1) <= 1 + 1e-6).all()
    slack = 5e-3 if strength <= 1e3 else 0.3  # There the distance is a millionth of the objective.
    torch.testing.assert_close(force[moved], -F.normalize(edit.shift[moved]), rtol=0, atol=slack)


@pytest.mark.parametrize("hidden", [0, 5])
@pytest.mark.parametrize("distance", ["euclidean", "spread", "cosine"])
def test_a_generic_optimiser_finds_nothing_better(distance, hidden):
    optimize = pytest.importorskip("scipy.optimize")
    probe, z, values, everyone = problem(3, hidden=hidden, rows=4)
    solve = solver(probe, distance, 5.0)
    edit = solve(z, values)
    variances, axes = torch.linalg.eigh(everyone.T.cov(correction=0))
    whiten = axes * variances**-0.25 if distance == "spread" else torch.eye(9).double()

    def objective(row, point):
        length = ((point - z[row]) @ whiten).norm()
        if distance == "cosine":
            point = F.normalize(point, dim=0) * z[row].norm()
            length = (
                2 * z[row].norm() * torch.atan2((point - z[row]).norm(), (point + z[row]).norm())
            )
        return length / solve.unit / 5 + loss(probe, point[None], values[[row]])[0]

    def with_gradient(point, row):
        point = torch.tensor(point, requires_grad=True)
        value = objective(row, point)
        return value.item(), torch.autograd.grad(value, point)[0].numpy()

    assert edit.converged.all()
    assert edit.shift.any()
    for row in range(4):
        start = z[row].numpy() + 0.01 * np.arange(9)
        slow = optimize.minimize(with_gradient, start, (row,), "BFGS", jac=True)
        assert objective(row, z[row] + edit.shift[row]) <= slow.fun + 1e-4
    if distance == "cosine":
        torch.testing.assert_close((z + edit.shift).norm(dim=1), z.norm(dim=1))


@given(
    seed=st.integers(0, 999),
    distance=st.sampled_from(["euclidean", "spread", "cosine"]),
    hidden=st.sampled_from([0, 4]),
)
def test_a_row_does_not_depend_on_its_batch(seed, distance, hidden):
    probe, z, values, _ = problem(seed, hidden=hidden, rows=6)
    solve = solver(probe, distance, 4.0)
    together, alone = solve(z, values), solve(z[4:5], values[4:5])
    assert together.converged.all()
    torch.testing.assert_close(together.shift[4:5], alone.shift, rtol=0, atol=1e-6)


@given(seed=st.integers(0, 999), strength=st.sampled_from([2.0, 30.0, 1e4]))
def test_a_large_batch_starts_from_a_guess_and_ends_where_its_rows_do_alone(seed, strength):
    probe, z, values, _ = problem(seed, rows=120)
    kept = [0, 4, 5]  # The guess is for concepts with one column.
    concepts = kit.Concepts(tuple(label for label in MIXED.labels if label.width == 1))
    parts = probe.centre, probe.weight[kept], probe.bias[kept], probe.mixing[kept]
    rows = Examples(z, values[:, kept])
    probe = measured(concepts, parts, rows, rows, 0)
    solve = Nearest("spread", (strength,) * 3).bind(concepts, probe, torch.device("cpu"))
    together, few = solve(*rows), solve(z[:8], rows.values[:8])
    assert together.converged.all()
    torch.testing.assert_close(together.shift[:8], few.shift, rtol=0, atol=1e-3)


@given(seed=st.integers(0, 999))
def test_a_pinned_edit_is_the_shortest_that_sets_the_given_concepts_and_holds_the_rest(seed):
    probe, z, values, _ = problem(seed, width=40)
    pinned = Pinned.of(MIXED, probe, Examples(z, values))
    edit = pinned.bind(MIXED, probe, torch.device("cpu"))(z, values)
    wanted = (pinned.offset + pinned.slope * MIXED.standardise(values)).double()
    gaps = (wanted - probe(z)).nan_to_num()
    torch.testing.assert_close(edit.shift, gaps @ probe.weight.pinverse().T, rtol=0, atol=1e-5)
    assert not edit.shift[values.isnan().all(1)].any()


@given(seed=st.integers(0, 999), gain=st.sampled_from([0.0, 1e-3, 1.0]))
def test_a_pinned_edit_stays_near_where_concepts_outnumber_the_channels(seed, gain):
    probe, z, values, _ = problem(seed, width=2, gain=gain)
    pinned = Pinned.of(MIXED, probe, Examples(z, values))
    values[:, 4] = torch.nan
    edit = pinned.bind(MIXED, probe, torch.device("cpu"))(z, values)
    assert edit.converged.all()
    assert edit.shift.abs().max() < 50 * z.std(0).max()


def test_the_gradient_through_an_edit_is_the_true_one():
    probe, z, values, _ = problem(1, width=7, rows=3)
    solve = solver(probe, "euclidean", 6.0)
    z = z.clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda z: solve(z, values).shift, z, eps=1e-3, atol=2e-3)


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
def test_a_broken_row_is_flagged_and_harms_no_other(distance):
    probe, z, values, _ = problem(2, rows=3)
    values, solve = MIXED.spread(torch.ones(3, 4)), solver(probe, distance, 5.0)
    broken = z.clone()
    broken[0, 0], broken[1] = torch.nan, 0
    edit = solve(broken, values)
    assert edit.converged.tolist() == [False, distance != "cosine", True]  # 0 has no direction.
    assert edit.shift[1].isfinite().all()
    torch.testing.assert_close(edit.shift[2], solve(z, values).shift[2])
