"""Which concepts to correct first (thesis, Appendix D.1)."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_interventions.columns import codes_of, labelled
from glasswork_interventions.model import Intervener, readable
from glasswork_interventions.steering import Edit, Solver

_TRIAL_ROWS = 512  # Answers are tried together until they make so many rows.


@attrs.frozen(kw_only=True, eq=False)
class Situation:
    """What a strategy knows about a batch of N rows, with K concepts in W columns.

    A strategy maps it to (N, K) scores. The concepts with the highest are corrected next.

    Attributes:
        concepts: The concepts' names, kinds and columns.
        predicted: (N, W) the model's output `concepts`.
        given: (N, W) the values given so far, and NaN for the rest.
        truth: (N, W) all labels, for strategies that stand for an expert. NaN where missing.
        predict: Maps (N, W) values to the prediction under them: probabilities, or values.
            It also takes (T, N, W), for T trials at once.
        generator: A CPU generator that follows the seed.
    """

    concepts: kit.Concepts
    predicted: Tensor
    given: Tensor
    truth: Tensor
    predict: Callable[[Tensor], Tensor]
    generator: torch.Generator


Strategy = Callable[[Situation], Any]


def random(situation: Situation) -> Tensor:
    """Choose a uniformly random subset (Algorithm D.1.1)."""
    shape = len(situation.given), len(situation.concepts)
    return torch.rand(shape, generator=situation.generator, device="cpu")


def uncertainty(situation: Situation) -> Tensor:
    """Choose the concepts whose two likeliest values are closest. A continuous one is halfway."""
    concepts, predicted = situation.concepts, situation.predicted
    margins = (2 * codes_of(concepts, predicted) - 1).abs()
    for k, label in enumerate(concepts.labels):
        if label.kind == "continuous":
            margins[:, k] = 0.5
        elif label.kind == "categorical":
            top = predicted[:, concepts.span(label.name)].topk(min(label.width, 2)).values
            margins[:, k] = top[:, 0] - top[:, 1:].sum(1)
    return -margins


def expected_change(situation: Situation) -> Tensor:
    """Average how far each answer would move the prediction, by that answer's probability.

    The move is the largest change of any class's probability, or of a regression's value.
    """
    concepts, given = situation.concepts, situation.given
    now, asked = situation.predict(given), labelled(concepts, given)
    scores = given.new_zeros(asked.shape)
    spans = [concepts.span(name) for name in concepts.names]
    answers = (
        (k, *pair)
        for k, label in enumerate(concepts.labels)
        for pair in _answers(label, situation.predicted[:, spans[k]])
    )
    while some := list(itertools.islice(answers, max(_TRIAL_ROWS // len(given), 1))):
        trials = given.repeat(len(some), 1, 1)
        for trial, (k, answer, _) in zip(trials, some, strict=True):
            trial[:, spans[k]] = answer
            trial.masked_fill_(asked[:, k, None], torch.nan)  # Nothing to solve for these rows.
        moves = (situation.predict(trials) - now).abs().amax(2)
        for move, (k, _, chance) in zip(moves, some, strict=True):
            scores[:, k] += chance * move
    return scores.masked_fill(asked, torch.nan)


def _answers(label: kit.Label, said: Tensor) -> Iterator[tuple[Tensor | float, Tensor | float]]:
    """Yield the values that a concept may turn out to have, with their probabilities."""
    if label.kind == "binary":
        yield from ((0.0, 1 - said[:, 0]), (1.0, said[:, 0]))
    elif label.kind == "continuous":
        yield from ((said - label.scale / 2, 0.5), (said + label.scale / 2, 0.5))
    else:
        yield from zip(torch.eye(label.width, device=said.device), said.T, strict=True)


STRATEGIES: dict[str, Strategy] = {f.__name__: f for f in (random, uncertainty, expected_change)}


def checked(strategy: Any) -> Any:
    """Refuse a setting that is neither a strategy's name nor a function."""
    if not callable(strategy) and not (isinstance(strategy, str) and strategy in STRATEGIES):
        raise gw.SettingsError(gw.unknown("strategy", strategy, STRATEGIES))
    return strategy


def situation_of(
    model: gw.Model,
    concepts: kit.Concepts,
    rows: kit.Intervener,
    truth: Tensor,
    generator: torch.Generator,
) -> Situation:
    """Describe rows in which nothing has been given yet."""

    def predict(values: Tensor) -> Tensor:
        if getattr(values, "ndim", 0) != 3:
            return readable(model, rows(values))
        if isinstance(rows, Intervener):
            return torch.unflatten(readable(model, rows.each(values)), 0, values.shape[:2])
        return torch.stack([predict(trial) for trial in values])

    predicted = rows.concepts.float()
    return Situation(
        concepts=concepts,
        predicted=predicted,
        given=torch.full_like(predicted, torch.nan),
        truth=truth.to(predicted),
        predict=predict,
        generator=generator,
    )


def after(
    situation: Situation, rows: kit.Intervener, given: Tensor, edit: Edit | None = None
) -> Situation:
    """Describe the rows once `given` is known. An edit also moves the concepts related to it."""
    if isinstance(rows, Intervener) and isinstance(rows.steer, Solver):
        shift = (edit or rows.edit(given)).shift
        said = rows.tap.values(rows.cut.features + shift).float()
        situation = attrs.evolve(situation, predicted=said)
    return attrs.evolve(situation, given=given)


def reveal(strategy: str | Strategy, situation: Situation, count: int | Tensor) -> Tensor:
    """Give the (N, W) values once `count` concepts are known, or all that a row has labels for."""
    concepts, given, truth = situation.concepts, situation.given, situation.truth
    asked = labelled(concepts, given)
    scores = (STRATEGIES[strategy] if isinstance(strategy, str) else strategy)(situation)
    try:
        scores = torch.as_tensor(scores, device=given.device).double().expand(asked.shape)
    except (RuntimeError, TypeError, ValueError) as error:
        raise gw.SettingsError(
            f"A strategy must return one score for each row and concept, {tuple(asked.shape)}, or "
            f"for each concept, but gave {getattr(scores, 'shape', type(scores).__name__)}."
        ) from error
    scores = scores.nan_to_num(-1e300).masked_fill(asked, torch.inf)
    scores = scores.masked_fill(~labelled(concepts, truth), -torch.inf)
    ranks = scores.argsort(dim=1, descending=True, stable=True).argsort(1)
    return truth.where((ranks < count)[:, list(concepts.owners)], torch.nan)
