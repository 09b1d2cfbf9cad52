"""The linear vector autoregression (Eq. 3.2)."""

import numpy as np
from scipy import special

import glasswork as gw
from glasswork_gvar.series import Array, Rows, Series, thinned, windows

_MOST_RIDGE_ROWS = 20_000


def _design(series: Series, rows: Rows, lags: int) -> Array:
    return windows(series.standard, rows, lags).reshape(len(rows), -1)


def ridge(series: Series, rows: Rows, lags: int) -> Array:
    """Fit by ridge regression, and give the coefficients as (effect, window x cause).

    The penalty is the heaviest whose leave-one-out error is within a standard error of the least.
    """
    rows = thinned(rows, _MOST_RIDGE_ROWS)
    x, y = _design(series, rows, lags), series.standard[rows]
    left, singular, right = np.linalg.svd(x, full_matrices=False)
    projected, squares = left.T @ y, left**2

    def squared_errors(penalty: float) -> Array:
        kept = singular**2 / (singular**2 + penalty)
        residuals = (y - left @ (kept[:, None] * projected)) / (1 - squares @ kept)[:, None]
        return np.asarray(residuals**2 + 1e-12)

    penalties = len(rows) * np.logspace(-4, 2, 25)
    losses = np.array([np.log(squared_errors(one).mean(0)).mean() for one in penalties])
    least = squared_errors(penalties[losses.argmin()])
    slack = (least / least.mean(0)).mean(1).std() / len(rows) ** 0.5
    best = penalties[losses <= losses.min() + slack].max()
    return np.asarray(projected.T * (singular / (singular**2 + best)) @ right)


def order(series: Series, most: int) -> int:
    """Choose the lags by Akaike's information criterion, up to `most`."""
    count = int((~series.constant).sum())
    while most > 1 and len(series.targets(most)) < 2 * (most * count + 1):
        most -= 1
    rows = series.targets(most)
    y = series.standard[rows][:, ~series.constant]
    recent = windows(series.standard, rows, most)[:, ::-1, ~series.constant].reshape(len(y), -1)
    triangle = np.asarray(np.linalg.qr(np.hstack([np.ones((len(y), 1)), recent, y]), mode="r"))

    def criterion(lags: int) -> float:
        left = triangle[1 + lags * count :, -count:]
        spread = np.linalg.slogdet(left.T @ left + 1e-12 * np.eye(count))[1]
        return float(spread + 2 * lags * count**2 / len(y))

    return min(range(1, most + 1), key=criterion) if count else 1


def f_tests(series: Series, lags: int) -> tuple[Array, Array]:
    """Fit by least squares, and test each cause's lags together.

    Returns:
        The coefficients, (lag - 1, cause, effect), and the p-values, (cause, effect).
    """
    rows, count = series.targets(lags), len(series.names)
    varies = np.flatnonzero(~series.constant)
    free = len(rows) - lags * len(varies) - 1
    if free < 1:
        raise gw.DataError(
            f"The series is too short for F-tests: {len(varies)} variables at lags={lags} need "
            f"more than {lags * len(varies) + 1} windows, and it has {len(rows)}."
        )
    x, y = _design(series, rows, lags), series.standard[rows]
    x, y = x - x.mean(0), y - y.mean(0)
    inverse = np.linalg.pinv(x.T @ x, hermitian=True)
    weights = inverse @ (x.T @ y)
    variance = ((y - x @ weights) ** 2).sum(0) / free + 1e-20
    p_values = np.ones((count, count))
    for cause in varies:
        block, own = inverse[cause::count, cause::count], weights[cause::count]
        explained = (own * (np.linalg.pinv(block, hermitian=True) @ own)).sum(0)
        p_values[cause] = special.fdtrc(lags, free, np.maximum(explained, 0) / lags / variance)
    return weights.reshape(lags, count, count)[::-1].copy(), p_values
