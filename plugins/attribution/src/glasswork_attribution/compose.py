"""Explainers that take other explainers."""

from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_attribution.gradients import Saliency
from glasswork_attribution.paths import IntegratedGradients, standard_error
from glasswork_attribution.problem import Attributor, Problem, Targeted, flatten

_MOST_NOISY_NUMBERS = 2_000_000


def explainers(given: Any) -> tuple[gw.Explainer, ...]:
    """Convert a list of explainers or names."""
    if isinstance(given, str) or not isinstance(given, Iterable) or not (items := list(given)):
        raise gw.SettingsError(f"explainers= must be a list of names or explainers, not {given!r}.")
    return tuple(map(gw.explainer, items))


def run(
    inner: gw.Explainer, model: gw.Model, data: gw.Data, target: gw.Target, **settings: Any
) -> kit.Attribution:
    """Run an inner explainer on a batch, for the outer one's targets."""
    fields = attrs.fields_dict(type(inner))
    if not inner.rowwise or "target" not in fields:
        raise gw.SettingsError(
            f"{inner.name} does not score the features of each row for a target."
        )
    settings = {
        k: v for k, v in {**settings, "target": target, "targets": None}.items() if k in fields
    }
    result = attrs.evolve(inner, **settings).explain(model, data)
    if not isinstance(result, kit.Attribution):
        raise gw.SettingsError(f"{inner.name} returns no attribution.")
    return result


def flat_values(result: kit.Attribution) -> Tensor:
    """Give a result's values as (N, K, P)."""
    leaves = gw.tree.leaves(result.values)
    return flatten([v if "target" in result.dims else v.unsqueeze(1) for v in leaves], 2)


def own_targets(outer: gw.Explainer, *inner: gw.Explainer) -> dict[str, Any]:
    """Give the outer explainer's targets, or if it has none those that the inner ones name."""
    ours, *theirs = (
        {name: getattr(method, name, None) for name in ("target", "targets")}
        for method in (outer, *inner)
    )
    named = [one for one in (ours, *theirs) if any(value is not None for value in one.values())]
    if not named or named[0] is ours:
        return ours
    if len(set(map(repr, named))) > 1:
        raise gw.SettingsError(f"The explainers differ in their targets. Give {outer.name} one.")
    return named[0]


@attrs.frozen(kw_only=True, eq=False)
class SmoothGrad(Targeted):
    """Another explainer's mean over noisy copies of each row.

    Smilkov, Thorat, Kim, Viégas and Wattenberg (2017).
    """

    name = "smoothgrad"

    explainer: gw.Explainer = gw.setting(Saliency(), "What is smoothed.", converter=gw.explainer)
    samples: int = gw.setting(32, "The noisy copies.", at_least=1, at_most=100_000)
    noise: float = gw.setting(
        0.15,
        "The noise's deviation, as a share of an image's range, of a token vector's size, or of "
        "each feature's distance from the baseline.",
        at_least=0,
    )
    deviation: float | None = gw.setting(None, "The deviation in the input's units.", at_least=0)
    seed: int = gw.setting(0, "Seeds the noise.", at_least=0)

    def explain(self, model: gw.Model, data: gw.Data) -> kit.Attribution:
        """Explain one batch."""
        inner = self.explainer
        solved = isinstance(inner, Attributor)
        space: Any = inner if solved else IntegratedGradients()
        problem = Problem.of(attrs.evolve(space, **own_targets(self, inner)), model, data)
        coded = model.hints.owners or (model.columns and model.columns.levels)
        if not problem.points.is_floating_point() or (problem.body is None and coded):
            raise gw.SettingsError(
                f"{inner.name} sees tokens or categories, which cannot take noise. A gradient "
                "method can be smoothed where it sees their embeddings."
            )
        rows, size = problem.points.shape
        scale, total = self._scale(problem), problem.zeros()
        squares = torch.zeros_like(total[..., 0])
        together = max(_MOST_NOISY_NUMBERS // total.numel(), 1)
        for start in range(0, self.samples, together):
            # A stream for each sample, so that a longer row's noise starts with a shorter one's.
            samples = range(start, min(start + together, self.samples))
            draws = [
                np.random.default_rng([self.seed, s]).standard_normal(size, "f") for s in samples
            ]
            noisy = problem.points + scale * problem.points.new_tensor(np.stack(draws)).unsqueeze(1)
            owner = torch.arange(rows, device=noisy.device).repeat(len(samples))
            copies = gw.Data(problem.inputs(noisy.flatten(0, 1), owner))
            settings = self._inner_settings(problem, owner) if solved else {}
            result = run(inner, problem.model, copies, problem.target.take(owner), **settings)
            values = flat_values(result).to(total).unflatten(0, (-1, rows))
            total += values.sum(0)
            squares += values.square().mean(-1).sum(0)
        mean = total / self.samples
        error = standard_error(squares / self.samples, mean, self.samples)
        return problem.result(mean, {"sampling_error": error})

    def _inner_settings(self, problem: Problem, owner: Tensor) -> dict[str, Any]:
        """Translate the layer and baseline into the space in which the noise is added."""
        settings = {"layer": None, "inputs": None if problem.body else problem.method.inputs}
        if not hasattr(problem.method, "baseline"):
            return settings
        baseline, averages = problem.baseline, problem.method.averages
        if averages and len(baseline) > 1 and baseline.stride(0):
            raise gw.SettingsError(f"{self.explainer.name} cannot be smoothed for this input.")
        parts = problem.unflatten(baseline[0] if averages else baseline[owner, 0])
        given = parts[0] if len(parts) == 1 else dict(zip(problem.space.keys, parts, strict=True))
        return {**settings, "baseline": given}

    def _scale(self, problem: Problem) -> Tensor | float:
        if self.deviation is not None:
            return self.deviation
        distances = problem.unflatten((problem.points - problem.baseline.mean(1)).abs())
        scales = []
        for tensor, distance in zip(problem.space.tensors, distances, strict=True):
            if problem.source.discrete:
                distance = tensor.square().mean(-1, keepdim=True).sqrt()
            elif tensor.ndim > 3:
                known, within = tensor.nan_to_num(), tuple(range(1, tensor.ndim))
                distance = known.amax(within, keepdim=True) - known.amin(within, keepdim=True)
            scales.append(distance.expand_as(tensor))
        return self.noise * flatten(scales, 1)


@attrs.frozen(kw_only=True, eq=False)
class Ensemble(Targeted):
    """The mean of several explainers' scores, each scaled so that their sizes add up to 1."""

    name = "ensemble"

    explainers: tuple[gw.Explainer, ...] = gw.setting(
        attrs.NOTHING, "The explainers, or their names.", converter=explainers
    )

    def explain(self, model: gw.Model, data: gw.Data) -> kit.Attribution:
        """Explain one batch. The agreement is the mean cosine between two explainers' scores."""
        target = gw.Target.resolve(model, data, **own_targets(self, *self.explainers))
        results = [run(inner, model, data, target) for inner in self.explainers]
        if len({gw.tree.shapes(result.values) for result in results}) > 1:
            raise gw.SettingsError(
                "The explainers of an ensemble must score the same input or layer."
            )
        scores = torch.stack([flat_values(result) for result in results])
        mean = torch.nn.functional.normalize(scores, 1, -1).mean(0)
        like = gw.tree.leaves(results[0].values)
        parts = mean.split([leaf.numel() // mean[..., 0].numel() for leaf in like], -1)
        values = gw.tree.rebuild(results[0].values, map(Tensor.reshape_as, parts, like))
        units, count = torch.nn.functional.normalize(scores, 2, -1), len(scores)
        overlap = units.sum(0).square().sum(-1) - units.square().sum((0, -1))
        agreement = overlap / (count * (count - 1)) if count > 1 else torch.ones_like(overlap)
        agreement = agreement if target.several else agreement[:, 0]
        return attrs.evolve(results[0], values=values, diagnostics={"agreement": agreement})


@attrs.frozen(kw_only=True, eq=False)
class LabelFree(gw.Explainer):
    """Which features an encoder's embedding rests on, with no label.

    The score is the inner product with the row's own embedding (Crabbé and van der Schaar, 2022).
    """

    name = "label_free"

    explainer: gw.Explainer = gw.setting(
        IntegratedGradients(), "The attribution method.", converter=gw.explainer
    )
    layer: str | None = gw.setting(None, "Take this layer's activation as the embedding.")

    def explain(self, model: gw.Model, data: gw.Data) -> kit.Attribution:
        """Explain one batch."""
        encoder = model if self.layer is None else model.split(self.layer)[0]
        output = encoder.predict(data.x)
        weights = output * _real_positions(model, data, output)
        return run(self.explainer, encoder, data, gw.Target.weighted(weights, "embedding"))


@attrs.frozen(kw_only=True, eq=False)
class Neuron(gw.Explainer):
    """Which input features one hidden unit responds to. The layers after it do not run."""

    name = "neuron"

    layer: str = gw.setting(attrs.NOTHING, "The unit's layer.")
    unit: Any = gw.setting(
        attrs.NOTHING,
        "A tuple that indexes one row's activation. Or one number, for the mean over positions of "
        "that channel of a feature map, or that last coordinate of a sequence.",
    )
    explainer: gw.Explainer = gw.setting(
        IntegratedGradients(), "The attribution method.", converter=gw.explainer
    )

    def explain(self, model: gw.Model, data: gw.Data) -> kit.Attribution:
        """Explain one batch."""
        body = model.split(self.layer)[0]
        activation = body.predict(data.x)
        index = self.unit
        if not isinstance(index, tuple | list):
            site = kit.sites(model, data.x, self.layer)[0]
            index = (..., index, *[slice(None)] * (-1 - site.channels))
        weights = torch.zeros_like(activation)
        try:
            weights[:, *index] = 1
        except (IndexError, TypeError) as error:
            raise gw.SettingsError(
                f"unit={self.unit!r} is not in an activation of shape {(*weights.shape[1:],)}."
            ) from error
        weights = kit.wide(weights * _real_positions(model, data, activation)).reshape(
            len(weights), -1
        )
        weights = weights / weights.sum(1, keepdim=True).clamp(min=1)
        return run(
            self.explainer,
            body,
            data,
            gw.Target.weighted(weights, f"{self.layer} unit {self.unit}"),
        )


def _real_positions(model: gw.Model, data: gw.Data, activation: Tensor) -> Tensor | int:
    """Give a factor that is 0 at the padding of an activation with a vector for each token."""
    source = kit.Inputs.choose(model, data.x, None)
    if source.discrete and activation.shape[:-1] == source.tensors[0].shape:
        return ~source.padding().unsqueeze(-1)
    return 1
