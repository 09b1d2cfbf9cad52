"""Differential equations to recover, their noisy data, and the test for the right form."""

from typing import NamedTuple

import numpy as np
import sympy
from scipy.integrate import solve_ivp
from sympy import Derivative, Function, cos, exp, log, sin, symbols

x, y, z, t = symbols("x y z t")


class System(NamedTuple):
    rates: list
    end: float
    rate: float
    low: object
    high: object
    scale: float | None = None
    runs: int = 50

    @property
    def names(self):
        return "xyz"[: len(self.rates)]

    def observe(self, noise, seed):
        """Give (runs, steps, variables) with noise of `noise` times the scale, and the times."""
        rng, width = np.random.default_rng(seed), len(self.rates)
        start = rng.uniform(self.low, self.high, (self.runs, width))
        time = np.linspace(0, self.end, round(self.end * self.rate) + 1)
        function = sympy.lambdify([t, *(x, y, z)[:width]], self.rates)

        def rates(now, flat):
            return np.ravel(np.broadcast_arrays(*function(now, *flat.reshape(width, -1))))

        solved = solve_ivp(
            rates, (0, self.end), start.T.ravel(), "DOP853", time, rtol=1e-8, atol=1e-10
        )
        clean = solved.y.reshape(width, self.runs, -1).transpose(1, 2, 0)
        scale = self.scale or clean.std((0, 1))
        return clean + noise * scale * rng.normal(size=clean.shape), time


# As in the D-CODE repository.
PAPER = {
    "Gompertz": System([-1.5 * x * log(1.5 * x)], 4, 10, 0, 0.01, 0.2341),
    "logistic": System([x * (1 - x**0.5)], 10, 5, 0, 0.1, 0.3197),
    "Selkov": System([0.75 - 0.1 * x - x * y**2, -y + 0.1 * x + x * y**2], 15, 10, 0, 0.1, 0.5641),
    "Lorenz": System([10 * (y - x), x * (28 - z) - y, x * y - 8 * z / 3], 10, 50, 0, 10, 8.555),
}
TUNED_ON = {
    "Michaelis-Menten": System([-2 * x / (0.8 + x)], 4, 8, 0.5, 6),
    "pendulum": System([y, -3 * sin(x) - 0.2 * y], 8, 6, -2, 2),
    "Lotka-Volterra": System([1.1 * x - 0.4 * x * y, 0.1 * x * y - 0.4 * y], 20, 3, 2, 6),
    "forced decay": System([-0.7 * x + 2 * sin(1.9 * t)], 10, 5, -2, 2),
    "Van der Pol": System([y, 1.5 * (1 - x**2) * y - x], 12, 8, -2, 2),
    "SIR": System([-1.8 * x * y, 1.8 * x * y - 0.5 * y], 12, 4, (0.5, 0.02), (1, 0.2)),
    "Bertalanffy": System([1.6 * x ** (2 / 3) - 0.9 * x], 12, 4, 0.05, 9),
    "Rössler": System([-y - z, x + 0.2 * y, 0.2 + z * (x - 5.7)], 15, 12, (-6, -6, 0), (6, 6, 1)),
    "toggle switch": System([3 / (1 + y**2) - x, 3 / (1 + x**2) - y], 6, 8, 0, 4),
    "Ricker growth": System([2.5 * x * exp(-0.8 * x) - 0.4 * x], 8, 5, 0.05, 5),
    "driven Duffing": System([y, -0.3 * y - x**3 + 1.2 * cos(1.4 * t)], 12, 6, -1.5, 1.5),
    "Brusselator": System([1 - 3.5 * x + x**2 * y, 2.5 * x - x**2 * y], 15, 6, 0.2, 3),
    "FitzHugh-Nagumo": System([x - x**3 / 3 - y + 0.5, 0.2 * x - 0.16 * y + 0.14], 25, 3, -2, 2),
    "Allee effect": System([-0.6 * x + 0.8 * x**2 - 0.2 * x**3], 8, 5, 0.1, 4),
    "draining tank": System([0.5 - 0.9 * sympy.sqrt(x)], 10, 4, 0.05, 6),
    "chemostat": System(
        [1.5 * x * y / (1 + y) - 0.4 * x, 1 - 0.4 * y - x * y / (1 + y)], 12, 5, 0.2, 4
    ),
    "coupled phases": System([1 + 0.8 * sin(y - x), 1.6 - 0.5 * sin(y - x)], 5, 10, -3, 3),
    "Thomas": System([sin(y) - 0.2 * x, sin(z) - 0.2 * y, sin(x) - 0.2 * z], 20, 3, -4, 4),
    "Toda spring": System([y, exp(-x) - 1 - 0.1 * y], 15, 4, -1.5, 1.5),
}
NEVER_TUNED_ON = {
    "competition": System([x * (1 - x - 0.6 * y), y * (0.8 - y - 0.5 * x)], 8, 5, 0.05, 2),
    "two compartments": System([-1.2 * x + 0.4 * y, 0.7 * x - 0.4 * y], 6, 6, 0, 5),
    "harvesting": System([x - 0.25 * x**2 - 0.3], 6, 6, 0.5, 8),
    "saturated clearance": System([-1.5 * x, 1.5 * x - 3 * y / (1 + y)], 6, 8, 0.2, 6),
    "Duffing": System([y, x - x**3 - 0.25 * y], 12, 5, -2, 2),
    "predators with crowding": System(
        [x * (1.2 - 0.2 * x - 0.5 * y), y * (0.3 * x - 0.6)], 12, 4, 0.5, 5
    ),
    "cooling": System([-0.4 * x**1.25 + 0.6], 6, 6, 0.5, 12),
    "seasonal growth": System([x * (0.8 * cos(2 * t) - 0.1)], 10, 6, 0.5, 3),
}


def form(expression):
    """Give an expression's structure: expanded, with every number but whole powers blanked out."""

    def blank(part):
        if part.is_number:
            return "c"
        if part.is_Add:
            return "+".join(sorted(map(blank, part.args)))
        if part.is_Mul:
            return "*".join(sorted(blank(a) for a in part.args if not a.is_number))
        if part.is_Pow:
            whole = float(part.exp) % 1 == 0 if part.exp.is_number else False
            return f"({blank(part.base)})^{int(part.exp) if whole else blank(part.exp)}"
        if part.is_Symbol or part.is_Derivative:
            return str(part)
        return f"{part.func.__name__}({blank(part.args[0])})"

    # Partial fractions give x / (x + 1) and 1 - 1 / (x + 1) one form.
    parts = sympy.Add.make_args(sympy.expand(expression, force=True))
    return blank(sympy.expand(sum(map(_split, parts))))


def _split(term):
    below = sympy.denom(term)
    if below.is_Add and len(below.free_symbols) == 1 and below.is_polynomial():
        return sympy.apart(sympy.nsimplify(term, rational=True), *below.free_symbols)
    return term


def same_form(found, truth):
    return all(form(a) == form(b) for a, b in zip(found, truth, strict=True))


u = Function("u")(t, x)
U = symbols("u")


class Field(NamedTuple):
    """`rate(t, x, u, u_x, u_xx)` is the derivative in time, of the first or second order."""

    right: object
    rate: object
    order: int = 1
    ends: str = "flat"
    points: int = 30
    level: float = 10

    def observe(self, noise, seed, fields=10):
        """Give (fields, times, positions) on [0, 2]², from random profiles, and the grid."""
        rng, grid = np.random.default_rng(seed), np.linspace(0, 2, self.points)
        fine = np.linspace(0, 2, 4 * (self.points - 1) + 1)
        kernel = np.exp(-np.square(fine[:, None] - fine) / (2 * 0.4**2))
        if self.ends == "zero":
            kernel -= kernel[:, [0, -1]] @ kernel[[0, -1]]
        spectrum, basis = np.linalg.eigh(kernel)
        shapes = rng.normal(size=(fields, len(fine))) * np.sqrt(spectrum.clip(0)) @ basis.T
        start = rng.uniform(0.5, 4, (fields, 1)) * shapes
        start += (self.ends != "zero") * rng.uniform(-self.level, self.level, (fields, 1))
        step, state = fine[1], np.array([start, 0 * start][: self.order])

        def rates(now, state):
            wide = np.concatenate([state[0][:, 1:2], state[0], state[0][:, -2:-1]], 1)
            slope, bend = (wide[:, 2:] - wide[:, :-2]) / (2 * step), np.diff(wide, 2) / step**2
            change = self.rate(now, fine, state[0], slope, bend)
            change[:, [0, -1]] *= self.ends == "flat"
            return np.array([*state[1:], change])

        frames, between = (
            [state[0]],
            round(grid[1] / (step / 4 if self.order == 2 else step**2)) + 1,
        )
        h = grid[1] / between
        for i in range((self.points - 1) * between):
            state = state + h * rates((i + 0.5) * h, state + h / 2 * rates(i * h, state))
            if (i + 1) % between == 0:
                frames.append(state[0])
        clean = np.stack(frames, 1)[..., ::4]
        return clean + noise * clean.std((1, 2), keepdims=True) * rng.normal(size=clean.shape), grid


u_x, u_xx = Derivative(u, x), Derivative(u, x, 2)
HEAT = Field(
    0.25 * u_xx + 1.25 * exp(1.8 * t), lambda t, x, u, du, ddu: 0.25 * ddu + 1.25 * np.exp(1.8 * t)
)
FIELDS_TUNED_ON = {
    "wave with a source": Field(
        u_xx + 2 * exp(t) * sin(3 * t),
        lambda t, x, u, du, ddu: ddu + 2 * np.exp(t) * np.sin(3 * t),
        2,
        "held",
    ),
    "Burgers": Field(
        0.2 * u_xx - 0.5 * Derivative(u**2, x),
        lambda t, x, u, du, ddu: 0.2 * ddu - u * du,
        ends="zero",
    ),
}
FIELDS_NEVER_TUNED_ON = {
    "drift and decay": Field(
        0.1 * u_xx - 0.6 * u_x - 0.4 * U, lambda t, x, u, du, ddu: 0.1 * ddu - 0.6 * du - 0.4 * u
    ),
    "Allen-Cahn": Field(
        0.1 * u_xx + U - 0.3 * U**3, lambda t, x, u, du, ddu: 0.1 * ddu + u - 0.3 * u**3, level=1
    ),
    "heated rod": Field(
        0.3 * u_xx + 4 * sin(2.5 * x), lambda t, x, u, du, ddu: 0.3 * ddu + 4 * np.sin(2.5 * x)
    ),
}
