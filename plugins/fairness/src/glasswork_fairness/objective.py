"""What a repair keeps: each row's chance of having the label, as far as it is known."""

from typing import Any, NamedTuple, Self

import numpy as np

from glasswork_fairness.groups import Floats, Ints

_HALF_TRUST = 1000  # Rows of the rarer class at which the labels count as much as the model.
_SUREST = 0.998


def sigmoid(z: Any) -> Floats:
    """The logistic function, without overflow."""
    value: Floats = 0.5 + 0.5 * np.tanh(0.5 * z)
    return value


def softplus(z: Floats) -> Floats:
    """log(1 + exp(z)), without overflow."""
    return np.maximum(z, 0) + np.log1p(np.exp(-abs(z)))


def logistic(features: Floats, chance: Floats, mass: Floats, ridge: Any) -> Floats:
    """Fit the (k,) weights of a logistic regression on (k, N) features, by Newton's method."""
    weights = np.zeros(len(features))
    for _ in range(25):
        fitted = sigmoid(weights @ features)
        slope = features @ (mass * (fitted - chance)) + ridge * weights
        curvature = (features * (mass * fitted * (1 - fitted))) @ features.T
        step = np.linalg.solve(curvature + np.diag(ridge + 0 * weights), slope)
        weights -= step / max(1, abs(step).max() / 4)
        if abs(step).max() < 1e-2:
            break
    return weights


def standardised(scores: Floats) -> tuple[Floats, float, float]:
    """Give the scores with a mean of 0 and a deviation of 1, and that mean and deviation."""
    mean, scale = float(scores.mean()), float(scores.std())
    scale = scale if scale > 1e-6 * abs(mean) else 1.0
    return (scores - mean) / scale, mean, scale


class Objective(NamedTuple):
    """A cross-entropy in which both classes weigh the same, as they do in balanced accuracy.

    A search would fit the noise of few labels. So each is averaged with the original model's
    probability, recalibrated for the row's group, and counts for more the more rows there are.

    Attributes:
        mass: Each row's weight. The weights sum to 1.
        chance: The share of that weight which belongs to the positive class.
        expected: That recalibrated probability.
    """

    mass: Floats
    chance: Floats
    expected: Floats

    @classmethod
    def of(cls, scores: Floats, cells: Ints) -> Self:
        """Build it from the original model's log-odds."""
        labels, rows = (cells % 2).astype(float), len(cells)
        groups = np.unique(cells // 2)[:, None] == cells // 2
        features = np.vstack([standardised(scores)[0], np.ones(rows), groups])
        ridge = np.array([0.01, 0.01] + [1.0] * len(groups))
        predicted = sigmoid(logistic(features, labels, np.ones(rows), ridge) @ features)
        rarer = min(labels.sum(), rows - labels.sum())
        expected = predicted + (labels - predicted) * rarer / (rarer + _HALF_TRUST)
        positive, negative = expected / expected.sum(), (1 - expected) / (1 - expected).sum()
        chance = np.clip(positive / (positive + negative), 1 - _SUREST, _SUREST)
        return cls((positive + negative) / 2, chance, np.clip(predicted, 1e-6, 1 - 1e-6))

    def calibration(self, scores: Floats) -> tuple[float, float]:
        """Give the slope and offset that suit the scores best. Neither changes any ranking."""
        standard, mean, scale = standardised(scores)
        features = np.stack([standard, np.ones(len(scores))])
        slope, offset = logistic(features, self.chance, self.mass, 1e-6)
        slope = max(slope, 0.01) / scale
        return float(slope), float(offset - slope * mean)

    def loss(self, calibrated: Floats) -> float:
        """Give the cross-entropy."""
        return float(self.mass @ (softplus(calibrated) - self.chance * calibrated))
