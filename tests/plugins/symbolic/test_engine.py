import math

import numpy as np
import pytest
import sympy
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.optimize import least_squares

from glasswork_symbolic import calculus, formula
from glasswork_symbolic.fitting import Problem, refine, rounded, solve
from glasswork_symbolic.formula import Factor, Free, Term, monomial
from glasswork_symbolic.model import Formulas, in_sympy
from glasswork_symbolic.moves import _straightened
from glasswork_symbolic.patches import integrals

POINTS = np.random.default_rng(0).uniform(0.5, 1.5, (2, 40))
numbers = st.floats(0.2, 1.2).map(Free)


def sums(arguments):
    powers = st.sampled_from([1.0, 1.0, 2.0, -1.0, 0.5, Free(1.3)])
    factors = st.builds(Factor, st.sampled_from(["id", *formula.SHAPES]), arguments, powers)
    terms = st.builds(Term, numbers, st.lists(factors, max_size=2).map(tuple))
    return st.lists(terms, min_size=1, max_size=2).map(tuple)


formulas = sums(st.integers(0, 1) | sums(st.integers(0, 1)).filter(lambda s: s[0].factors))


def evaluated(terms):
    with np.errstate(all="ignore"):
        values, slopes = calculus.total(terms, POINTS)
    assume(all((abs(part) < 1e3).all() for part in (values, *slopes)))
    return values, slopes


@given(formulas)
def test_numpy_torch_and_sympy_agree(terms):
    values, _ = evaluated(terms)
    module = Formulas([terms], "ab", np.zeros((2, 2)))
    np.testing.assert_allclose(module(torch.from_numpy(POINTS.T))[:, 0], values, atol=1e-9)
    symbols = sympy.symbols("a b")
    spelled = in_sympy(terms, symbols).subs(zip(symbols, POINTS[:, 0], strict=True))
    assert complex(spelled) == pytest.approx(values[0], abs=1e-9)


@given(formulas)
def test_slopes_match_finite_differences(terms):
    _, slopes = evaluated(terms)
    start = np.array([value for value, _ in formula.constants(terms)])
    for step, slope in zip(1e-7 * np.eye(len(start)), slopes, strict=True):
        up, down = (evaluated(formula.with_constants(terms, start + s))[0] for s in (step, -step))
        np.testing.assert_allclose((up - down) / 2e-7, slope, rtol=1e-3, atol=1e-4)


@given(formulas)
def test_the_standard_spelling_ignores_order(terms):
    mirrored = tuple(Term(weight, factors[::-1]) for weight, factors in terms[::-1])
    assert formula.outline(formula.tidy(mirrored)) == formula.outline(formula.tidy(terms))


def test_a_quarter_turn_makes_a_cosine():
    wave = Factor("sin", (Term(Free(2), monomial(0)), Term(math.pi / 2)))
    assert formula.tidy((Term(1.0, (wave,)),))[0].factors == (Factor("cos", wave.argument[:1]),)


def test_variable_projection_finds_the_least_squares_optimum():
    x = POINTS[0]
    y = 2 * np.exp(-1.3 * x) + 0.5 + 0.001 * np.random.default_rng(1).normal(size=len(x))
    problem = Problem(
        points=POINTS,
        target=y,
        measure=np.asarray,
        given=np.empty((0, 40)),
        floor=1e-12,
        evidence=40,
        prices=[1, 1],
    )
    start = (Term(Free(1), (Factor("exp", (Term(Free(-4), monomial(0)),)),)), Term(Free(1)))
    fit = refine(solve(problem, start))
    best = least_squares(lambda c: c[0] * np.exp(c[1] * x) + c[2] - y, [2, -1, 0])
    np.testing.assert_allclose(fit.values, best.x, rtol=2e-3)
    np.testing.assert_allclose(fit.covariance, np.linalg.inv(best.jac.T @ best.jac), rtol=0.02)
    short = rounded(fit)
    assert short.terms[0].weight == 2
    assert short.error < 1.3 * fit.error


@pytest.mark.parametrize(("rate", "dropped"), [(0.01, True), (2, False)])
def test_a_function_that_barely_bends_is_tried_without(rate, dropped):
    inner = (Term(Free(rate), monomial(0)),)
    found = [*_straightened((Factor("sin", inner),), POINTS)]
    assert found == [(Factor("id", inner),)] * dropped


@pytest.mark.parametrize(("shift", "safe"), [(-0.499, False), (-1.0, False), (-0.2, True)])
def test_a_pole_at_the_edge_of_the_data_is_refused(shift, safe):
    pole = Factor("id", (Term(1.0, monomial(0)), Term(shift)), -1.0)
    assert calculus.is_safe((Term(1.0, (pole,)),), POINTS) == safe


@pytest.mark.parametrize("order", [1, 2])
def test_the_true_equation_s_residual_falls_faster_than_the_squared_step(order):
    residuals = []
    for count in (15, 29):
        time = np.linspace(0, 3, count)
        weights, x = integrals(time, order, 5)[0], 1 / (1 + 5 * np.exp(-2 * time))
        slope = 2 * x * (1 - x)
        right = slope if order == 1 else 2 * slope * (1 - 2 * x)
        residuals.append(abs(weights[order] @ x - weights[0] @ right).max())
    assert residuals[1] < residuals[0] / 4 < 1e-4
