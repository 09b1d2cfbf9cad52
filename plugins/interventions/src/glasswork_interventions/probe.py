"""The probe, which reads concepts from a layer, and how it is fitted."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import glasswork as gw
from glasswork import kit
from glasswork_interventions.columns import columns_of, labelled

_PENALTIES = tuple(10.0**-power for power in range(1, 9))
_MOST_COMPONENTS = 1024
_TEMPERING, _ROWS_TO_TEMPER = (1.0, 0.5, 0.25), 20
_LEAST_NOISE = 0.05


@gw.saveable("interventions.probe")
@attrs.frozen(eq=False)
class Probe:
    """Maps C pooled channels to W raw concept outputs, through D = W + hidden linear units.

    The first W units are the linear probe. A nonlinear one adds `mixing @ silu(other units)`.

    Attributes:
        centre: (C,) the mean activation.
        weight: (D, C).
        bias: (D,).
        mixing: (W, hidden), with no columns for a linear probe.
        noise: (W,) the held-out error of a standardised continuous concept, and 1 for the others.
        spread: (D, C) `weight` times the root of the channels' covariance, in float64.
        variance: The sum of the units' variances.
        explained: By concept, the share of its base rate's held-out loss that the probe saves.
    """

    centre: Tensor
    weight: Tensor
    bias: Tensor
    mixing: Tensor
    noise: Tensor
    spread: Tensor
    variance: float
    explained: tuple[float, ...]

    @property
    def linear(self) -> bool:
        """Whether there are no hidden units."""
        return not self.mixing.shape[1]

    def units(self, features: Tensor) -> Tensor:
        """Map (N, C) to (N, D)."""
        if features.shape[1] != len(self.centre):
            raise gw.DataError(
                f"The probe reads {len(self.centre)} channels, but this input gives the layer "
                f"{features.shape[1]}. Give inputs of the size that it was fitted on."
            )
        centre, weight, bias = (t.to(features) for t in (self.centre, self.weight, self.bias))
        return F.linear(features - centre, weight, bias)

    def __call__(self, features: Tensor) -> Tensor:
        """Map (N, C) to (N, W) logits and standardised values."""
        return mixed(self.units(features), self.mixing)


def mixed(units: Tensor, mixing: Tensor) -> Tensor:
    """Map a probe's (N, D) units to its (N, W) outputs."""
    direct, hidden = torch.split(units, list(mixing.shape), -1)
    return direct + F.silu(hidden) @ mixing.to(units).T if mixing.shape[1] else direct


class Examples(NamedTuple):
    """Pooled activations (N, C), with the rows' concept values (N, W)."""

    features: Tensor
    values: Tensor


def fit_probe(
    concepts: kit.Concepts,
    training: Examples,
    held: Examples,
    *,
    hidden: int = 0,
    penalty: float | None = None,
    seed: int = 0,
) -> Probe:
    """Fit on the training rows. The held-out rows choose how hard the weights are shrunk."""
    centre = training.features.mean(0)
    centred = training.features - centre
    with kit.seeded(seed, centre.device):
        basis, variances = _components(centred)
        ours = Examples(centred @ basis, training.values)
        theirs = Examples((held.features - centre) @ basis, held.values)
        prior = base_rates(concepts, training.values).to(centre)
        best = (math.inf, prior, prior)
        for weight, bias in _ridge_path(concepts, ours, variances, prior, penalty):
            fitted = _tempered(concepts, theirs, weight, bias, prior)
            if fitted[0] > best[0] - 1e-4 * len(concepts):
                break
            best = fitted
        _, weight, bias = best
        mixing = weight.new_zeros(concepts.width, 0)
        if hidden:
            network = _Nonlinear(weight, bias, variances, hidden)
            weight, bias, mixing = network.fit(concepts, ours, theirs, seed)
    weight = weight @ basis.T
    return measured(concepts, (centre, weight, bias, mixing), training, held, seed)


def measured(
    concepts: kit.Concepts, parts: Sequence[Tensor], training: Examples, held: Examples, seed: int
) -> Probe:
    """Complete a probe's centre, weight, bias and mixing with the statistics that edits need."""
    centre, weight, bias, mixing = (part.detach().to(held.features) for part in parts)
    raw = mixed(F.linear(held.features - centre, weight, bias), mixing)
    blind = base_rates(concepts, training.values).expand_as(raw)
    ours, theirs = (concepts.loss(said, held.values).sum(0) for said in (raw, blind))
    explained = tuple((1 - ours / theirs).nan_to_num(0).clamp(min=0).tolist())
    errors = (raw - concepts.standardise(held.values)).square().nanmean(0).sqrt().nan_to_num(1)
    noise = errors.clamp(min=_LEAST_NOISE).where(columns_of(concepts, "continuous", errors), 1)
    with kit.seeded(seed, centre.device):
        axes, variances = _axes(training.features - training.features.mean(0))
    along = weight.double() @ axes.double()
    spread = (along * variances.double().sqrt()) @ axes.double().T
    variance = float((along.square() * variances).sum())
    return Probe(
        centre.cpu(),
        weight.cpu(),
        bias.cpu(),
        mixing.cpu(),
        noise.cpu(),
        spread.cpu(),
        variance,
        explained,
    )


def base_rates(concepts: kit.Concepts, values: Tensor) -> Tensor:
    """Give the (W,) raw outputs of a probe that ignores the layer."""
    totals, counts = concepts.standardise(values).nansum(0), (~values.isnan()).sum(0)
    shares = (totals + 0.5) / (counts + 1)
    raw = shares.logit().where(columns_of(concepts, "binary", values), shares.log())
    return (totals / counts.clamp(min=1)).where(columns_of(concepts, "continuous", values), raw)


def _components(centred: Tensor) -> tuple[Tensor, Tensor]:
    """Give the principal axes of the standardised channels, and their variances, which sum to 1.

    That makes the probe the same whatever the layer's scale, and however often it repeats a unit.
    """
    spread = centred.square().mean(0)
    live = spread > 1e-10 * spread.max()
    if not live.any():
        return centred.new_zeros(centred.shape[1], 1), centred.new_ones(1)
    # The floor keeps a unit that hardly ever fires from getting a huge weight.
    scale = (spread + 0.1 * spread[live].median()).rsqrt() * live
    scale = scale * (spread * scale.square()).sum().rsqrt()
    axes, variances = _axes(centred * scale)
    return scale[:, None] * axes, variances


def _axes(centred: Tensor) -> tuple[Tensor, Tensor]:
    """Give the leading principal axes, (C, R), and the variances along them."""
    rows, width = centred.shape
    if width <= min(_MOST_COMPONENTS, 2 * rows):
        variances, axes = torch.linalg.eigh((centred.T @ centred).double() / rows)
    else:
        _, lengths, axes = torch.svd_lowrank(centred, min(rows, width, _MOST_COMPONENTS), niter=1)
        variances = lengths.square() / rows
    kept = variances > 1e-7 * variances.sum()
    return axes[:, kept].to(centred), variances[kept].to(centred)


def _ridge_path(
    concepts: kit.Concepts, rows: Examples, variances: Tensor, prior: Tensor, penalty: float | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the weights and biases under ever weaker penalties, each fit starting at the last."""
    known = ~rows.values.isnan()
    wanted = concepts.standardise(rows.values).nan_to_num().to(prior)
    continuous = columns_of(concepts, "continuous", prior)
    inputs = F.pad(rows.features, (0, 1), value=1)
    spread = F.pad(variances, (0, 1), value=1)
    weights = F.pad(prior[:, None], (len(variances), 0))
    labels = labelled(concepts, rows.values).sum(0).clamp(min=1)
    counts = labels[list(concepts.owners), None]

    def minimise(start: Tensor, ridge: Tensor) -> Tensor:
        said = concepts.probabilities(inputs @ start.T)
        curvature = (said * (1 - said)).mean(0).clamp(min=1e-3).masked_fill(continuous, 1)
        # On principal axes the Hessian is nearly diagonal, so L-BFGS needs only a few steps.
        stretch = (curvature[:, None] * spread + ridge).rsqrt()
        change = torch.zeros_like(start)

        @torch.no_grad()
        def objective() -> Tensor:
            trial = start + stretch * change
            raw = inputs @ trial.T
            errors = (concepts.standardise(concepts.probabilities(raw)) - wanted) * known
            change.grad = stretch * (errors.T @ inputs / counts + ridge * trial)
            losses = concepts.loss(raw, rows.values).sum(0) / labels
            return losses.sum() + (ridge * trial.square()).sum() / 2

        kit.minimise(objective, [change], steps=12, tolerance=1e-5)
        return start + stretch * change

    path = _PENALTIES if penalty is None else [*(p for p in _PENALTIES if p > penalty), penalty]
    for amount in path:
        weights = minimise(weights, F.pad(torch.full_like(variances, amount), (0, 1)))
        if penalty in (None, amount):
            yield weights[:, :-1], weights[:, -1]


def _tempered(
    concepts: kit.Concepts, held: Examples, weight: Tensor, bias: Tensor, prior: Tensor
) -> tuple[float, Tensor, Tensor]:
    """Draw overconfident concepts towards their base rates, and give the held-out loss first.

    All concepts share one penalty, which is too weak for those that the layer does not encode.
    """
    factors = weight.new_tensor(_TEMPERING)
    raw = torch.lerp(prior, F.linear(held.features, weight, bias), factors[:, None, None])
    counts = labelled(concepts, held.values).sum(0)
    losses = concepts.loss(raw, held.values).sum(1) / counts.clamp(min=1)
    chosen = losses.argmin(0).where(counts >= _ROWS_TO_TEMPER, 0)
    factor = factors[chosen][list(concepts.owners)]
    total = float(losses.gather(0, chosen[None]).sum())
    return total, weight * factor[:, None], torch.lerp(prior, bias, factor)


class _Nonlinear(nn.Module):
    """A linear probe with a hidden layer beside it, which starts out adding nothing."""

    def __init__(self, weight: Tensor, bias: Tensor, variances: Tensor, hidden: int) -> None:
        super().__init__()
        whiten = (variances + variances.mean()).rsqrt()
        self.scale = whiten * (variances * whiten.square()).sum().rsqrt()
        self.start = F.pad(weight, (0, 0, 0, hidden))
        fresh = torch.randn(hidden, len(variances), device="cpu").to(weight)
        self.gain = math.sqrt(len(variances))  # Adam's steps are then alike at any width.
        self.weight = nn.Parameter(F.pad(fresh / self.gain, (0, 0, len(weight), 0)))
        self.bias = nn.Parameter(F.pad(bias, (0, hidden)))
        self.mixing = nn.Parameter(weight.new_zeros(len(weight), hidden))

    def _weight(self) -> Tensor:
        return self.start + self.weight * self.scale * self.gain

    def fit(
        self, concepts: kit.Concepts, training: Examples, held: Examples, seed: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        def loss(examples: Examples, rows: Tensor | slice) -> Tensor:
            raw = mixed(F.linear(examples.features[rows], self._weight(), self.bias), self.mixing)
            return concepts.loss(raw, examples.values[rows]).mean()

        count = len(training.values)
        kit.train(
            self,
            lambda rows: loss(training, rows),
            kit.minibatches(count, min(max(count // 16, 16), 256), self.bias.device),
            epochs=200,
            seed=seed,
            validate=lambda: loss(held, slice(None)),
            learning_rate=5e-3,
            label="nonlinear probe",
        )
        return self._weight().detach(), self.bias.detach(), self.mixing.detach()
