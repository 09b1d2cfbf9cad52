"""Choosing the lags and penalties from the data alone."""

from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray
from scipy import special

from glasswork_gvar import linear, slopes
from glasswork_gvar.confirm import confirm
from glasswork_gvar.network import Gated
from glasswork_gvar.series import FEWEST_WINDOWS, Array, Rows, Series, windows
from glasswork_gvar.training import RATE, STEPS, Choice, Trainer

SPARSITIES, SMOOTHNESSES = (0.4, 1.0, 2.5), (0.0, 0.1, 3.0)
_PILOT_SPARSITY = 0.6
# Expected false findings: among those that set the lags, and those that only lighten a penalty.
_LEVEL, _LENIENT = 0.01, 2
_HINT = 0.05
_MOST_JUDGED = 40
_HELD_OUT, _BLOCKS = 4, 20  # Every fourth run, or every fourth of twenty blocks of time.


def deepest(series: Series, most: int) -> int:
    """Give the most lags that leave half of the windows, and enough of them to tell lags apart."""
    enough = max(len(series.targets(1)) / 2, FEWEST_WINDOWS)
    fitting = [k for k in range(1, most + 1) if (series.depth >= k).sum() >= max(enough, 10 * k)]
    return max(fitting, default=1)


def held_out(series: Series, seed: int) -> NDArray[np.bool_]:
    """Mark the rows that judge the candidates: whole runs if there are many, or else blocks."""
    usable = series.depth > 0
    runs, sizes = np.unique(series.run[usable], return_counts=True)
    if len(runs) >= _HELD_OUT and sizes.max() <= sizes.sum() / 2:
        return np.isin(series.run, np.random.default_rng(seed).permutation(runs)[::_HELD_OUT])
    block = usable.cumsum() * _BLOCKS // (usable.sum() + 1)
    return np.asarray(block % _HELD_OUT == _HELD_OUT - 1)


@attrs.frozen(eq=False)
class Trial:
    """One candidate, with its errors on the held-out rows."""

    choice: Choice
    errors: Array

    @property
    def loss(self) -> float:
        """The geometric mean over the variables of the mean absolute error."""
        sizes = np.abs(self.errors).mean(0)
        return float(np.exp(np.log(sizes + 1e-6).mean()))

    def beats(self, other: "Trial", margin: float) -> bool:
        """Tell whether this forecasts better, by a `margin` in standard errors."""
        sizes = np.abs(other.errors)
        gains = ((sizes - np.abs(self.errors)) / (sizes.mean(0) + 1e-6)).mean(1)
        return bool(np.log(other.loss / self.loss) > margin * gains.std() / len(gains) ** 0.5)


@attrs.define(eq=False)
class Search:
    """Tries one setting at a time, and keeps the value that forecasts held-out rows best.

    Attributes:
        held: Which rows of the series are held out.
        known: The series without any rows that the user gave for validation.
        trials: A record of each candidate.
    """

    series: Series
    trainer: Trainer
    held: NDArray[np.bool_]
    known: Series
    trials: list[dict[str, Any]] = attrs.Factory(list)
    _rows: tuple[Rows, Rows] = attrs.field(init=False)

    def run(
        self, lags: int | None, max_lags: int, sparsity: float | None, smoothness: float | None
    ) -> tuple[Choice, float]:
        """Fill in what is None. Also give the share of a ridge VAR that forecasts best."""
        orders = {lags: None} if lags else self._orders(max_lags)
        rows = self.series.targets(max(orders))
        held = self.held[rows]
        if held.all() or not held.any():  # The runs that were held out have no window this long.
            held = np.arange(len(rows)) >= len(rows) * (1 - 1 / _HELD_OUT)
        self._rows = rows[~held], rows[held]
        lags = min(orders)
        if len(orders) > 1:
            # Under heavy penalties, so that the lags are judged and not how much each fit overfits.
            heavy = SPARSITIES[-1], SMOOTHNESSES[1]
            choices = [Choice(order, *heavy, confirmed) for order, confirmed in orders.items()]
            # Tests on all rows back the second, so the few held-out rows can only veto it.
            shallow = self._best("lags", choices[:2], margin=-1)
            lags = self._best("lags", choices[2:], shallow, margin=2).choice.lags
        if sparsity is None:
            confirmed = self._p_values(lags) < _LENIENT
            choices = [Choice(lags, weight, smoothness or 0, confirmed) for weight in SPARSITIES]
        else:
            choices = [Choice(lags, sparsity, smoothness or 0)]
        best = self._best("sparsity", choices)
        if smoothness is None:
            others = [attrs.evolve(best.choice, smoothness=s) for s in SMOOTHNESSES[1:]]
            best = self._best("smoothness", others, best)
        blended = sparsity is None and self.trainer.network is None
        return best.choice, self._share(best) if blended else 0.0

    @property
    def _judged(self) -> slice:
        """The effects on which candidates are compared: evenly spread, if there are many."""
        every = -(-len(self.series.names) // _MOST_JUDGED)
        return slice(None, None, every if self.trainer.network is None else 1)

    def _best(
        self, stage: str, choices: list[Choice], best: Trial | None = None, margin: float = 0
    ) -> Trial:
        trainer = attrs.evolve(self.trainer, effects=self._judged)
        for choice, errors in zip(choices, trainer.errors(*self._rows, choices), strict=True):
            trial = Trial(choice, errors)
            settings = attrs.asdict(choice, filter=attrs.filters.exclude("confirmed"))
            self.trials.append({"stage": stage, **settings, "held_out_error": trial.loss})
            if best is None or trial.beats(best, margin):
                best = trial
        assert best is not None
        return best

    def _p_values(self, lags: int) -> Array:
        """Test the inputs of a lightly penalised fit, correcting for their number."""
        series, count = self.known, len(self.known.names)
        ours = attrs.evolve(self.trainer, network=None, steps=STEPS, learning_rate=RATE)
        network = ours.fit(series.targets(lags), Choice(lags, _PILOT_SPARSITY, 0))
        assert isinstance(network, Gated)
        strength = slopes.of_network(network, series, lags).size
        p_values = confirm(series, strength, 0, halves=0).p_values
        tests = lags * count * np.where(np.eye(count), 1, count)
        return np.where(p_values < 1, p_values * tests, np.inf)

    def _orders(self, most: int) -> dict[int, NDArray[np.bool_] | None]:
        """Propose lags from one fit with many, each with the inputs that it should rely on.

        The fewest proposed reach every confirmed edge, and the most every confirmed input.
        """
        if (most := deepest(self.known, most)) == 1:
            return {1: None}
        p_values = self._p_values(most)
        found, likely = p_values < _LEVEL, p_values < _LENIENT
        edges = found.any(0) & ~np.eye(found.shape[1], dtype=bool)
        least = int(found.argmax(0)[edges].max(initial=0)) + 1
        # A lag also counts if it helps many variables a little to forecast themselves.
        count = len(edges)
        helped = (p_values.diagonal(0, 1, 2) < _HINT * most * count).sum(1)
        shared = special.bdtrc(helped - 1, count, _HINT) < _LEVEL / most
        useful = np.flatnonzero(found.any((1, 2)) | shared) + 1
        deeper = useful[useful > least].tolist()
        likely[0] |= found.any(0)
        likely[shared] |= np.eye(count, dtype=bool)
        return {order: likely[:order] for order in sorted({least, *deeper[:1], *deeper[-1:]})}

    def _share(self, trial: Trial) -> float:
        """Weigh a ridge VAR against the network: the posterior mean under a flat prior."""
        (training, held), lags = self._rows, trial.choice.lags
        dense, values = linear.ridge(self.series, training, lags), self.series.standard
        errors = values[held] - windows(values, held, lags).reshape(len(held), -1) @ dense.T
        gap = errors[:, self._judged] - trial.errors
        shares = np.r_[0, np.linspace(0.01, 0.99, 50)]
        spread = [np.abs(trial.errors + share * gap).mean(0) + 1e-6 for share in shares]
        fit = -len(held) * np.log(spread).sum(1)
        return float(np.average(shares, weights=np.exp(fit - fit.max())))
