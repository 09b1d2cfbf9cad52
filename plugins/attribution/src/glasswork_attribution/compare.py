"""How well attribution methods describe the user's own model."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_attribution.compose import SmoothGrad, explainers, flat_values, own_targets, run
from glasswork_attribution.game import Game, games, masked
from glasswork_attribution.problem import Problem
from glasswork_attribution.removal import Ablation

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

CHECKS = ("deletion", "insertion", "infidelity", "sensitivity", "randomisation")
_NOISY_COPIES, _NOISE = 4, 0.02


@gw.saveable("attribution.comparison")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Comparison(gw.Explanation):
    """Each check's score for each row and method. Only for insertion is higher better.

    Attributes:
        methods: The methods' names. The last, `random`, scores features at random.
        scores: (rows, methods) for each check.
        curves: (rows, methods, steps + 1) outputs, for deletion and insertion.
    """

    methods: tuple[str, ...]
    scores: dict[str, Tensor]
    curves: dict[str, Tensor]

    def to_frame(self) -> "pd.DataFrame":
        """Return each method's mean scores."""
        import pandas as pd

        means = {check: scores.nanmean(0).numpy() for check, scores in self.scores.items()}
        return pd.DataFrame(means, pd.Index(self.methods, name="method"))

    def draw(self, figure: "Figure") -> None:
        """Draw the mean curves, and bars for the other checks."""
        figure.set_size_inches(min(3.0 * len(self.scores), 10), 3.2 + 0.1 * len(self.methods))
        colours = [*(f"C{i}" for i in range(len(self.methods) - 1)), "0.6"]
        for ax, check in zip(
            np.ravel(figure.subplots(1, len(self.scores))), self.scores, strict=True
        ):
            ax.set_title(f"{check}\n({'higher' if check == 'insertion' else 'lower'} is better)")
            if check in self.curves:
                for curve, colour in zip(self.curves[check].mean(0), colours, strict=True):
                    ax.plot(np.linspace(0, 1, len(curve)), curve.numpy(), color=colour)
                ax.set_xlabel(f"share {'removed' if check == 'deletion' else 'restored'}")
            else:
                ax.bar(range(len(colours)), self.scores[check].nanmean(0).numpy(), color=colours)
                ax.set_xticks([])
        keys = [figure.axes[0].plot([], [], color=colour, linewidth=6)[0] for colour in colours]
        figure.legend(keys, self.methods, loc="outside lower center", ncols=4, frameon=False)


def _checks(given: Any) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else list(given)
    for name in names or [None]:
        if name not in CHECKS:
            raise gw.SettingsError(gw.unknown("check", name, CHECKS))
    return tuple(names)


@attrs.frozen(kw_only=True, eq=False)
class Compare(gw.Explainer):
    """Rank attribution methods by deletion, insertion, infidelity, sensitivity and more.

    Petsiuk, Das and Saenko (2018); Yeh, Hsieh, Suggala, Inouye and Ravikumar (2019); Adebayo,
    Gilmer, Muelly, Goodfellow, Hardt and Kim (2018).
    """

    name = "compare"

    explainers: tuple[gw.Explainer, ...] = gw.setting(
        attrs.NOTHING, "The explainers, or their names.", converter=explainers
    )
    checks: tuple[str, ...] = gw.setting(CHECKS, "The checks to run.", converter=_checks)
    target: Any = gw.setting(None, "A class, or one for each row. By default the predicted.")
    baseline: Any = gw.setting(None, "What replaces a removed feature in the checks.")
    groups: Any = gw.setting(None, "The features that the checks remove together.")
    steps: int = gw.setting(16, "The steps of each curve.", at_least=1, at_most=1000)
    samples: int = gw.setting(32, "The random subsets for infidelity.", at_least=2, at_most=100_000)
    seed: int = gw.setting(0, "Seeds the subsets, noise and weights.", at_least=0)

    def explain(self, model: gw.Model, data: gw.Data) -> Comparison:
        """Compare the methods on one batch."""
        removal = Ablation(baseline=self.baseline, **own_targets(self, *self.explainers))
        problem = Problem.of(removal, model, data)
        target, size = problem.target, problem.points.shape[1]
        if target.several:
            raise gw.SettingsError("compare takes one target for each row.")

        def scored(inner: gw.Explainer, model: gw.Model = model) -> Tensor:
            values = flat_values(run(inner, model, data, target))[:, 0].to(problem.at_points)
            if values.shape[1] != size:
                raise gw.SettingsError(f"{inner.name} must score the input, not a layer.")
            return values

        def chance(stream: int) -> Tensor:
            draws = np.random.default_rng([self.seed, stream]).standard_normal(size)
            return problem.at_points.new_tensor(draws).expand(len(problem.points), -1)

        values = torch.stack([*map(scored, self.explainers), chance(0)], 1)
        played = list(games(problem, self.groups, lambda _: self.samples))
        order = torch.cat([game.rows for game in played]).argsort()
        scores = {
            check: torch.cat([self._play(check, game, values) for game in played])[order]
            for check in CHECKS[:3]
            if check in self.checks
        }
        curves = {check: scores[check] for check in CHECKS[:2] if check in scores}
        scores |= {
            check: torch.trapezoid(curve, dx=1 / self.steps) for check, curve in curves.items()
        }
        if "sensitivity" in self.checks:
            scores["sensitivity"] = self._sensitivity(problem, values, scored)
        if "randomisation" in self.checks:
            other = model.remember(("randomised", self.seed), lambda: _randomised(model, self.seed))
            again = torch.stack(
                [*(scored(inner, other) for inner in self.explainers), chance(1)], 1
            )
            counted = (problem.points != problem.baseline[:, 0]) | (not problem.source.discrete)
            scores["randomisation"] = _rank_correlation(values.abs(), again.abs(), counted[:, None])
        names = [inner.name for inner in self.explainers]
        names = [f"{n} {i + 1}" if names.count(n) > 1 else n for i, n in enumerate(names)]
        return Comparison(
            methods=(*names, "random"),
            scores={check: scores[check].cpu() for check in self.checks},
            curves={check: curve.cpu() for check, curve in curves.items()},
            dims=("row", "method"),
            target=target.record(),
        )

    def _play(self, check: str, game: Game, values: Tensor) -> Tensor:
        """Give the infidelity or a curve of (N, methods, P) values, for one game's rows."""
        totals = game.gather(values[game.rows])
        if check != "infidelity":
            return self._curves(game, totals, check)
        draws = np.random.default_rng(self.seed).random((self.samples, game.players))
        removed = torch.tensor(draws < 0.25, device=totals.device)
        drops = game.full.unsqueeze(-1) - game.play(lambda some: ~removed[some], self.samples)
        # The error left after the best rescaling, as a share of that of saying nothing.
        cosine = torch.cosine_similarity(totals @ removed.T.to(totals), drops, -1)
        return 1 - cosine.clamp(min=0).square()

    def _curves(self, game: Game, totals: Tensor, check: str) -> Tensor:
        """Give (n, methods, steps + 1) scores as the top players are removed or restored."""
        real, length = game.sizes > 0, self.steps + 1
        order = totals.where(real, -torch.inf).argsort(dim=-1, descending=True, stable=True)
        ranks, cases = order.argsort(-1), torch.arange(totals.shape[1] * length, device=real.device)
        counts = (real.sum(-1) * (cases % length) / self.steps).round().expand(len(totals), -1)

        def keep(own: Tensor, some: slice) -> Tensor:
            top = ranks[own][:, cases[some] // length] < counts[own, some].unsqueeze(-1)
            return game.keep(top ^ (check == "deletion"), own)

        scores = masked(game.problem, game.rows, keep, len(cases), shared=False, score=_probability)
        return scores.view(len(totals), -1, length)

    def _sensitivity(
        self, problem: Problem, values: Tensor, scored: Callable[..., Tensor]
    ) -> Tensor:
        """Give the largest relative change under slight noise, or NaN where there can be none."""
        found = torch.full_like(values[..., 0], torch.nan)
        for position, inner in enumerate(self.explainers):
            seeds = range(self.seed, self.seed + _NOISY_COPIES)
            try:
                noisy = [
                    scored(SmoothGrad(explainer=inner, samples=1, noise=_NOISE, seed=s))
                    for s in seeds
                ]
            except (gw.SettingsError, gw.ModelError):  # Tokens and categories take no noise.
                continue
            change = (torch.stack(noisy) - values[:, position]).norm(dim=-1).amax(0)
            found[:, position] = change / values[:, position].norm(dim=-1)
        return found


def _probability(problem: Problem, points: Tensor, rows: Tensor, model: gw.Model) -> Tensor:
    """Score by the target's probability if it is a class, so that rows can be averaged."""
    target = problem.target
    if target.spec.kind in ("values", "embedding"):
        return problem.score(points, rows, model)
    output = model.forward(problem.inputs(points, rows))
    return target.spec.probabilities(kit.wide(output)).flatten(1).gather(1, target.index[rows])


def _randomised(model: gw.Model, seed: int) -> gw.Model:
    """Shuffle the entries of each weight matrix, which keeps its scale."""
    other, draw = model.copy(), torch.Generator().manual_seed(seed)
    for weight in other.module.requires_grad_(False).parameters():
        if weight.ndim > 1:
            order = torch.randperm(weight.numel(), generator=draw, device="cpu").to(weight.device)
            weight.copy_(weight.flatten()[order].view_as(weight))
    return other.isolated()


def _rank_correlation(one: Tensor, other: Tensor, counted: Tensor) -> Tensor:
    """Give Spearman's correlation along the last axis, with ties sharing their mean rank."""

    def centred(values: Tensor) -> Tensor:
        values = values.masked_fill(~counted, torch.inf)
        ordered = values.sort(-1).values
        ranks = sum(torch.searchsorted(ordered, values, side=side) for side in ("left", "right"))
        return ((ranks - counted.sum(-1, keepdim=True)) * counted).to(one.dtype)

    return torch.cosine_similarity(centred(one), centred(other), -1)
