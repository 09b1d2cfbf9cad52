"""A small network that learns what given concepts do to the target, and teaches that to the head.

A head has too many weights to learn it well from a few thousand labels. The guide reads only the
concepts and the original's prediction, and its answers are free of the labels' noise.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit
from glasswork_interventions.columns import centred
from glasswork_interventions.model import Cut
from glasswork_interventions.run import Batch, Run
from glasswork_interventions.study import Labelled

_HIDDEN, _RATE, _EPOCHS, _PATIENCE = 64, 5e-3, 100, 6
_ENOUGH_CHECKS, _MOST_DRAWS = 4000, 16


class _Seen(NamedTuple):
    """What the original makes of some rows: (N, W) centred concept values, and its raw output."""

    said: Tensor
    raw: Tensor

    @classmethod
    @torch.no_grad()
    def by(cls, original: Run, cut: Cut) -> Self:
        tap = original.tap
        return cls(centred(tap.concepts, tap.values(cut.features)), original.raw(cut))


class _Network(nn.Module):
    """Adds to the original's raw output. It starts out adding nothing."""

    def __init__(self, rows: _Seen) -> None:
        super().__init__()
        width, outputs = rows.said.shape[1], rows.raw.shape[1]
        self.scale = rows.raw.square().mean().sqrt().clamp(min=1)
        self.hidden = nn.Linear(width + outputs, _HIDDEN, device="cpu")
        self.last = nn.Linear(_HIDDEN + width, outputs, device="cpu")
        self.gain = nn.Parameter(torch.ones_like(self.last.bias))
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)
        self.to(rows.raw)

    def forward(self, rows: _Seen, given: Tensor) -> Tensor:
        """Give the raw output under (N, W) centred values, which are NaN where not given."""
        news = (given - rows.said).nan_to_num()
        hidden = self.hidden(torch.cat([rows.said + news, rows.raw / self.scale], 1)).relu()
        raw: Tensor = self.gain * rows.raw + self.last(torch.cat([hidden, news], 1))
        return raw


class Guide(NamedTuple):
    """The small network, and the untuned model whose concepts and predictions it reads."""

    network: _Network
    original: Run

    @classmethod
    def fit(
        cls,
        original: Run,
        training: Iterable[Labelled[Cut]],
        held: Iterable[Labelled[Cut]],
        *,
        batch_size: int,
        seed: int,
    ) -> Self:
        """Learn the target under random subsets of the concepts, of every size."""
        concepts = original.tap.concepts
        ours, theirs = (
            gw.tree.concat(
                [
                    Labelled(_Seen.by(original, cut), centred(concepts, values), codes)
                    for cut, values, codes in parts
                ]
            )
            for parts in (training, held)
        )
        count, device = len(ours.values), ours.values.device
        owners = torch.tensor(concepts.owners, device=device)

        def partly(rows: Labelled[_Seen]) -> Labelled[_Seen]:
            draws = torch.rand(len(rows.values), len(concepts) + 1, device="cpu")
            draws = draws.to(device, non_blocking=True)
            hidden = draws[:, owners] < draws[:, -1:]
            return rows._replace(values=rows.values.masked_fill(hidden, torch.nan))

        def loss(rows: Labelled[_Seen]) -> Tensor:
            return original.outcome.loss(network(rows.content, rows.values), rows.codes).mean()

        with kit.seeded(seed):
            network = _Network(ours.content)
            draws = min(math.ceil(_ENOUGH_CHECKS / len(theirs.values)), _MOST_DRAWS)
            checks = partly(gw.tree.concat([theirs] * draws))
        kit.train(
            network,
            lambda some: loss(partly(gw.tree.take(ours, some))),
            kit.minibatches(count, batch_size, device),
            epochs=_EPOCHS,
            seed=seed,
            validate=lambda: loss(checks),
            patience=_PATIENCE,
            learning_rate=_RATE,
            average=lambda _: min(batch_size / count, 1),
            label="guide",
        )
        return cls(network.requires_grad_(False), original)

    def loss(self, run: Run, cut: Cut, batch: Batch) -> Tensor:
        """Give each row's loss with the guide's answer for its label.

        A squared error of logits would let a confident guide overpower the anchor.
        """
        labels, given = run.outcome.labels, centred(run.tap.concepts, batch.given)
        answer = self.network(_Seen.by(self.original, cut), given)
        return labels.loss(run.intervened(cut, batch), labels.probabilities(answer)).mean(1)
