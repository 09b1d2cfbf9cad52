import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

import glasswork as gw
from glasswork import kit
from tests import models


def explain(model, x, **settings):
    units = {} if "reference" in settings else {"scales": 1}
    return gw.explain("counterfactual", model, x, **units | settings)


def linear(weights, bias=0.0):
    net = nn.Linear(len(weights), 1)
    net.weight.data[0], net.bias.data[0] = torch.as_tensor(weights), bias
    return net


def patients(rows=300):
    draw = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "age": draw.integers(20, 90, rows),
            "sex": draw.choice(["f", "m"], rows),
            "ward": draw.choice(["day", "general", "icu"], rows),
            "temperature": draw.normal(37.5, 1, rows).round(1),
            "visits": draw.poisson(2, rows),
            "smoker": draw.random(rows) < 0.1,
        }
    )


def clinical(frame):
    encoder = kit.TableEncoder.fit(frame)
    net = nn.Sequential(encoder, models.mlp(encoder.width, 2))
    model = gw.Model(net, columns=encoder.columns, hints=encoder.hints("0"))
    net[1][2].bias.data -= model.predict(frame).median(0).values
    return model


def flipped(model, x, values):
    model = gw.wrap(model)
    return model.probabilities(values).argmax(1) != model.probabilities(x).argmax(1)


@pytest.mark.parametrize(("width", "allowed"), [(3, 1.01), (12, 1.03), (300, 1.1)])
def test_a_linear_model_gets_nearly_the_linear_programmes_answer(width, allowed):
    weights, x = torch.randn(width), torch.rand(12, width) * 2 - 1
    result = explain(linear(weights, 0.3), x, ranges=(-1, 1), sparsity=0)
    best = []
    for row in x:
        signed = weights * -(row @ weights + 0.3).sign()
        bounds = [(0, float(room)) for room in (*(1 - row), *(1 + row))]
        need = float((row @ weights + 0.3).abs())
        best.append(
            linprog(np.ones(2 * width), [torch.cat([-signed, signed])], [-need], bounds=bounds).fun
        )
    assert result.valid.all()
    assert result.values.abs().max() <= 1
    assert result.distance == pytest.approx((result.values - x).abs().sum(1), rel=1e-4)
    assert 1 <= result.distance.sum() / sum(best) <= allowed


@given(
    st.sets(st.sampled_from(["age", "sex", "ward", "temperature", "visits", "smoker"]), max_size=4),
    st.sampled_from([None, 1, 2]),
    st.integers(0, 99),
)
def test_every_constraint_holds_and_every_answer_is_valid(fixed, most_changes, seed):
    frame = patients(100)
    with kit.seeded(seed):
        model = clinical(frame)
    ranges = {"temperature": (36.3, 38.1), "ward": ["Day", "general"]}
    result = explain(
        model, frame[:6], reference=frame, fixed=fixed, ranges=ranges, increase=["age"],
        decrease="visits", most_changes=most_changes, count=2, samples=256,
    )  # fmt: skip
    new, old = result.to_frame(), frame[:6].loc[np.repeat(range(6), 2)]
    valid = new.pop("valid").to_numpy()
    changed = new[list(frame)].ne(old.set_axis(new.index))
    assert flipped(model, old, new).tolist() == valid.tolist()
    assert not changed[list(fixed)].any(axis=None)
    assert not changed[~valid].any(axis=None)
    assert changed.sum(axis=1).max() <= (most_changes or 6)
    assert new.temperature[changed.temperature].between(36.3, 38.1).all()
    assert "icu" not in set(new.ward[changed.ward])
    assert (new.age.to_numpy() >= old.age).all()
    assert (new.visits.to_numpy() <= old.visits).all()
    assert (new[["age", "visits", "smoker"]] % 1 == 0).all(axis=None)
    assert len(result.changes()) == changed.sum(axis=None)


def test_an_answer_is_found_wherever_one_exists_and_is_nearly_the_best():
    frame = patients()
    model, x = clinical(frame), frame[:60]
    model.module[1][0].weight.data[:, 0] *= 5  # For some rows, age alone decides.
    result = explain(
        model, x, reference=frame, fixed=["age", "temperature"], scales={"visits": 2}, sparsity=0
    )
    grid = torch.cartesian_prod(*map(torch.arange, (2.0, 3.0, frame.visits.max() + 1.0, 2.0)))
    best = []
    for row in model.prepare(x):
        points = row.repeat(len(grid), 1)
        points[:, [1, 2, 4, 5]] = grid
        costs = (points != row)[:, [1, 2, 5]].sum(1) + (points - row)[:, 4].abs() / 2
        best.append(costs.where(flipped(model, row[None], points), torch.inf).min())
    best = torch.stack(best)
    assert 10 < best.isfinite().sum() < 60
    assert torch.equal(result.valid, best.isfinite())
    assert result.distance.nansum() <= 1.02 * best[result.valid].sum()
    assert result.distance[~result.valid].isnan().all()


def test_several_answers_take_different_ways():
    result = explain(linear([1.0, 0.9, 0.8, 0.0], -1), torch.zeros(1, 4), count=3)
    assert (result.values[0] != 0).tolist() == torch.eye(3, 4, dtype=torch.bool).tolist()
    assert result.dims == ("row", "counterfactual", "feature")


def test_with_one_way_only_the_answers_still_stand_apart():
    result = explain(linear([1.0, 0.0], -1), torch.zeros(1, 2), count=4, fixed=[1], ranges=(0, 5))
    assert result.valid.all()
    assert torch.pdist(result.values[0], 1).min() >= 0.25


def test_sparsity_trades_distance_for_fewer_changes():
    net, ranges = linear([2.0, 2.0, 1.0], -1), {0: (0, 0.3), 1: (0, 0.3)}
    changes = [
        explain(net, torch.zeros(1, 3), ranges=ranges, sparsity=s).diagnostics["changes"]
        for s in (0, 1)
    ]
    assert changes == [2, 1]


@pytest.mark.parametrize("form", ["all", "drop_first", "standardised", "declared"])
def test_one_hot_columns_stay_one_hot(form):
    frame = pd.get_dummies(patients(), drop_first=form == "drop_first").astype(float)
    wards = [i for i, name in enumerate(frame) if name.startswith("ward")]
    weights = torch.zeros(frame.shape[1])
    weights[wards[-2:]] = torch.tensor([-3.0, 3.0])
    x = ((frame - frame.mean()) / frame.std()).to_numpy() if form == "standardised" else frame
    settings = {"categories": [wards]} if form == "declared" else {"reference": x}
    result = explain(linear(weights, -0.5), x[:20], **settings)
    known = torch.tensor(np.asarray(x)[:, wards]).float().unique(dim=0)
    assert result.valid.all()
    assert (result.values[:, None, wards] == known).all(2).any(1).all()
    assert result.distance.tolist() == [1] * 20


def test_a_scikit_learn_encoder_and_a_missing_cell():
    frame = patients()
    encoder = make_column_transformer(
        (OneHotEncoder(), ["sex", "ward"]), (StandardScaler(), ["age"])
    )
    net = linear([0, 0, -1.0, 0, 1.0, 1.0])
    model = gw.wrap(net, preprocess=encoder.fit(frame), reference=frame)
    x = frame[:5].assign(temperature=np.nan)
    result = explain(model, x, reference=frame)
    assert flipped(model, x, result.to_frame()).all()
    assert result.to_frame().temperature.isna().all()
    assert set(result.changes().feature) <= {"age", "ward"}


def test_a_forest_that_is_flat_around_the_row():
    x = torch.rand(600, 5).numpy()
    forest = RandomForestClassifier(5, max_features=None, random_state=0).fit(
        x, (x[:, :3] > 0.6).all(1)
    )
    model = gw.wrap(lambda rows: torch.tensor(forest.predict_proba(rows)), kind="probabilities")
    rows = x[(x[:, :3] < 0.4).all(1)][:5]
    result = explain(model, rows, reference=x)
    assert flipped(model, rows, result.values).all()
    known = torch.cdist(result.inputs, torch.tensor(x[forest.predict(x)]), 1).amin(1)
    assert (result.values - result.inputs).abs().sum(1).mean() < known.mean()
    assert (result.values[:, 3:] == result.inputs[:, 3:]).all()


def test_features_of_very_different_sizes_need_no_ranges():
    result = explain(linear([1e-4, 0.0], -6), torch.tensor([[30_000.0, 1.0]]))
    assert result.values[0].tolist() == pytest.approx([60_000, 1], rel=0.002)
    assert "kind='values'" in result.diagnostics["note"]


def test_a_table_or_series_without_scales_is_refused_and_not_guessed():
    frame = patients()
    model, x = gw.wrap(clinical(frame), reference=frame), frame[:3]
    with pytest.raises(gw.SettingsError, match=r"age, temperature, visits, smoker\. .*reference="):
        gw.explain("counterfactual", model, x)
    with pytest.raises(gw.SettingsError, match=r"features visits\. "):
        explain(model, x, scales={"age": 10}, fixed=["temperature", "smoker"])
    with pytest.raises(gw.SettingsError, match="reference="):
        gw.explain("counterfactual", models.Recurrent(), torch.randn(2, 4, 3))
    numbers = np.array([name not in ("sex", "ward") for name in frame])
    only_levels = gw.explain("counterfactual", model, frame[:20], fixed=numbers)
    assert set(only_levels.changes().feature) <= {"sex", "ward"}
    assert only_levels.valid.any()


def test_a_column_that_the_reference_lacks_stays_as_it_is():
    x = torch.rand(30, 2)
    reference = x.index_fill(1, torch.tensor(0), torch.nan)
    result = explain(linear([0.1, 1.0], -0.5), x[:9], reference=reference)
    assert result.valid.all()
    assert torch.equal(result.values[:, 0], x[:9, 0])
    assert not explain(linear([1.0, 0.0], -0.5), x[:9], reference=reference).valid.any()


def test_an_embedding_has_no_counterfactual():
    with pytest.raises(gw.ModelError, match="classifier's or a regression's"):
        explain(gw.wrap(nn.Linear(3, 2), kind="embedding"), torch.randn(2, 3))


@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
def test_targets_and_probabilities_for_every_kind_of_output(last):
    model, x = (
        gw.wrap(nn.Sequential(nn.Linear(6, 3), last), classes=["a", "b", "c"]),
        torch.randn(9, 6),
    )
    result = explain(model, x, target="c")
    there = model.predict(x).argmax(1) == 2
    assert (model.predict(result.values).argmax(1) == 2).all()
    assert torch.equal(result.distance == 0, there)
    sure = explain(model, x, target=[0, 1, 2] * 3, between=(0.9, None))
    reached = model.probabilities(sure.values)[range(9), [0, 1, 2] * 3]
    assert ((reached >= 0.9) & (reached < 0.905)).all()
    assert sure.diagnostics["after"] == pytest.approx(reached, abs=1e-5)


def test_one_label_of_several():
    model, x = gw.wrap(nn.Linear(6, 3), multilabel=True), torch.randn(9, 6)
    assert (model.predict(explain(model, x, target=1).values)[:, 1] > 0).all()
    assert (model.predict(explain(model, x, target=1, between=(0, 0.5)).values)[:, 1] < 0).all()


@pytest.mark.parametrize("width", [6, 200])
def test_a_regression_lands_in_a_narrow_interval(width):
    model, x = gw.wrap(models.mlp(width, 1), kind="values"), torch.randn(9, width)
    result = explain(model, x, between=(0.3, 0.31))
    assert ((model.predict(result.values) - 0.305).abs() <= 0.005).all()


def test_an_image_keeps_its_mask_and_range_and_its_answers_differ():
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(784, 2))
    x, mask = torch.rand(3, 1, 16, 16), torch.arange(16) < 4
    result = explain(net, x, fixed=mask, ranges=(0, 1), count=2, most_changes=60)
    changed = result.values != x[:, None]
    assert result.diagnostics["solver"] == "gradients"
    assert all(flipped(net, x, values).all() for values in result.values.unbind(1))
    assert not changed[..., :4].any()
    assert 0 <= result.values.min() <= result.values.max() <= 1
    assert changed.flatten(2).sum(2).max() <= 60
    assert not any(torch.equal(*pair) for pair in changed)
    assert result.plot().axes


def test_a_layer_is_changed_and_checked_through_the_head():
    model, x = gw.wrap(models.Text()), models.tokens()
    result = explain(model, x, layer="words")
    body, head = model.split("words")
    assert (head(body(x).replace(result.values)).argmax(1) != model.predict(x).argmax(1)).all()
    with pytest.raises(gw.DataError, match="layer="):
        explain(model, x)


def test_of_several_inputs_the_first_real_one_changes():
    def net(labs, dose):
        return labs.sum(1) + dose[:, 0]

    x = {"labs": torch.randn(4, 3), "dose": torch.randn(4, 1)}
    assert (net(explain(net, x).values, x["dose"]) * net(**x) < 0).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_answers_are_valid_as_given(dtype):
    net, x = nn.Linear(6, 2).to(dtype), torch.randn(20, 6)
    assert flipped(net, x, explain(net, x).values).all()


def test_in_a_pipeline_the_goal_is_to_leave_the_first_models_class():
    net, x = nn.Linear(6, 2), torch.randn(5, 6)
    assert flipped(net, x, explain(net, x, target=gw.wrap(net)).values).all()


def test_a_table_row_does_not_depend_on_the_others():
    frame = patients()
    model, settings = (
        clinical(frame),
        {"reference": frame, "count": 3, "fixed": ["age", "temperature"]},
    )
    together = explain(model, frame[:8], **settings)
    for row in (0, 3, 7):
        assert torch.equal(
            explain(model, frame[row : row + 1], **settings).values[0], together.values[row]
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fixed": ["Age"]}, "Did you mean 'age'"),
        ({"ranges": {"age": (60, 30)}}, "low end first"),
        ({"ranges": {"age": 30}}, "must be a pair"),
        ({"ranges": {"ward": ["theatre"]}}, "theatre"),
        ({"scales": {"age": 0}}, "above 0"),
        ({"between": (20, 80)}, "probabilities"),
        ({"categories": ["visits"]}, "give reference="),
        ({"fixed": np.ones(4, bool)}, "shape"),
        ({"reference": torch.zeros(5, 3)}, "reference rows have shape"),
    ],
)
def test_mistakes_are_named(settings, message):
    frame = patients(30)
    with pytest.raises(gw.GlassworkError, match=message):
        explain(clinical(frame), frame[:2], **settings)


def test_a_regression_needs_an_interval_and_nothing_free_finds_nothing():
    x = torch.randn(2, 3)
    with pytest.raises(gw.SettingsError, match="between="):
        explain(gw.wrap(nn.Linear(3, 1), kind="values"), x)
    result = explain(nn.Linear(3, 1), x, fixed=range(3))
    assert not result.valid.any()
    assert torch.equal(result.values, x)
    assert "0 of 2 rows" in result._repr_html_()


def test_of_equal_levels_the_commonest_is_taken_and_a_scale_makes_a_category_dear():
    frame = pd.DataFrame({"site": list("a" + "b" * 20 + "c" * 20), "arm": list("xy" * 20 + "x")})
    model = gw.wrap(lambda x: ((x[:, 0] < 2) | (x[:, 1] > 0)).double() - 0.5, reference=frame)
    assert explain(model, frame[40:], reference=frame, fixed="arm").changes()["to"].tolist() == [
        "b"
    ]
    dear = explain(model, frame[40:], reference=frame, scales={"site": 0.5})
    assert dear.changes().feature.tolist() == ["arm"]


def test_a_wide_table_follows_gradients_and_falls_back_on_its_categories():
    x = torch.cat([torch.rand(40, 150), torch.randint(2, (40, 1))], 1)
    for flag, changed in [(0.0, False), (100.0, True)]:
        net = linear([*[0.1, -0.1] * 75, flag], -flag / 2)
        result = explain(net, x[:2], reference=x)
        assert (result.diagnostics["solver"], bool(result.valid.all())) == ("gradients", True)
        assert (result.values != x[:2])[:, -1].tolist() == [changed] * 2


def test_a_wide_model_without_gradients_is_searched_up_to_a_limit():
    def first(x):
        return x[:, 0].detach()

    assert explain(first, torch.ones(1, 200)).diagnostics["changes"].tolist() == [1]
    with pytest.raises(gw.ModelError, match="no gradient"):
        explain(first, torch.ones(1, 5000))
