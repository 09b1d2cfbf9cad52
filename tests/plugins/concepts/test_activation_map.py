"""The activation map against classical scaling and a known logistic model."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import glasswork as gw
from glasswork import kit
from glasswork_concepts import antidepressants
from tests.plugins.concepts.cases import planted, rows, trained


@pytest.mark.parametrize("width", [8, 600])
def test_the_map_is_gowers_classical_scaling(width):
    net = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 2)).requires_grad_(False)
    x = rows(50).x * torch.tensor([4, 2, 1, 1])
    result = gw.explain("activation_map", net, x, case=7, target=1)
    centring = torch.eye(50) - 1 / 50
    values, vectors = torch.linalg.eigh(
        -centring @ torch.cdist(*[net[:2](x)] * 2) ** 2 @ centring / 2
    )
    expected = vectors[:, -2:] * values[-2:].sqrt()
    assert_close(result.coordinates.abs(), expected.flip(1).abs(), atol=5e-3, rtol=0)
    assert result.diagnostics["variance_shown"] == pytest.approx(
        float(values[-2:].sum() / values.sum()), 1e-3
    )
    assert_close(result.case_coordinates, result.coordinates[7], atol=1e-4, rtol=0)
    assert_close(result.trace["1"], net[:2](x)[7])
    assert_close(result.output.float(), net(x).softmax(1)[:, 1])


def clinic():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(50, 10, 400), "ward": rng.choice([*"abbc"], 400)})
    table = table.assign(smokes=rng.integers(2, size=400), site=1.0)
    encoder, last = kit.TableEncoder.fit(table), nn.Linear(6, 1)
    last.weight.data = torch.tensor([[0.05, 1.0, 0.3, -0.2, 0.7, 0]]) * encoder.scale
    return gw.wrap(nn.Sequential(encoder, last)).replace(columns=encoder.columns), table


def test_a_logistic_model_gets_its_own_odds_ratios():
    model, table = clinic()
    result = gw.explain("activation_map", model, table, target=1, layer="0")
    found = result.to_frame()
    expected = {"age": 0.05, "ward: a against b": 0.7, "ward: c against b": -0.5, "smokes": 0.7}
    assert np.log(found.odds_ratio).to_dict() == pytest.approx(expected, abs=2e-3)
    assert found.step.tolist() == pytest.approx([table.age.std(ddof=0), 1, 1, 1], 1e-4)
    assert result.diagnostics["fidelity"] > 0.9999
    assert result.diagnostics["case_surrogate"] == pytest.approx(result.case_output, abs=1e-3)
    slopes = gw.explain("activation_map", gw.wrap(model, kind="values"), table, layer="0")
    assert slopes.to_frame().change.to_dict() == pytest.approx(expected, abs=2e-3)
    slopes.plot().canvas.draw()


def test_a_case_is_a_position_or_a_row_in_any_form():
    model, table = clinic()
    table.loc[3, "age"] = np.nan
    forms = 3, table.iloc[3], table.iloc[[3], ::-1], table.iloc[3].to_dict()
    found = [
        gw.explain("activation_map", model, table, case=c, layer="0", samples=50) for c in forms
    ]
    assert len({round(result.case_output, 6) for result in found}) == 1
    assert found[1].case_inputs["ward"] == table.ward[3]
    assert len(found[0].ids) == len(found[0].coordinates) == 50


def test_fidelity_is_low_where_no_logistic_regression_fits():
    x = 2 * rows(400).x[:, :2]
    layers = lambda: nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 2))  # noqa: E731
    net = trained(layers, x, (x.prod(1) > 0).long())
    assert gw.explain("activation_map", net, x).diagnostics["fidelity"] < 0.1


def test_other_inputs_get_odds_ratios_of_their_concepts():
    data = rows()
    net = nn.Sequential(nn.Flatten(), *planted((1.0, -1.0, 0, 0)).module)
    result = gw.explain("activation_map", net, data.replace(x=data.x.view(-1, 2, 2)), target=1)
    up, down, idle = result.to_frame().odds_ratio
    assert up > 5 > 2 > idle > 0.5 > 0.2 > down


def test_the_toy_problem_needs_more_than_a_logistic_regression():
    data = antidepressants()
    assert data.x.shape == (3759, 7)
    moderate = data.x.madrs.between(20, 26)
    gaps = [
        data.y[rows].groupby(data.x.earlier_episode).mean().diff().iloc[1]
        for rows in (moderate, data.x.madrs > 45)
    ]
    assert gaps[0] > 0.4 > 0.1 > gaps[1]


@pytest.mark.parametrize(
    ("model", "count", "settings", "message"),
    [
        (planted(), 1, {}, "Give the whole cohort"),
        (planted(), 20, {"case": 20}, "no position"),
        (planted(), 20, {"case": torch.zeros(2, 4)}, "takes one row"),
        (gw.wrap(planted().module, kind="embedding"), 20, {}, "an embedding"),
    ],
)
def test_bad_input_is_named(model, count, settings, message):
    with pytest.raises(gw.GlassworkError, match=message):
        gw.explain("activation_map", model, rows(count).x, **settings)
