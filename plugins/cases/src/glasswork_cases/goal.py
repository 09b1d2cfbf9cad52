"""What a counterfactual's output must be, as a margin that is positive where it is met."""

import math
from typing import Any, Self

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit


def _scores(spec: gw.Output, output: Tensor) -> Tensor:
    """Give (N, ..., classes) numbers whose differences are log odds, or a regression's values."""
    scores = kit.wide(output).unsqueeze(1) if output.ndim == 1 else kit.wide(output)
    if spec.kind == "values":
        return scores
    if spec.multilabel or scores.shape[-1] == 1:
        if spec.kind != "logits":
            shares = scores if spec.kind == "probabilities" else scores.exp()
            scores = shares.clamp(min=1e-30).log() - (1 - shares).clamp(min=1e-30).log()
        return torch.cat([-scores, scores], -1) / 2 if scores.shape[-1] == 1 else scores
    return (
        scores.clamp(min=1e-30).log() if spec.kind == "probabilities" else scores.clamp(min=-1e30)
    )


def _log_odds(probability: float) -> float:
    if 0 < probability < 1:
        return math.log(probability / (1 - probability))
    return math.copysign(math.inf, probability - 0.5)


@attrs.frozen(eq=False)
class Goal:
    """For each row, an interval in which its target's score must lie.

    Attributes:
        target: The class or output.
        low: (N,) lower ends.
        high: (N,) upper ends.
        slack: (N,) margins that a search keeps, so that other rounding cannot undo its result.
        contest: Whether the score is the lead over the best other class, and not the log odds.
        words: The goal for each row, in words.
    """

    target: gw.Target
    low: Tensor
    high: Tensor
    slack: Tensor
    contest: bool
    words: list[str]

    @classmethod
    def of(cls, model: gw.Model, data: gw.Data, output: Tensor, given: Any, between: Any) -> Self:
        """Read the settings `target` and `between`."""
        target = gw.Target.resolve(model, data, given, output=output)
        values = target.spec.kind == "values"
        if model.kind == "embedding" or (output.ndim > 3 and not values):
            raise gw.ModelError("A counterfactual needs a classifier's or a regression's output.")
        # A Pipeline gives the model before an edit, whose class is then the one to leave.
        leaves = given is None or isinstance(given, gw.Model)
        if between is not None:
            low, high = interval(between, "between")
            words = f"{{}} between {low:g} and {high:g}"
            if not values and (low >= 1 or high <= 0 or max(-low, high - 1) % math.inf > 0):
                raise gw.SettingsError(f"between= holds probabilities here, but is {between}.")
            if low == high:
                raise gw.SettingsError("between= must be an interval, not one value.")
            low, high = (low, high) if values else (_log_odds(low), _log_odds(high))
        elif values:
            raise gw.SettingsError(
                "A regression has no other class. Say what the output should be, with "
                "between=(low, high), where None leaves an end open."
            )
        else:
            low, high = (-math.inf, 0.0) if leaves else (0.0, math.inf)
            words = "not {}" if leaves else "{}"
        sizes = target.score(kit.wide(output))[:, 0].abs()
        if values:
            sizes = sizes.clamp(
                min=max([abs(end) for end in (low, high) if math.isfinite(end)] or [0])
            )
        rounding = 2 * torch.finfo(output.dtype).eps
        slack = sizes * max(rounding, 2e-5) if values else (rounding * (sizes + 2)).clamp(min=1e-3)
        ends = torch.full_like(slack, low), torch.full_like(slack, high)
        names = [words.format(name) for (name,) in target.labels()]
        return cls(target, *ends, slack.clamp(max=(high - low) / 8), between is None, names)

    def score(self, output: Tensor, rows: Tensor | slice) -> Tensor:
        """Give the (n,) scores of outputs that stand in for these rows."""
        spec, index = self.target.spec, self.target.index[rows]
        scores = _scores(spec, output)
        own = scores.flatten(1).gather(1, index)[:, 0]
        if spec.kind == "values" or (spec.multilabel and not self.target.negates):
            return own
        classes = scores.shape[-1]
        if scores.ndim > 2:
            scores = scores.take_along_dim(index[..., None] // classes, 1)[:, 0]
        if classes == 2:
            return own - scores.gather(1, 1 - index % 2)[:, 0]
        others = scores.scatter(1, index % classes, -torch.inf)
        return own - (others.amax(1) if self.contest else others.logsumexp(1))

    def margin(self, output: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Give how far inside its interval each score is, less the slack. NaN is far outside."""
        score = self.score(output, rows)
        inside = torch.minimum(score - self.low[rows], self.high[rows] - score)
        return (inside - self.slack[rows]).nan_to_num(nan=-1e30, posinf=1e30, neginf=-1e30)

    def met(self, output: Tensor) -> Tensor:
        """Tell for each row whether the output meets the goal."""
        return self.margin(output) > -self.slack

    def shown(self, output: Tensor) -> Tensor:
        """Give the target's probability, or its value."""
        if self.target.spec.kind == "values":
            return self.score(output, slice(None))
        return attrs.evolve(self, contest=False).score(output, slice(None)).sigmoid()

    def near_side(self, output: Tensor) -> Self | None:
        """Give the goal without its far end, which a coarse step would jump over, if it has two."""
        if not (self.low[0].isfinite() and self.high[0].isfinite()):
            return None
        below = self.score(output, slice(None)) < (self.low + self.high) / 2
        low, high = self.low.where(below, -torch.inf), self.high.where(~below, torch.inf)
        return attrs.evolve(self, low=low, high=high)


def interval(given: Any, name: str) -> tuple[float, float]:
    """Read a pair of numbers, where None leaves an end open."""
    try:
        low, high = given
        low, high = (
            -math.inf if low is None else float(low),
            math.inf if high is None else float(high),
        )
    except (TypeError, ValueError) as error:
        raise gw.SettingsError(f"{name} must be a pair (low, high), but is {given!r}.") from error
    if not low <= high:
        raise gw.SettingsError(f"{name} must have its low end first, but is {given!r}.")
    return low, high
