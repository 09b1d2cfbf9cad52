"""Debiasing by gradient steps (Algorithm 5 of the thesis)."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork_fairness import membership
from glasswork_fairness.editor import Debiaser, Job
from glasswork_fairness.groups import Floats
from glasswork_fairness.lagrangian import Lagrangian
from glasswork_fairness.passes import Passes
from glasswork_fairness.published import PublishedSearch
from glasswork_fairness.search import Reading, Search
from glasswork_fairness.smooth import density
from glasswork_fairness.units import SMALL, Network, within
from glasswork_fairness.weights import Weights

_STEPS, _CHECK = 160, 8
_MOVE = 0.15  # The most by which a step should change the calibrated log-odds.
# A confident model answers small steps by growing surer, which calibration undoes. Once the
# calibration's slope is down to this share, and until the gap is tolerable, the rate may grow.
_SHARPENED, _GROWTH = 0.6, 1.5
_PUBLISHED_STEPS, _PUBLISHED_CHECK, _PUBLISHED_ROWS, _PUBLISHED_RATE = 7200, 12, 256, 1e-5


@attrs.frozen(kw_only=True, eq=False)
class BiasFinetuning(Debiaser):
    """Moves the weights until a disparity is gone, while the scores keep their accuracy.

    After chapter 7 of Marcinkevičs, "Explore, Support, and Interact", ETH Zurich, 2024.
    """

    name: ClassVar[str] = "bias_finetuning"
    step_name: ClassVar[str] = "gradient steps"

    steps: int | None = gw.setting(
        None, "The most gradient steps of a run: 160, or 7200 under the published rule.", at_least=1
    )
    learning_rate: float | None = gw.setting(
        None,
        "About how far a step moves a weight. By default it is found by a trial step, or is 1e-5 "
        "under the published rule.",
        above=0,
    )
    batch_size: int | None = gw.setting(
        None,
        "The rows of a step. By default an eighth of them, from 32 to 512, or 256 under the "
        "published rule.",
        at_least=2,
    )
    patience: int = gw.setting(
        4, "Checks without a better candidate after which to stop, once on target.", at_least=1
    )

    def choose(self, model: gw.Model, data: gw.Data) -> tuple[Network, list[str]]:
        """Name the layers whose weights may move."""
        network = Network.of(model, data)
        if self.layer is not None:
            return network, network.named(self.layer)
        late, weights = network.late(), sum(p.numel() for p in model.module.parameters())
        whole = not late or (late == network.sites and weights <= SMALL)
        return network, [""] if whole else network.onwards(late[0])

    def repair(self, job: Job) -> dict[str, Any]:
        """Take gradient steps, then go back to the best weights."""
        module, network, layers, passes, search = job
        trained: list[Tensor] = [
            parameter.requires_grad_()
            for name, parameter in module.named_parameters()
            if parameter.is_floating_point() and any(within(name, layer) for layer in layers)
        ]
        if not trained:
            where = gw.listing(layers) or "the model"
            raise gw.LayerError(f"There are no weights to fine-tune in {where}.")
        weights = Weights(trained)
        if isinstance(search, PublishedSearch):
            self._published(weights, passes, search)
        elif search.needed:
            sites = [s for s in network.sites if any(within(s.name, layer) for layer in layers)]
            members = search.smooth.members(search.rows.taught)
            likely = membership.chances(passes, sites, members)
            if not self._balanced(weights, passes, search, likely):
                weights.restart(adam=True, rescale=True)
                self._balanced(weights, passes, search, members)
        weights.restore()
        return {}

    def _batches(self, rows: int, size: int) -> Iterator[slice]:
        """Yield minibatches without end. The rows are in a random order already."""
        edges = np.linspace(0, rows, math.ceil(rows / (self.batch_size or size)) + 1).astype(int)
        generator = np.random.default_rng(self.seed)
        while True:
            for i in generator.permutation(len(edges) - 1):
                yield slice(int(edges[i]), int(edges[i + 1]))

    def _balanced(self, weights: Weights, passes: Passes, search: Search, members: Floats) -> bool:
        """Minimise the objective under the constraint. Tell whether the gap became tolerable."""
        rows, steps, rate = search.rows.taught, self.steps or _STEPS, self.learning_rate or 0.0
        batches, before = self._batches(rows, min(max(rows // 8, 32), 512)), len(search.history)
        lagrangian, search.idle = Lagrangian(search, members), 0
        reading, tolerable = search.start, False
        with gw.progress(self.name, steps) as advance:
            for step, batch in zip(range(1, steps + 1), batches, strict=False):
                scores = _backward(passes, batch, lagrangian.slopes, 1 / rows)
                direction = weights.direction()
                if self.learning_rate is None and step % _CHECK == 1:
                    effect = functools.partial(_moved, passes, batch, scores, reading)
                    stalled = not tolerable and reading.slope < search.start.slope * _SHARPENED
                    most = rate * (_GROWTH if stalled else 1) or math.inf
                    rate = min(weights.rate_for(direction, effect, rate), most)
                weights.step(direction, rate * min(1, 2 * (1 - (step - 1) / steps)))
                advance(1)
                if np.isfinite(scores).all():
                    lagrangian.update(scores, batch)
                if step % _CHECK and step < steps:
                    continue
                scores, drift = passes.scores()
                if not np.isfinite(scores).all():
                    break
                lagrangian.reset(reading := search.read(scores, drift))
                if search.consider(search.history[before - 1].step + step, reading):
                    weights.keep()
                useful = search.history[-1].accuracy >= search.floor
                tolerable = tolerable or (useful and search.tolerable(reading))
                if search.tolerable(reading) and search.idle >= self.patience:
                    break
        return tolerable

    def _published(self, weights: Weights, passes: Passes, search: PublishedSearch) -> None:
        """Descend the proxy with Adam, in the direction of the original gap."""
        steps = self.steps or _PUBLISHED_STEPS
        batches = self._batches(len(search.weights), _PUBLISHED_ROWS)
        weights.restart(adam=True, rescale=False)
        with gw.progress(self.name, steps) as advance:
            for step, batch in zip(range(1, steps + 1), batches, strict=False):
                _backward(passes, batch, lambda own, rows: search.weights[rows] * density(own, 1))
                weights.step(weights.direction(), self.learning_rate or _PUBLISHED_RATE)
                advance(1)
                if step % _PUBLISHED_CHECK and step < steps:
                    continue
                if not np.isfinite(scores := passes.scores()[0]).all():
                    break
                if search.consider(step, scores):
                    weights.keep()
                if search.history[-1].accuracy < search.floor:
                    break


def _moved(passes: Passes, batch: slice, scores: Floats, reading: Reading) -> float:
    """Give how far a trial step moved a minibatch's scores, as a share of the wanted move."""
    move = float((passes.scores(batch)[0] - scores).std())
    return move * reading.slope / (reading.unit * _MOVE)


def _backward(
    passes: Passes, batch: slice, slopes: Callable[[Floats, slice], Floats], drift: float = 0.0
) -> Floats:
    """Add up a minibatch's gradient, from the loss's `slopes` by its scores. Give those scores.

    `drift` weighs the drift of the other classes. A minibatch that takes several passes is scored
    first, so that its gradient does not depend on how it is divided.
    """
    known = list[Floats]()

    def one(run: Callable[[], Tensor], part: slice) -> None:
        if part != batch and not known:
            known.extend([whole := passes.scores(batch)[0], slopes(whole, batch)])
        if not (scores := passes.score(output := run())).requires_grad:
            raise gw.ModelError("No gradient leads from the output to the weights that may move.")
        if not known:
            known.extend([whole := scores.detach().cpu().double().numpy(), slopes(whole, batch)])
        own = scores.new_tensor(known[1][part.start - batch.start : part.stop - batch.start])
        torch.autograd.backward(own @ scores + drift * passes.drift(output, part))

    list(passes.each(one, batch))
    return known[0]
