"""The antidepressant toy problem of Joyce, Kormilitzin, Smith and Cipriani (2023)."""

import numbers

import numpy as np

import glasswork as gw


def antidepressants(rows: int = 3759, *, seed: int = 0) -> gw.Data:
    """Simulate patients, and as `y` whether each is offered an antidepressant.

    The paper names the seven variables but not its rule, so this one is our own and has no clinical
    standing. A severe or long episode leads to an offer. A moderate one does if it is not the
    first, or if psychotherapy has been tried. The young get fewer offers, and sex plays no part.
    """
    import pandas as pd

    if not isinstance(rows, numbers.Integral) or rows < 1:
        raise gw.SettingsError(f"rows must be a whole number above 0, not {rows!r}.")
    rng = np.random.default_rng(seed)
    earlier = rng.random(rows) < 0.4
    x = pd.DataFrame(
        {
            "age": rng.integers(18, 80, rows),
            "female": rng.random(rows) < 0.6,
            "earlier_episode": earlier,
            "earlier_medication": earlier & (rng.random(rows) < 0.6),
            "earlier_psychotherapy": rng.random(rows) < 0.2 + 0.3 * earlier,
            "madrs": (60 * rng.beta(2, 2.8, rows)).round(),
            "weeks": 2 + rng.gamma(2, 6, rows).round(),
        }
    ).astype(int)
    moderate = 1 / (1 + np.exp((18 - x.madrs) / 2))
    history = 3 * x.earlier_episode + x.earlier_medication + 2 * x.earlier_psychotherapy
    odds = -4 + 0.4 * (x.madrs - 24).clip(lower=0) + moderate * history
    odds += 3 * np.tanh((x.weeks - 16).clip(lower=0) / 12) - 1.5 * (x.age < 25)
    return gw.Data(x, y=(odds + rng.logistic(size=rows) > 0).astype(int).rename("offered"))
