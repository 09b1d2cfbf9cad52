"""Functions to recover: each is its SymPy form, the range of its variables, and their number."""

import numpy as np
import sympy
from sympy import besselj, cos, exp, log, sin, sqrt, tanh

SYMBOLS = x, y, z, w, v = sympy.symbols("x0:5")

PAPER = {
    "exp(-3x)": (exp(-3 * x), 0.01, 1, 1),
    "x / (x + 1)^2": (x / (x + 1) ** 2, 0.01, 1, 1),
    "sin x": (sin(x), 0.01, 1, 1),
    "J0(10 sqrt x)": (besselj(0, 10 * sqrt(x)), 0.01, 1, 1),
}
TUNED_ON = {
    "quartic": (x**4 + x**3 + x**2 + x, -1, 1, 1),
    "chirp": (sin(x**2) * cos(x) - 1, -2, 2, 1),
    "two logarithms": (log(x + 1) + log(x**2 + 1), 0, 2, 1),
    "damped wave": (2 * exp(-0.4 * x) * sin(3 * x + 0.5), 0, 8, 1),
    "Hill": (3 * x**2.5 / (1.7 + x**2.5), 0.05, 4, 1),
    "product of waves": (2 * sin(x) * cos(y), -2, 2, 2),
    "bell": (exp(-(x**2 + 0.5 * y**2)), -2, 2, 2),
    "distance": (sqrt(x**2 + y**2 + z**2), 1, 3, 3),
    "gravity": (x * y * z / w**2, 1, 4, 4),
    "velocities": ((x + y) / (1 + x * y), 0.1, 1, 2),
    "Friedman": (10 * sin(np.pi * x * y) + 20 * (z - 0.5) ** 2 + 10 * w + 5 * v, 0, 1, 5),
    "Arrhenius": (y * exp(-2.3 / x), 0.5, 3, 2),
    "mixed": (1.5 * x * log(y) - tanh(2 * z) + 0.3, 0.2, 2, 4),
    "inhibition": (2 * x / (0.5 + x + 1.5 * y), 0.1, 3, 2),
    "two compartments": (4 * exp(-1.7 * x) + 1.2 * exp(-0.2 * x), 0, 10, 1),
    "Morse potential": ((1 - exp(-1.3 * (x - 1))) ** 2, 0.5, 4, 1),
    "Lorentzian": (1 / (1 + 4 * (x - 0.7) ** 2), -2, 3, 1),
    "body surface": (0.2 * x**0.425 * y**0.725, 1, 5, 2),
    "clearance": ((14 - x) * y / (7.2 * z), 1, 8, 3),
    "risk score": (1 / (1 + exp(-(0.8 * x - 1.1 * y + 0.5 * x * z))), -2, 2, 4),
    "buffer": (6.1 + log(x / (0.3 * y)) / 2.3, 1, 5, 2),
    "parallel resistors": (x * y / (x + y), 1, 5, 2),
    "law of cosines": (sqrt(x**2 + y**2 - 2 * x * y * cos(z)), 1, 3, 3),
    "travelling wave": (z * sin(2 * x - 3 * y), 0, 2, 3),
    "absorption": (5 * (exp(-0.3 * x) - exp(-2.1 * x)), 0, 12, 1),
    "Gompertz curve": (3 * exp(-4 * exp(-0.9 * x)), 0, 6, 1),
    "Lennard-Jones": (4 * (x**-12 - x**-6), 0.95, 2.5, 1),
    "corrected QT": (x / sqrt(y) + 0.1 * z, 0.4, 1.5, 3),
    "relativistic mass": (x / sqrt(1 - y**2 / 9), 0.5, 2.5, 2),
    "substrate inhibition": (3 * x / (0.4 + x + x**2 / 2.5), 0.05, 6, 1),
    "entropy": (-x * log(x) - y * log(y), 0.02, 1, 2),
    "two inputs": (tanh(1.5 * x) + exp(-(y**2)) - 0.4 * z * w, -2, 2, 5),
    "diffusion kernel": (exp(-(x**2) / (4 * y)) / sqrt(y), 0.3, 3, 2),
    "interference": (x + y + 2 * sqrt(x * y) * cos(z), 1, 4, 3),
    "liver score": (3.8 * log(x) + 11.2 * log(y) + 9.6 * log(z) + 6.4, 1, 5, 4),
    "charging": (y * (1 - exp(-x / z)), 0.5, 3, 3),
    "ratio of sums": ((x - y) / (z + 0.5 * w), 1, 5, 4),
}
NEVER_TUNED_ON = {
    "Weibull survival": (exp(-((x / 2.5) ** 1.7)), 0.05, 6, 1),
    "Planck": (x**3 / (exp(x) - 1), 0.2, 10, 1),
    "beats": (sin(5 * x) + 0.6 * cos(6.5 * x), 0, 5, 1),
    "gamma density": (2 * x**1.5 * exp(-0.8 * x), 0.05, 10, 1),
    "van der Waals": (y / (x - 0.3) - 1.4 / x**2, 0.8, 4, 2),
    "infusion": (y * (1 - exp(-0.7 * x)) / z, 0.5, 4, 3),
    "dose response": (1 + 4 * y / (1 + exp(-2 * (x - 1))), -2, 3, 2),
    "projectile": (x**2 * sin(2 * y) / z, 0.3, 2, 3),
    "resonance": (1 / sqrt((1 - x**2) ** 2 + 0.3 * x**2 * y**2), 0.4, 2, 2),
}


def sample(problem, rows, seed):
    _, low, high, variables = problem
    return np.random.default_rng(seed).uniform(low, high, (rows, variables))


def evaluate(expression, points):
    function = sympy.lambdify(SYMBOLS[: points.shape[1]], expression, ["scipy", "numpy"])
    with np.errstate(all="ignore"):
        return function(*points.T) + np.zeros(len(points))
