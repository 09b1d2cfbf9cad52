import numpy as np
import pandas as pd
import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import glasswork as gw
from glasswork import kit
from tests.benchmarks.symbolic import functions

BOTH = pytest.mark.parametrize("method", ["symbolic_metamodel", "symbolic_pursuit"])
x0, x1, x2 = sympy.symbols("x0:3")


def rows(columns, count=200):
    return np.random.default_rng(0).uniform(0.1, 2, (count, columns))


def mimic(function, x, method="symbolic_metamodel", kind="values", samples=200, **options):
    return gw.explain(method, gw.wrap(function, kind=kind), x, samples=samples, **options)


@pytest.fixture(scope="module")
def planted():
    return mimic(lambda x: 2 * x[:, 0] * torch.sin(1.5 * x[:, 1]) + x[:, 0] ** 2, rows(3))


@pytest.mark.parametrize("name", functions.PAPER)
def test_the_paper_s_functions(name):
    problem = functions.PAPER[name]
    result = mimic(
        lambda x: torch.from_numpy(functions.evaluate(problem[0], x.numpy())),
        functions.sample(problem, 500, 0),
        samples=400,
    )
    fresh = functions.sample(problem, 1000, 1)
    truth = functions.evaluate(problem[0], fresh)
    assert (
        np.square(functions.evaluate(result.expression, fresh) - truth).mean() < 1e-4 * truth.var()
    )
    assert result.expression == problem[0] or name.startswith("J0")


@pytest.mark.parametrize(
    "truth",
    [
        x0 * x1 / x2**2,
        4 * sympy.log(x0) + 11 * sympy.log(x1) + 9 * sympy.log(x2) + 6,
        4 * sympy.exp(-6 * x0) + sympy.exp(-x0),
        (x0 + x1) / (1 + x0 * x1),
        sympy.sqrt(x0**2 + x2**2),
        x1 * sympy.exp(-2 / x0),
        x1 - x1 * sympy.exp(-x0 / x2),
    ],
    ids=str,
)
def test_products_ratios_and_compositions(truth):
    result = mimic(lambda x: torch.from_numpy(functions.evaluate(truth, x.numpy())), rows(3))
    assert result.expression == truth


def test_pursuit_finds_planted_ridges():
    def ridges(x):
        return torch.sin(x[:, 0] + 2 * x[:, 1] - x[:, 2]) + 0.5 * torch.exp(x[:, 1] - 0.7 * x[:, 2])

    found = mimic(ridges, rows(4, 400) - 1, "symbolic_pursuit").expression
    assert found - sympy.sin(x0 + 2 * x1 - x2) - 0.5 * sympy.exp(x1 - 0.7 * x2) == 0


@settings(max_examples=8)
@given(st.lists(st.integers(-99, 99).filter(bool), min_size=1, max_size=5), st.integers(-6, 6))
def test_a_linear_model_s_importance_is_its_slopes_in_any_units(slopes, exponent):
    weights, x = torch.tensor(slopes).double(), rows(len(slopes)) * 10.0**exponent
    result = mimic(lambda x: x @ weights, x, "symbolic_pursuit")
    np.testing.assert_allclose(result.importance(x[:2]), [slopes] * 2, rtol=1e-5)


def test_derivatives_match_the_closed_form(planted):
    a, b, _ = (x := rows(3, 5)).T
    with torch.no_grad():
        slopes, bends = planted.importance(x), planted.interactions(x)
    expected = np.c_[2 * np.sin(1.5 * b) + 2 * a, 3 * a * np.cos(1.5 * b), 0 * a]
    np.testing.assert_allclose(slopes, expected)
    cross = 3 * np.cos(1.5 * b[4])
    np.testing.assert_allclose(
        bends.loc[4], [[2, cross], [cross, -4.5 * a[4] * np.sin(1.5 * b[4])]]
    )


def test_the_formula_is_a_model_that_other_methods_take(planted):
    x = rows(3, 4)
    slopes = gw.explain("saliency", planted.model, x).values
    np.testing.assert_allclose(abs(slopes), abs(planted.importance(x)), rtol=1e-6)


def test_the_trade_off_can_be_walked(planted):
    assert planted.lengths == sorted(set(planted.lengths))
    assert planted.at(100).expression == planted.expression
    short = planted.at(1)
    assert not short.fits
    assert repr(short).startswith("This formula does not fit")
    with pytest.raises(gw.SettingsError, match="shortest"):
        planted.at(0)


@BOTH
def test_the_printed_formula_is_the_function_that_was_scored(method):
    net, x = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1), nn.Sigmoid()), 4 * rows(3)
    result = gw.explain(method, net, x, samples=200, effort=0.2)
    assert len(result.models) > 3
    for model, fidelity in zip(result.models, result.fidelities, strict=True):
        predicted = model.predict(result.rows).numpy()
        for expression in (model.expression, sympy.parse_expr(str(model))):
            spelled = functions.evaluate(expression, result.rows.numpy())
            np.testing.assert_allclose(spelled, predicted, rtol=1e-10)
        answers = gw.wrap(net).predict(result.rows)[:, 0].double().numpy()
        unexplained = np.square(predicted - answers).mean() / answers.var()
        assert fidelity == pytest.approx(1 - unexplained, abs=1e-4)
        assert 0 <= predicted.min() <= predicted.max() <= 1


def test_held_out_rows_do_not_shape_the_formula(planted):
    x = rows(3)
    held = torch.from_numpy(x[np.isin(x[:, 0], planted.rows[:, 0].numpy()), 0])
    assert len(held) == 40

    def changed_there(x):
        return 2 * x[:, 0] * torch.sin(1.5 * x[:, 1]) + x[:, 0] ** 2 + 9 * torch.isin(x[:, 0], held)

    result = mimic(changed_there, x)
    assert result.expression == planted.expression
    assert not result.fits


def test_subjects_stay_on_one_side():
    subject = np.arange(100) // 10
    result = mimic(lambda x: x[:, 0], gw.Data(np.c_[subject, rows(1, 100)], subject=subject))
    assert result.rows[:, 0].unique(return_counts=True)[1].tolist() == [10, 10]


@BOTH
def test_when_no_short_formula_fits_the_result_says_so(method):
    result = mimic(lambda x: torch.sin(1e4 * x.prod(1)), rows(3), method, effort=0.2)
    assert not result.fits
    assert "No short formula fits" in result._repr_html_()


@pytest.mark.parametrize("kind", ["values", "probabilities"])
def test_a_constant_model(kind):
    result = mimic(lambda x: 0 * x[:, 0] + 0.25, rows(2), kind=kind)
    assert (float(result.expression), result.fits) == (0.25, True)
    assert result.importance().eq(0).all(axis=None)
    assert result.interactions().empty
    assert result.plot().axes


def test_a_large_offset_does_not_pass_for_fidelity():
    result = mimic(lambda x: 1e6 + torch.sin(1e4 * x.prod(1)), rows(2), effort=0.05)
    assert result.fidelity < 0.2


def test_a_formula_that_fails_on_rows_that_were_not_held_out_does_not_fit():
    x = rows(1)
    held = mimic(lambda x: x[:, 0], x).rows[:, 0].numpy()
    odd = torch.from_numpy(np.setdiff1d(x, held)[[20, 90]])
    result = mimic(lambda x: 9 * x[:, 0] + 40 * torch.isin(x[:, 0], odd), x, length=2)
    assert result.fidelity > 0.9
    assert not result.fits
    assert "on all rows" in repr(result)


def test_a_rare_zero_keeps_the_formula_clear_of_its_logarithm():
    x = np.r_[rows(1, 3000), [[0]]]
    result = mimic(lambda x: x[:, 0].clamp(min=0.1).log(), x, effort=0.1)
    assert result.fits
    assert result.model.predict(x).isfinite().all()


def test_probabilities_that_are_tiny_or_all_or_nothing():
    rare = mimic(lambda x: torch.sigmoid(3 * x[:, 0] - 25), rows(1), kind="probabilities")
    assert str(rare.model) == "1/(exp(25 - 3*x0) + 1)"
    rule = mimic(lambda x: (x[:, 0] > 1).double(), rows(2), kind="probabilities", effort=0.1)
    assert rule.fits
    assert mimic(lambda x: 0 * x[:, 0], rows(1), kind="probabilities").expression == 0


def test_a_sharp_bend_does_not_overflow_in_sympy():
    x = rows(1)
    result = mimic(lambda x: (x[:, 0] - 0.8).relu(), x, functions="softplus", effort=0.15)
    for model in result.models:
        np.testing.assert_allclose(
            functions.evaluate(model.expression, x), model.predict(x), atol=1e-8
        )


def test_targets():
    def logits(x):
        return torch.stack([x[:, 0], 9 * x[:, 1] + 2, -x[:, 0]], 1)

    assert mimic(logits, rows(2), kind="logits").expression == 9 * x1 + 2
    assert mimic(logits, rows(2), kind="logits", target=2).expression == -x0
    assert mimic(lambda x: -x[:, 0], rows(2), kind="logits").expression == -x0
    probability = mimic(lambda x: torch.sigmoid(30 * x[:, 0] - 20.5), rows(2), kind=None)
    assert str(probability.model) == "1/(exp(20.5 - 30*x0) + 1)"
    assert probability.model.kind == "probabilities"


def test_a_variable_far_from_zero_stays_computable():
    years = np.arange(2000.0, 2020, 0.1)
    result = mimic(lambda year: torch.exp(0.5 * (year - 2000)), years)
    np.testing.assert_allclose(functions.evaluate(result.expression, years[:, None])[20], np.e)


def test_categories_and_gaps_keep_the_user_s_names_and_units():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"crp": rng.uniform(5, 200, 200), "ward": rng.choice([*"abc"], 200)})
    frame.loc[::9, "crp"] = np.nan
    encoder = kit.TableEncoder.fit(frame)
    model = gw.wrap(
        lambda x: 0.02 * x[:, 0].nan_to_num(float(encoder.mean[0])) + 3 * (x[:, 1] == 2),
        kind="values",
        reference=frame,
    )
    result = gw.explain("symbolic_metamodel", model, frame, samples=200, length=4)
    assert result.expression.free_symbols == {sympy.Symbol("crp"), sympy.Symbol("ward=c")}
    assert result.fidelity > 0.99
    fill = result.diagnostics["gaps_filled_with"]["crp"]
    expected = result.expression.subs({sympy.Symbol("crp"): fill, sympy.Symbol("ward=c"): 1})
    gap = pd.DataFrame({"ward": ["c"], "crp": [np.nan]})
    assert result.model.predict(gap).item() == pytest.approx(float(expected))


def test_column_names_are_never_parsed(tmp_path, monkeypatch):
    names = ["1/0", "lambda", "E", "a b$^{", "<b>x</b>", "größe (m²)"]
    frame = pd.DataFrame(rows(6), columns=names)
    monkeypatch.setattr(sympy.parsing.sympy_parser, "eval_expr", None)
    gw.save(mimic(lambda x: x[:, :5].sum(1) + x[:, 5].log(), frame), tmp_path / "f.glass")
    result = gw.load(tmp_path / "f.glass")
    *added, last = map(sympy.Symbol, names)
    assert result.expression == sum(added) + sympy.log(last)
    assert "`1/0`" in repr(result)
    assert list(result.importance(frame[names[::-1]]).columns) == names
    page = result._repr_html_()
    assert "<b>x" not in page
    assert "could not be shown" not in page


def test_settings_bound_the_formula():
    result = mimic(lambda x: x[:, 0].exp() * x[:, 1].sin(), rows(2), functions="Log", length=8)
    assert max(result.lengths) <= 8
    assert not any(m.expression.has(sympy.exp, sympy.sin, sympy.cos) for m in result.models)


def test_a_loader_gives_the_same_formula():
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(rows(2))), 16)
    assert mimic(lambda x: x[:, 0] / x[:, 1], loader).expression == x0 / x1


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (rows(2, 5), {}, "at least 20 rows"),
        (np.ones((30, 3, 4, 4)), {}, "needs a table"),
        (np.ones((30, 2)), {}, "are the same"),
        (np.ones((30, 1001)), {}, "limit is 1000"),
        (np.r_[rows(2), [[np.nan, 1]]], {}, "Rows 200"),
        (rows(2), {"target": [0] * 200}, "one output for all rows"),
        (rows(2), {"functions": ["expo"]}, "Did you mean 'exp'"),
    ],
)
def test_bad_input_is_named(x, options, message):
    with pytest.raises(gw.GlassworkError, match=message):
        mimic(lambda x: x.flatten(1).sum(1), x, **options)


@pytest.mark.gpu
def test_gpu_matches_cpu():
    net = nn.Linear(2, 1)
    cpu, gpu = (
        gw.explain("symbolic_metamodel", gw.wrap(net, device=device), rows(2)).model.to(device)
        for device in ("cpu", "cuda")
    )
    torch.testing.assert_close(gpu.predict(rows(2)).cpu(), cpu.predict(rows(2)), atol=1e-5, rtol=0)
