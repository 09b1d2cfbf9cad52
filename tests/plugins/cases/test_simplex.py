import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog, nnls
from scipy.spatial import Delaunay
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import glasswork as gw
from glasswork import kit
from tests import models

PLAIN = gw.wrap(nn.Identity(), kind="embedding")


def simplex(x, corpus, model=PLAIN, **settings):
    return gw.explain("simplex", model, x, corpus=corpus, **settings)


def least_residual(point, corpus):
    """Solve over the whole corpus, with the sum held to 1 by a large weight."""
    system = np.vstack([(corpus - point).double().numpy().T, np.full(len(corpus), 1e4)])
    weights = nnls(system, np.append(np.zeros(len(point)), 1e4), maxiter=10_000)[0]
    return np.linalg.norm(system[:-1] @ weights / weights.sum())


@given(st.integers(1, 200), st.integers(1, 24), st.sampled_from([1e-4, 1, 1e4]), st.integers(0, 99))
def test_the_mixture_is_the_nearest_point_of_the_hull(size, width, scale, seed):
    with kit.seeded(seed):
        corpus, x = (
            scale * (torch.randn(size, width) + 5),
            scale * (1.2 * torch.randn(3, width) + 5),
        )
    result = simplex(x, corpus)
    weights, residual = result.weights, result.diagnostics["residual"]
    assert weights.shape == (3, size)
    assert weights.min() >= 0
    assert weights.sum(1).tolist() == pytest.approx([1] * 3)
    assert (weights > 0).sum(1).max() <= width + 1
    assert residual == pytest.approx((weights @ corpus - x).norm(dim=1), abs=1e-4 * scale)
    expected = [least_residual(row / scale, corpus / scale) for row in x]
    assert (residual / scale).tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("width", [2, 30])
def test_a_member_returns_itself(width):
    corpus = torch.randn(300, width)
    assert torch.equal(simplex(corpus[:20], corpus).weights, torch.eye(20, 300))


def test_a_planted_mixture_is_recovered():
    corpus, planted = torch.randn(60, 80), torch.zeros(1, 60)
    planted[0, [3, 17, 40, 59]] = torch.tensor([0.4, 0.3, 0.299, 0.001])
    assert simplex(planted @ corpus, corpus).weights == pytest.approx(planted, abs=1e-5)


def test_inside_the_hull_the_nearest_members_are_used():
    corpus, x = torch.randn(500, 3), 0.5 * torch.randn(10, 3)
    cells = Delaunay(corpus.numpy())
    expected = np.sort(cells.simplices[cells.find_simplex(x.numpy())])
    assert simplex(x, corpus).members[:, :4].sort().values.tolist() == expected.tolist()


def test_the_tie_break_holds_where_latents_fill_only_a_subspace():
    plane, x, lift = torch.randn(400, 6), 0.3 * torch.randn(1, 6), torch.randn(6, 40)
    costs = ((plane - x) @ lift).square().sum(1)
    best = linprog(costs.numpy(), A_eq=np.vstack([plane.T, np.ones(400)]), b_eq=np.append(x, 1)).fun
    assert float(simplex(x @ lift, plane @ lift).weights[0] @ costs) == pytest.approx(
        best, rel=0.01
    )


def test_a_cap_holds_beats_the_neighbours_and_is_near_the_best_subset():
    corpus, x = torch.randn(12, 6), torch.randn(8, 6)
    result = simplex(x, corpus, count=3)
    near = gw.explain("nearest_neighbours", PLAIN, x, corpus=corpus, count=3)
    residual = result.diagnostics["residual"]
    assert (result.weights > 0).sum(1).max() == 3
    for mixture in (near.weights @ corpus, corpus[near.members].mean(1)):
        assert (residual <= (mixture - x).norm(dim=1) + 1e-6).all()
    subsets = [corpus[list(s)] for s in itertools.combinations(range(12), 3)]
    best = torch.tensor([min(least_residual(row, s) for s in subsets) for row in x])
    assert (residual / best).mean() < 1.02
    assert torch.equal(simplex(x, corpus, count=1).members[:, 0], near.members[:, 0])


def test_the_default_latent_feeds_the_last_linear_layer_and_bounds_the_output_error():
    net, corpus, x = models.Residual().eval(), torch.randn(30, 3, 6, 6), torch.randn(4, 3, 6, 6)
    result = simplex(x, corpus, net)
    error = (result.weights @ net(corpus) - net(x)).detach().abs().amax(1)
    assert result.diagnostics["layer"] == "the input of classify"
    assert result.diagnostics["output_error"] == pytest.approx(error, abs=1e-5)
    bound = torch.linalg.matrix_norm(net.classify.weight, 2) * result.diagnostics["residual"]
    assert (error <= bound + 1e-5).all()
    assert "classify.input" not in gw.wrap(net).layers()


@pytest.mark.parametrize("pool", [True, False])
def test_a_feature_map_is_averaged_or_flattened(pool):
    net, corpus, x = models.Residual().eval(), torch.randn(30, 3, 6, 6), torch.randn(4, 3, 6, 6)
    read = (lambda v: net.stem(v).mean((2, 3))) if pool else (lambda v: net.stem(v).flatten(1))
    expected = simplex(read(x).detach(), read(corpus).detach()).weights
    found = simplex(x, corpus, net, layer="stem", pool=pool).weights
    assert found == pytest.approx(expected, abs=1e-3)


def test_a_difference_is_compared_on_both_sides():
    a, b, corpus, x = models.mlp(), models.mlp(), torch.randn(30, 6), torch.randn(4, 6)
    both = [torch.cat([a[:2](rows), b[:2](rows)], 1).detach() for rows in (x, corpus)]
    effect = gw.wrap(a, kind="values") - gw.wrap(b, kind="values")
    result = simplex(x, corpus, effect, projections=True)
    error = (result.weights @ effect.predict(corpus) - effect.predict(x)).abs().amax(1)
    assert result.diagnostics["layer"] == "the inputs of left.2, right.2"
    assert result.weights == pytest.approx(simplex(*both).weights, abs=1e-3)
    assert result.diagnostics["output_error"] == pytest.approx(error, abs=1e-5)
    assert result.diagnostics["projection_sum"] == pytest.approx(torch.ones(4), abs=0.01)
    nearest = gw.explain("nearest_neighbours", effect, x, corpus=corpus, count=1)
    assert torch.equal(nearest.members[:, 0], torch.cdist(*both).argmin(1))


def test_the_output_error_where_one_last_layer_feeds_on_anothers_input():
    parts = nn.ModuleList([nn.Linear(6, 2), models.mlp(6, 2)])
    net = models.Calls(parts, lambda p, x: p[0](x) + p[1](x))
    corpus, x = torch.randn(9, 6), torch.randn(4, 6)
    result = simplex(x, corpus, net)
    error = (result.weights @ net(corpus) - net(x)).detach().abs().amax(1)
    assert result.diagnostics["output_error"] == pytest.approx(error, abs=1e-5)


def test_a_last_layer_with_time_first_is_averaged_over_time():
    net = models.Calls(nn.Linear(3, 2), lambda last, x: last(x.tanh().transpose(0, 1)).mean(0))
    corpus, x = torch.randn(9, 5, 3), torch.randn(5, 5, 3)
    result = simplex(x, corpus, net)
    expected = simplex(x.tanh().mean(1), corpus.tanh().mean(1)).weights
    error = (expected @ net(corpus) - net(x)).detach().abs().amax(1)
    assert result.weights == pytest.approx(expected, abs=1e-3)
    assert result.diagnostics["output_error"] == pytest.approx(error, abs=1e-4)


def test_steps_of_a_pipeline_share_the_corpus():
    net, settings = models.mlp(), {"corpus": torch.randn(500, 6)}
    seen = models.count_rows(net[0])
    steps = gw.Pipeline().explain("a", "simplex", **settings)
    steps.explain("b", "nearest_neighbours", **settings).run(net, explain=torch.randn(2, 6))
    assert 500 < sum(seen) < 600


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 99))
def test_no_mixture_of_the_neighbours_fits_better(size, count, seed):
    with kit.seeded(seed):
        corpus, x = torch.randn(size, 5), torch.randn(3, 5)
    near = gw.explain("nearest_neighbours", PLAIN, x, corpus=corpus, count=count)
    residual = simplex(x, corpus).diagnostics["residual"]
    for mixtures in (near.weights @ corpus, corpus[near.members].mean(1)):
        assert (residual <= (mixtures - x).norm(dim=1) + 1e-5).all()


def test_the_residual_ranks_outliers_first():
    net, lift = models.mlp(10), torch.randn(3, 10)
    x = torch.cat([torch.randn(50, 3) @ lift, 1.7 * torch.randn(50, 10)])
    residual = simplex(x, torch.randn(500, 3) @ lift, net).diagnostics["residual"]
    assert kit.ranking(residual, (torch.arange(100) >= 50).float())[0] > 0.98


def test_projections_of_a_linear_map_have_their_closed_form():
    net = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 2))
    corpus, x, baseline = torch.randn(20, 5), torch.randn(3, 5), torch.randn(5)
    result = simplex(x, corpus, net, projections=True, baseline=baseline)
    for row, projection in enumerate(result.projections):
        shift = ((result.weights[row] @ corpus - baseline) @ net[0].weight.T).detach()
        members = result.members[row][result.members[row] >= 0]
        slopes = shift / shift.square().sum() @ net[0].weight.detach()
        expected = result.weights[row, members, None] * (corpus[members] - baseline) * slopes
        assert projection.values == pytest.approx(expected, abs=1e-4)
        assert projection.ids.tolist() == result.member_ids[row]


def table_model():
    frame = pd.DataFrame({"age": np.linspace(20, 80, 30), "sex": ["f", "m", "x"] * 10})
    encoder = kit.TableEncoder.fit(frame)
    module = nn.Sequential(encoder, models.mlp(encoder.width))
    model = gw.Model(module, columns=encoder.columns, hints=encoder.hints("0"))
    return model, frame.assign(age=frame.age + 1)[:3], frame


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        (lambda: (models.mlp(), torch.randn(3, 6), torch.randn(40, 6)), {}),
        (
            lambda: (models.Residual(True), torch.randn(2, 3, 4, 4), torch.randn(9, 3, 4, 4)),
            {"layer": "blocks.0"},
        ),
        (lambda: (models.Text(), models.tokens((5, 3)), models.tokens((4, 2, 3, 4))), {}),
        (table_model, {}),
    ],
)
def test_projections_add_up_to_one(case, settings):
    model, x, corpus = case()
    result = simplex(x, corpus, model, projections=True, **settings)
    sums = [float(projection.values.sum()) for projection in result.projections]
    assert sums == pytest.approx([1] * len(sums), abs=0.01)
    assert result.diagnostics["projection_sum"].tolist() == pytest.approx(sums)
    assert result.projections[0].plot(row=0).axes


def test_projections_reach_the_categories_of_a_difference():
    (a, x, corpus), (b, _, _) = table_model(), table_model()
    sums = simplex(x, corpus, a - b, projections=True).diagnostics["projection_sum"]
    assert sums == pytest.approx(torch.ones(3), abs=0.01)


def test_a_mixture_at_the_baseline_has_no_projections():
    corpus = torch.randn(9, 6)
    with pytest.raises(gw.DataError, match="another baseline"):
        simplex(corpus[:1], corpus, models.mlp(), projections=True, baseline=corpus[0])


@pytest.mark.parametrize("method", ["simplex", "nearest_neighbours", "nearest_miss", "tracin"])
def test_the_corpus_goes_through_the_model_once(method):
    net = models.mlp()
    seen = models.count_rows(net[0])
    x = DataLoader(
        TensorDataset(torch.randn(40, 6)), batch_sampler=torch.arange(40).view(4, 10).tolist()
    )
    gw.explain(method, net, x, corpus=torch.randn(2000, 6))
    assert 2040 <= sum(seen) < 2100


def test_a_large_corpus_from_a_loader_of_unknown_length():
    corpus, x = torch.randn(100_000, 8), 2 * torch.randn(3, 8)
    loader = DataLoader(corpus.view(100, 1000, 8), batch_size=None)
    result = simplex(x, loader)
    shift = result.weights @ corpus - x
    assert result.weights.shape == (3, 100_000)
    # At the optimum no member lies on the row's side of the mixture.
    assert (
        ((corpus - x[:, None]) @ shift[..., None])[..., 0].amin(1) >= shift.square().sum(1) - 1e-4
    ).all()


def test_other_subjects_leaves_out_a_patients_own_visits():
    patients = torch.randn(20, 10).repeat_interleave(3, 0)
    names = np.repeat([f"p{i}" for i in range(20)], 3)
    corpus = gw.Data(patients + 0.01 * torch.randn(60, 10), subject=names)
    result = simplex(corpus, corpus, other_subjects=True)
    assert result.weights[torch.tensor(names[:, None] == names)].sum() == 0
    assert result.diagnostics["residual"].min() > 0.5
    with pytest.raises(gw.DataError, match=r"subject=.*explained rows"):
        simplex(patients, corpus, other_subjects=True)


def test_a_member_that_is_not_finite_is_named():
    corpus = torch.randn(9, 6)
    corpus[7, 2] = torch.nan
    with pytest.raises(gw.DataError, match="corpus members 7"):
        simplex(corpus[:2], corpus, models.mlp())


def test_a_corpus_of_copies():
    result = simplex(torch.tensor([[1.0, 1.0], [1.0, 3.0]]), torch.ones(50, 2))
    assert result.diagnostics["residual"].tolist() == [0, 2]
    assert result.diagnostics["members"].tolist() == [1, 1]
