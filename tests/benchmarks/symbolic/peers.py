"""gplearn and PySINDy's weak form, each given every advantage that a user could give it."""

import warnings

import numpy as np
import sympy

from tests.benchmarks.timing import clock

THRESHOLDS = (0.01, 0.02, 0.05, 0.08, 0.15, 0.3, 0.5, 0.8)
WINDOWS = (1 / 40, 1 / 20, 1 / 8)


def genetic(points, values, seconds):
    """Evolve 15,000 trees for 20 generations, until R² is 0.9999, or until the time is up."""
    from gplearn.functions import make_function
    from gplearn.genetic import SymbolicRegressor

    exp = make_function(function=lambda u: np.exp(u.clip(max=50)), name="exp", arity=1, wrap=False)
    search = SymbolicRegressor(
        population_size=15_000,
        function_set=("add", "sub", "mul", "div", "sin", "cos", "log", "sqrt", exp),
        const_range=(-3, 3),
        init_depth=(1, 6),
        metric="rmse",
        parsimony_coefficient=1e-3 * values.std(),
        p_crossover=0.69,
        p_subtree_mutation=0.133,
        p_hoist_mutation=0.036,
        p_point_mutation=0.09,
        warm_start=True,
        low_memory=True,
        random_state=0,
    )
    started = clock()
    for generation in range(1, 21):
        with np.errstate(all="ignore"):
            search.set_params(generations=generation).fit(points, values)
        close = search.run_details_["best_fitness"][-1] < 0.01 * values.std()
        if close or clock() - started > seconds:
            break
    return search, generation, clock() - started


def floored(function):
    return lambda u: function(np.maximum(u, 1e-6)) + 0 * u


def weak_sindy(trajectories, time, variables):
    """Give the equations for each window and threshold, and the seconds of one such fit.

    The library has the cubic polynomials and, for one variable, the two terms that the growth
    curves need.
    """
    import pysindy

    functions, terms = pysindy.PolynomialLibrary(3), None
    if len(variables) == 1:
        (x,) = variables
        terms = [sympy.S.One, x, x**2, x**3, x * sympy.log(x), x**1.5]
        functions = pysindy.CustomLibrary([floored(sympy.lambdify(x, term)) for term in terms])
    found, seconds = {}, []
    for window in WINDOWS:
        np.random.seed(0)  # noqa: NPY002 (PySINDy draws its windows from the global generator.)
        started = clock()
        library = pysindy.WeakPDELibrary(
            function_library=functions, spatiotemporal_grid=time, K=50, H_xt=window * time[-1]
        )
        with warnings.catch_warnings(action="ignore"):
            parts = library.fit_transform(list(trajectories))
            rates = np.vstack(
                [np.asarray(library.convert_u_dot_integral(run)) for run in trajectories]
            )
        columns = np.vstack([np.asarray(part) for part in parts])
        seconds.append(clock() - started)
        if len(variables) > 1:
            terms = [sympy.prod(map(pow, variables, map(int, p))) for p in functions.powers_]
        for threshold in THRESHOLDS:
            with warnings.catch_warnings(action="ignore"):
                weights = pysindy.STLSQ(threshold, alpha=1e-8).fit(columns, rates).coef_
            found[window, threshold] = [
                sum((w * term for w, term in zip(row, terms, strict=True) if w), sympy.S.Zero)
                for row in weights
            ]
    return found, min(seconds)
