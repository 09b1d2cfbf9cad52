"""Shapley values and local linear models, from the scores of many coalitions."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork_attribution import designs
from glasswork_attribution.designs import Design
from glasswork_attribution.game import Coalitional, Game

_SMALL = 50_000
_MOST_PLAYERS, _MOST_CELLS = 2048, 50_000_000


@functools.lru_cache(maxsize=64)
def _kept(make: Callable[..., Design], *arguments: float) -> Design:
    return make(*arguments)


@attrs.frozen(kw_only=True, eq=False)
class _Sampled(Coalitional):
    seed: int = gw.setting(0, "Seeds the coalitions.", at_least=0)

    def _within_limit(self, players: int) -> None:
        if players > _MOST_PLAYERS:
            raise gw.SettingsError(
                f"{self.name} takes up to {_MOST_PLAYERS:,} features, but a row has {players:,}. "
                "Join some with groups=, or use integrated_gradients."
            )


@attrs.frozen(kw_only=True, eq=False)
class _Regression(_Sampled):
    samples: int | None = gw.setting(
        None,
        "The coalitions for each row. By default 512, or 8 for each feature if that is more.",
        at_least=2,
        at_most=1_000_000,
    )

    def coalitions(self, players: int) -> int:
        """Give the budget, if it is enough to tell the players apart."""
        self._within_limit(players)
        samples = self.samples or max(512, 8 * players)
        if samples < (least := min(2 * players + 2, 2**players)):
            raise gw.SettingsError(
                f"{players} features need samples={least} or more. Or join some with groups=."
            )
        if min(samples, 2**players) * players > _MOST_CELLS:
            raise gw.SettingsError(
                f"{players} features allow samples={_MOST_CELLS // players:,} at most."
            )
        return samples

    def _play(self, game: Game, make: Any, *options: float) -> tuple[Design, Tensor]:
        samples = self.coalitions(game.players)
        build = functools.partial(_kept, make) if game.players * samples <= _SMALL else make
        key = (game.players, samples, self.seed, *options)
        design = game.problem.model.remember((make, *key), lambda: build(*key))
        present = torch.from_numpy(design.present).to(game.owner.device)
        return design, game.play(present.__getitem__, len(present))


def _fit(design: Design, responses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Solve for (n, K, R) responses at once. Gives coefficients, residuals and sampling errors."""
    coefficients = responses @ responses.new_tensor(design.solver).T
    residuals = responses - coefficients @ responses.new_tensor(design.features).T
    pairs = residuals.unflatten(-1, design.noise.shape[1:])
    products = (pairs.unsqueeze(2) * pairs.unsqueeze(3)).flatten(2)
    variance = products @ responses.new_tensor(design.noise).flatten()
    return coefficients, residuals, variance.clamp(min=0).sqrt()


@attrs.frozen(kw_only=True, eq=False)
class KernelShap(_Regression):
    """Shapley values by weighted regression. They are exact when the budget covers all coalitions.

    Lundberg and Lee (2017).
    """

    name, averages, reports = "kernel_shap", True, {"sampling_error": 0}

    def solve(self, game: Game) -> tuple[Tensor, ...]:
        """Regress the differences within pairs."""
        change = (game.full - game.empty).unsqueeze(-1)
        if game.players == 1:
            return change, torch.zeros_like(game.full)
        design, scores = self._play(game, designs.shapley)
        ours, theirs = scores.chunk(2, -1)
        shares = change.new_tensor(design.present[: ours.shape[-1]].mean(1) - 0.5)
        values, _, error = _fit(design, (ours - theirs) / 2 - shares * change)
        values = values.where(real := game.sizes > 0, 0)
        return values + (change - values.sum(-1, True)) / real.sum(-1, True), error


@attrs.frozen(kw_only=True, eq=False)
class Lime(_Regression):
    """A linear model of the output in which features are present, weighted towards the whole row.

    Ribeiro, Singh and Guestrin (2016).
    """

    name, reports = "lime", {"sampling_error": 0, "fidelity": 1}

    width: float = gw.setting(0.25, "The kernel's width, in cosine distance.", at_least=0.01)
    ridge: float = gw.setting(0.0, "A penalty on the squared coefficients.", at_least=0)

    def solve(self, game: Game) -> tuple[Tensor, ...]:
        """Regress the scores. The fidelity is the weighted R squared."""
        design, scores = self._play(game, designs.lime, self.width, self.ridge)
        weights = scores.new_tensor(design.weights)
        scores = scores - (scores @ weights).unsqueeze(-1)
        values, residuals, error = _fit(design, scores)
        unexplained = (residuals.square() @ weights / (scores.square() @ weights)).nan_to_num()
        return values[..., :-1], error, 1 - unexplained


@attrs.frozen(kw_only=True, eq=False)
class ShapleySampling(_Sampled):
    """Shapley values as mean gains over random orders of the features, each with its reverse.

    Castro, Gómez and Tejada (2009).
    """

    name, averages, reports = "shapley_sampling", True, {"sampling_error": 0}

    samples: int = gw.setting(
        24, "The orders, rounded up to an even number.", at_least=3, at_most=10_000
    )

    def coalitions(self, players: int) -> int:
        """Count those between none and all, in each order."""
        self._within_limit(players)
        return (self.samples + self.samples % 2) * max(players - 1, 1)

    def solve(self, game: Game) -> tuple[Tensor, ...]:
        """Add the players one by one."""
        players, count, pairs = game.players, self.coalitions(game.players), (self.samples + 1) // 2
        if players == 1:
            return (game.full - game.empty).unsqueeze(-1), torch.zeros_like(game.full)
        drawn = np.random.default_rng(self.seed).permuted(
            np.tile(range(players), (pairs, 1)), axis=1
        )
        turns = torch.tensor(np.concatenate([drawn, players - 1 - drawn]), device=game.owner.device)

        def present(some: slice) -> Tensor:
            flat = torch.arange(some.start, some.stop, device=turns.device)
            return turns[flat // (players - 1)] <= (flat % (players - 1)).unsqueeze(1)

        scores = game.play(present, count).unflatten(-1, (2 * pairs, -1))
        empty, full = (
            t[..., None, None].expand(*scores.shape[:-1], 1) for t in (game.empty, game.full)
        )
        gains = scores.diff(prepend=empty, append=full).take_along_dim(turns[None, None], -1)
        gains = gains.unflatten(2, (2, pairs)).mean(2)
        return gains.mean(2), (gains.var(2).mean(-1) / pairs).sqrt()
