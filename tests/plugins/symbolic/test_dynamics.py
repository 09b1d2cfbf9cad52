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
    for start in ([1.0], [1, np.nan], ["a", 1], {"x": 1}):
        with pytest.raises(gw.DataError, match="start"):
            pendulum.solve(start, time)
    for times in ([0, 2, 1], [0], [0, np.inf], pd.date_range("2024", periods=3)):
        with pytest.raises(gw.DataError, match="time must"):
            pendulum.solve([1, 1], times)


def test_a_start_is_matched_by_name(pendulum):
    start, expected = {"id": 7, "y": 0.0, "x": 1.0}, pendulum.solve([1, 0], [0, 1])
    for named in (start, pd.Series(start), pd.DataFrame([start])):
        assert torch.equal(pendulum.solve(named, [0, 1]).squeeze(), expected)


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
    assert not white.fits
    assert "looks like noise" in str(white)


@pytest.mark.parametrize(("steps", "seed"), [(25, 0), (25, 1), (25, 7), (60, 5)])
def test_a_formula_that_suits_one_random_walk_does_not_count(steps, seed):
    walk = np.random.default_rng(seed).normal(size=(steps, 1)).cumsum(0)
    assert not fit(walk, np.arange(steps)).fits


def test_one_short_run_and_a_constant_still_fit():
    values, time = decay(runs=1, noise=0.05)
    model = fit(np.concatenate([values, np.ones_like(values)], -1), time)
    assert model.fits
    assert same_form(model.expression, [sympy.Symbol("x0"), sympy.S.Zero])


def test_a_variable_that_is_no_longer_measured():
    (values, time), rng = decay(runs=12), np.random.default_rng(0)
    values = np.concatenate([values, rng.normal(time[:, None], 0.05, values.shape)], -1)
    for run, last in zip(values, range(8, 20), strict=True):
        run[last:, 0] = np.nan
    model = fit(values, time, names=["x", "y"])
    assert model.fits
    assert float(model.expression[0] / x) == pytest.approx(-0.8, abs=0.01)


def test_relative_noise_over_orders_of_magnitude():
    rng, time = np.random.default_rng(0), np.arange(15)
    load = 10 ** rng.uniform(3, 7, (20, 1)) * np.exp(-0.5 * time + rng.normal(0, 0.1, (20, 15)))
    (rate,) = fit(load[..., None], time).expression
    assert float(rate / x) == pytest.approx(-0.5, abs=0.01)


def test_mistyped_values_are_left_out_and_counted():
    system = systems.PAPER["logistic"]._replace(rates=[x - x**2], runs=10)
    values, time = system.observe(0.05, 0)
    values[3, 40] *= 10
    values[5, 9] = 999
    model = fit(values, time)
    assert same_form(model.expression, system.rates)
    assert "2 of the values of x" in str(model)


def test_a_rough_term_cannot_excuse_its_own_errors():
    system = systems.TUNED_ON["toggle switch"]
    assert same_form(fit(*system.observe(0.1, 5), names=["x", "y"]).expression, system.rates)


def test_a_saturating_exponential_is_found_and_its_near_twin_is_pointed_out():
    system = systems.TUNED_ON["Toda spring"]
    model = fit(*system.observe(0.1, 1), names=["x", "y"])
    assert same_form(model.expression, system.rates)
    assert "Another form fits about as well" in str(model)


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
