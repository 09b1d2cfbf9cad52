import numpy as np
import pandas as pd
import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import glasswork as gw
from tests.benchmarks.symbolic import systems
from tests.benchmarks.symbolic.systems import same_form, t, x, y
from tests.plugins.symbolic.cases import decay

PENDULUM = systems.TUNED_ON["pendulum"]._replace(runs=12)


def fit(values, time, method="dcode", subject=None, **options):
    return gw.fit(method, gw.Data(values, time=time, subject=subject), **options)


def long_table():
    values, time = decay()
    table = {"patient": np.repeat([*"abcdef"], 25), "day": np.tile(time, 6), "x": values.ravel()}
    return pd.DataFrame(table)


@pytest.fixture(scope="module")
def pendulum():
    return fit(*PENDULUM.observe(0.05, 0), names=["x", "y"])


@pytest.mark.parametrize("name", ["Gompertz", "logistic", "Selkov", "Lorenz", "forced decay"])
def test_known_systems_at_ten_percent_noise(name):
    system = (systems.PAPER | systems.TUNED_ON)[name]
    system = system._replace(runs=4) if name == "Lorenz" else system
    values, time = system.observe(0.1, 0)
    model = fit(values, time, names=[*system.names])
    assert same_form(model.expression, system.rates)
    assert model.fits
    if system.scale:
        assert model.report.diagnostics["noise"]["x"] == pytest.approx(0.1 * system.scale, rel=0.1)


def test_exact_data_give_the_exact_equation():
    system = systems.TUNED_ON["Michaelis-Menten"]._replace(runs=5)
    assert list(fit(*system.observe(0, 0)).expression) == system.rates


def test_the_model_computes_its_expression(pendulum):
    states = np.random.default_rng(0).normal(size=(5, 2))
    spelled = sympy.lambdify([x, y], list(pendulum.expression))(*states.T)
    np.testing.assert_allclose(pendulum.predict(states).T, spelled)
    assert pendulum.classes == ("dx/dt", "dy/dt")
    assert str(pendulum).startswith("dx/dt = ")


def test_solve_follows_the_true_trajectories(pendulum):
    clean, time = PENDULUM.observe(0, 1)
    np.testing.assert_allclose(pendulum.solve(clean[:3, 0], time[:20]), clean[:3, :20], atol=0.1)
    for start, times in [([1.0], time), ([1, np.nan], time), ([1, 1], [0, 2, 1])]:
        with pytest.raises(gw.DataError):
            pendulum.solve(start, times)


def test_the_plotted_solution_solves_the_equations(pendulum):
    for _, (time,), data, solution in pendulum.report.patches:
        np.testing.assert_allclose(pendulum.solve(solution[:, 0], time).T, solution, atol=0.03)
        assert (data - solution).std() < 0.1
    assert len(pendulum.report.plot().axes) == 2


@settings(max_examples=5)
@given(st.integers(-5, 5), st.integers(-3, 3), st.sampled_from([0, 1e6]))
def test_units_change_only_the_constants(size, pace, start):
    values, time = decay()
    (rate,) = fit(values * 10.0**size, (time + start) * 10.0**pace).expression
    assert float(rate / x) == pytest.approx(-0.8 / 10.0**pace, rel=0.02)


def test_every_layout_gives_the_same_equation():
    values, time = decay()
    table = long_table().sample(frac=1, random_state=0)
    table.loc[999] = [None, np.nan, np.nan]
    dates = pd.Timestamp("2024-03-01") + pd.to_timedelta(table["day"], "D")
    layouts = [
        (torch.tensor(values), torch.tensor(time), None),
        (values[..., 0], np.tile(time, (6, 1)), None),
        (list(values), [time] * 6, None),
        ({"x": values}, time, None),
        (table, table["day"], table["patient"]),
        (table["x"].astype(str), dates, table["patient"]),
        (table[["x"]], dates.dt.strftime("%Y-%m-%d %H:%M:%S"), table["patient"]),
    ]
    expected = fit(values, time).expression
    for data, times, subject in layouts:
        assert fit(data, times, subject=subject).expression == expected


def test_irregular_visits_and_missing_values():
    rng = np.random.default_rng(0)
    values, time = PENDULUM._replace(rate=20).observe(0.03, 0)
    values[rng.random(values.shape) < 0.1] = np.nan
    visits = [np.sort(rng.choice(len(time), count, replace=False)) for count in (3, *range(60, 71))]
    runs = [run[some] for run, some in zip(values, visits, strict=True)]
    model = fit(runs, [time[some] for some in visits], names=["x", "y"])
    assert same_form(model.expression, PENDULUM.rates)
    assert model.report.diagnostics["runs_too_short"] == 1


def test_data_that_follow_no_equation_are_called_so():
    noise = np.random.default_rng(0).normal(size=(10, 50, 1))
    walk = fit(noise.cumsum(1), np.arange(50), effort=0.3)
    assert not walk.fits
    assert "No short equation fits" in str(walk)
    white = fit(noise, np.arange(50))
    assert list(white.expression) == [0]
    assert "looks like noise" in str(white)


def test_time_can_be_kept_out():
    values, time = systems.TUNED_ON["forced decay"]._replace(runs=5).observe(0.02, 0)
    assert fit(values, time).columns.names == ("x", "t")
    assert fit(values, time, autonomous=True, effort=0.3).columns.names == ("x",)


def test_a_constant_variable_acts_as_a_covariate():
    dose, time = np.linspace(0.5, 2, 8)[:, None], np.linspace(0, 3, 30)
    level = np.linspace(1, 3, 8)[[3, 0, 6, 1, 7, 2, 5, 4], None] * np.exp(-dose * time)
    model = fit(np.stack([level, dose + 0 * time], -1), time, names=["x", "y"])
    assert list(model.expression) == [-x * y, 0]


def test_a_second_order_equation_from_positions_alone():
    values, time = PENDULUM.observe(0.02, 0)
    model = fit(values[..., :1], time, "dcipher")
    angle = sympy.Function("x")(t)
    assert model.equations[0].lhs == angle.diff(t, 2)
    assert same_form(model.expression, [angle.diff(t) + sympy.sin(3 * x)])
    clean = PENDULUM.observe(0, 1)[0][0, :20]
    np.testing.assert_allclose(model.solve(clean[0], time[:20]), clean[:, :1], atol=0.05)


@pytest.mark.parametrize("field", [systems.HEAT, systems.FIELDS_TUNED_ON["Burgers"]])
def test_partial_equations(field):
    values, grid = field.observe(0.05, 0, fields=4)
    model = fit(values, grid, "dcipher", space={"x": grid})
    assert same_form(model.expression, [field.right])
    weights = (side.coeff(systems.u_xx) for side in (model.expression[0], field.right))
    assert float(next(weights) / next(weights)) == pytest.approx(1, abs=0.15)
    _, _, data, solution = model.report.patches[0]
    assert (data - solution).std() == pytest.approx(model.report.diagnostics["noise"]["u"], rel=0.7)
    assert model.report.plot().axes
    with pytest.raises(gw.ModelError, match="ordinary equations"):
        model.solve([1.0], grid)


def test_names_are_never_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(sympy.parsing.sympy_parser, "eval_expr", None)
    table = long_table().rename(columns={"x": "1/0 <b>$", "day": "lambda"})
    gw.save(fit(table, table["lambda"], subject=table["patient"]), tmp_path / "m.glass")
    model = gw.load(tmp_path / "m.glass")
    assert float(model.expression[0] / sympy.Symbol("1/0 <b>$")) == pytest.approx(-0.8, abs=0.01)
    assert model.equations[0].lhs.variables == (sympy.Symbol("lambda"),)
    assert "could not be shown" not in model.report._repr_html_()


VALUES, TIME = decay()


@pytest.mark.parametrize(
    ("values", "time", "options", "message"),
    [
        (VALUES, None, {}, "needs time"),
        (VALUES[:, :4], TIME[:4], {}, "5 times or more"),
        (VALUES.reshape(-1, 1), np.tile(TIME, 6), {}, "twice.*subject="),
        (VALUES + np.inf, TIME, {}, "'x' is infinite in run 0"),
        (VALUES[0], np.r_[np.nan, TIME[1:]], {}, "time is missing"),
        (VALUES[0], ["3/4/2024"] * 25, {}, "ambiguous"),
        (VALUES, TIME, {"names": ["a", "b"]}, "2 entries, for 1"),
        (np.ones((2, 25, 30)), TIME, {}, "limit is 20"),
        (long_table(), np.tile(TIME, 6), {}, "Column 'patient' holds 'a'"),
        (np.ones((2, 25, 9)), TIME, {"method": "dcipher", "space": {"x": TIME}}, "has shape"),
        (VALUES, TIME, {"method": "dcipher", "space": [TIME]}, "space must map"),
    ],
)
def test_bad_input_is_named(values, time, options, message):
    with pytest.raises(gw.GlassworkError, match=message):
        fit(values, time, **options)


@pytest.mark.gpu
def test_gpu_matches_cpu():
    cpu, gpu = (fit(VALUES, TIME, device=device) for device in ("cpu", "cuda"))
    torch.testing.assert_close(gpu.predict(VALUES[0]).cpu(), cpu.predict(VALUES[0]))
