"""Choosing the lags and penalties from the data alone."""

from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

from glasswork_gvar import linear, slopes
from glasswork_gvar.confirm import confirm
from glasswork_gvar.network import Gated, Supplied
from glasswork_gvar.series import FEWEST_WINDOWS, Array, Rows, Series
from glasswork_gvar.training import RATE, STEPS, Choice, Trainer

SPARSITIES, SMOOTHNESSES = (0.4, 1.0, 2.5), (0.0, 0.1, 3.0)
_PILOT_SPARSITY = 0.6
_LEVEL = 0.01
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
    return (usable.cumsum() * _BLOCKS // (usable.sum() + 1)) % _HELD_OUT == _HELD_OUT - 1


@attrs.frozen(eq=False)
class Trial:
    """One candidate, with its errors on the held-out rows."""

    choice: Choice
    network: Gated | Supplied
    errors: Array

    @property
    def loss(self) -> float:
        """The geometric mean over the variables of the mean absolute error."""
        sizes = np.abs(self.errors).mean(0)
        return float(np.exp(np.log(sizes + 1e-6).mean()))

    def beats(self, other: "Trial", *, clearly: bool) -> bool:
        """Tell whether this forecasts better; `clearly` means by two standard errors."""
        sizes = np.abs(other.errors)
        gains = ((sizes - np.abs(self.errors)) / (sizes.mean(0) + 1e-6)).mean(1)
        margin = 2 * gains.std() / len(gains) ** 0.5 if clearly else 0
        return bool(np.log(other.loss / self.loss) > margin)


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
        start = Choice(
            lags or 1, _PILOT_SPARSITY if sparsity is None else sparsity, smoothness or 0
        )
        orders = [lags] if lags else self._orders(max_lags)
        rows = self.series.targets(max(orders))
        held = self.held[rows]
        if held.all() or not held.any():  # The runs that were held out have no window this long.
            held = np.arange(len(rows)) >= len(rows) * (1 - 1 / _HELD_OUT)
        self._rows = rows[~held], rows[held]
        best = self._best("lags", [attrs.evolve(start, lags=order) for order in orders])
        if sparsity is None:
            start = attrs.evolve(best.choice, confirmed=self._confirmed(best))
            best = self._best("sparsity", [attrs.evolve(start, sparsity=s) for s in SPARSITIES])
        if smoothness is None:
            others = [attrs.evolve(best.choice, smoothness=s) for s in SMOOTHNESSES[1:]]
            best = self._best("smoothness", others, best)
        blended = sparsity is None and self.trainer.network is None
        return best.choice, self._share(best) if blended else 0.0

    def _best(self, stage: str, choices: list[Choice], best: Trial | None = None) -> Trial:
        training, held = self._rows
        for choice in choices:
            network = self.trainer.fit(training, choice)
            trial = Trial(choice, network, self.trainer.errors(network, held, choice.lags))
            settings = attrs.asdict(choice, filter=attrs.filters.exclude("confirmed"))
            self.trials.append({"stage": stage, **settings, "held_out_error": trial.loss})
            if best is None or trial.beats(best, clearly=stage == "lags"):
                best = trial
        assert best is not None
        return best

    def _p_values(self, lags: int, network: Gated | Supplied | None = None) -> Array:
        """Test the inputs of a network of ours, with a correction for all that were tested."""
        series = self.known
        if not isinstance(network, Gated):
            ours = attrs.evolve(self.trainer, network=None, steps=STEPS, learning_rate=RATE)
            network = ours.fit(series.targets(lags), Choice(lags, _PILOT_SPARSITY, 0))
        assert isinstance(network, Gated)
        strength = slopes.of_network(network, series, lags).size
        count = len(series.names)
        tests = lags * count * np.where(np.eye(count), 1, count)
        return np.asarray(confirm(series, strength, 0, halves=0).p_values * tests)

    def _orders(self, most: int) -> list[int]:
        """Propose lags from one fit with many: enough for each edge, and for each input."""
        if (most := deepest(self.known, most)) == 1:
            return [1]
        p_values = self._p_values(most)
        found = p_values < _LEVEL
        edges = found.any(0) & ~np.eye(found.shape[1], dtype=bool)
        least = int(found.argmax(0)[edges].max(initial=0)) + 1
        full = int(np.flatnonzero(found.any((1, 2))).max(initial=0)) + 1
        return sorted({least, min(least + 1, max(full, 2)), full})

    def _confirmed(self, trial: Trial) -> NDArray[np.bool_]:
        # A lenient level: this only lightens a penalty, and decides no edge.
        return self._p_values(trial.choice.lags, trial.network) < 5

    def _share(self, trial: Trial) -> float:
        """Weigh a ridge VAR against the network: the posterior mean under a flat prior."""
        (training, held), lags = self._rows, trial.choice.lags
        dense = linear.ridge(self.series, training, lags)
        spans = self.trainer.spans(torch.as_tensor(held, device=self.trainer.values.device), lags)
        spans = spans.cpu().double().flatten(1).numpy()
        gap = spans[:, -len(dense) :] - spans[:, : -len(dense)] @ dense.T - trial.errors
        shares = np.r_[0, np.linspace(0.01, 0.99, 50)]
        spread = [np.abs(trial.errors + share * gap).mean(0) + 1e-6 for share in shares]
        fit = -len(held) * np.log(spread).sum(1)
        return float(np.average(shares, weights=np.exp(fit - fit.max())))
