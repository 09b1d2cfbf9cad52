"""A black box that can be corrected through concepts."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import attrs
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit
from glasswork.kit import Site
from glasswork_interventions.columns import columns_of
from glasswork_interventions.pinning import Pinned
from glasswork_interventions.probe import Probe
from glasswork_interventions.reports import Intervention
from glasswork_interventions.steering import Appended, Edit, Nearest, Steer

Steering = Nearest | Pinned | Appended


class EditWarning(UserWarning):
    """An edit moved nothing, or did not converge."""


@gw.saveable("interventions.tap")
@attrs.frozen(eq=False)
class Tap:
    """Runs a module as `source` would, and reads the concepts on the way.

    The probe is kept here and not in the module, which so keeps its class and its layers' names.
    """

    source: gw.Model
    site: Site
    concepts: kit.Concepts
    probe: Probe

    def __call__(self, module: nn.Module, x: Any) -> dict[str, Tensor]:
        """Give the outputs `target` and `concepts`."""
        layer = self.site.layer
        outputs, read = self.source.tap(x, [layer], lambda _, v: self.site.read(x, v), module)
        return {"target": outputs["target"], "concepts": self.values(read[layer])}

    def values(self, features: Tensor) -> Tensor:
        """Map (N, C) pooled channels to (N, W) concept values."""
        return self.concepts.probabilities(self.probe(features))


class Cut(NamedTuple):
    """Some rows at the probed layer: their state, real tokens and pooled channels."""

    state: gw.State
    mask: Tensor | None
    features: Tensor

    @classmethod
    def of(cls, body: gw.Body, site: Site, x: Any) -> "Cut":
        """Run the body on prepared rows."""
        state = gw.State.concat(
            list(body.in_batches(lambda r: body(gw.tree.take(x, r)), gw.tree.count(x), x))
        )
        return cls.at(state, site, x)

    @classmethod
    def at(cls, state: gw.State, site: Site, x: Any) -> "Cut":
        """Pool the state that these rows gave."""
        mask = site.mask(x, state.value)
        return cls(state, mask, site.pool(state.value, mask))

    def resume(self, head: gw.Model, site: Site, shift: Tensor) -> Tensor:
        """Run the head on the shifted activation. Further shifts go round the rows again."""
        count = len(self.features)

        def run(rows: slice) -> Tensor:
            again = rows.stop > count
            which = torch.arange(rows.start, rows.stop, device="cpu") % count if again else rows
            state, mask = gw.tree.take((self.state, self.mask), which)
            return head.forward(state.replace(site.shifted(state.value, shift[rows], mask)))

        return gw.tree.pad(list(head.in_batches(run, len(shift), self.state)))


class Intervener(NamedTuple):
    """Interventions on rows that have been through the body."""

    tap: Tap
    head: gw.Model
    steer: Steer
    cut: Cut

    @property
    def concepts(self) -> Tensor:
        """The (N, W) output `concepts`."""
        return self.tap.values(self.cut.features)

    def edit(self, concepts: Any) -> Edit:
        """Find each row's shift."""
        features = self.cut.features
        values = self.tap.concepts.parse(concepts, len(features))
        return self.steer(features, values.to(features.device))

    def resume(self, shift: Tensor) -> Tensor:
        """Give the prediction after a shift."""
        return self.cut.resume(self.head, self.tap.site, shift)

    @torch.no_grad()
    def each(self, trials: Tensor) -> Tensor:
        """Give the prediction under each of (T, N, W) values, as T times N rows."""
        features = self.cut.features.repeat(len(trials), 1)
        return self.resume(self.steer(features, trials.flatten(0, 1)).shift)

    def __call__(self, concepts: Any) -> Tensor:
        """Give the prediction, had the concepts been as given."""
        with torch.no_grad():
            return self.resume(self.edit(concepts).shift)


@gw.saveable("interventions.model")
@attrs.frozen(eq=False, repr=False, slots=False, kw_only=True)
class ProbedModel(kit.ConceptModel):
    """A network with a probe on one layer. Its outputs are `target` and `concepts`.

    `module` is a copy of the user's own module, with the same class and layer names.

    Attributes:
        steering: How concept values become a change of the layer's activation.
    """

    steering: Steering

    @property
    def reading(self) -> Tap:
        """The probe, with the place that it reads."""
        return cast(Tap, self.call)

    @property
    def layer(self) -> str:
        """The layer that is probed and edited."""
        return self.reading.site.layer

    def output(self, name: str) -> gw.Model:
        """Return one output as a Model. `target` is the network without its probe."""
        if name != "target" or name not in self.outputs:
            return super().output(name)
        source = self.reading.source
        target = attrs.evolve(self.outputs[name], select=source.outputs[name].select)
        return self.recast(gw.Model, call=source.call, outputs={name: target}, report=None)

    def split(self, layer: str) -> tuple[gw.Body, gw.Model]:
        """Cut the model after a layer. The head gives the default output."""
        name = next(iter(self.outputs))
        return self.remember(("output", name), lambda: self.output(name)).split(layer)

    @functools.cached_property
    def _cut_here(self) -> tuple[gw.Body, gw.Model]:
        """The halves, which remember what crosses the cut from one call to the next."""
        return self.output("target").split(self.layer)

    @functools.cached_property
    def _steer(self) -> Steer:
        return self.steering.bind(self.concepts, self.reading.probe, self.device)

    def _interveners(self) -> Callable[[Any], Intervener]:
        body, head = self._cut_here[0].isolated(), self._cut_here[1].isolated()
        tap, steer = self.reading, self._steer

        @torch.no_grad()
        def start(x: Any) -> Intervener:
            return Intervener(tap, head, steer, Cut.of(body, tap.site, body.prepare(x)))

        return start

    def intervener(self, x: Any) -> Intervener:
        """Run the body on one batch, to intervene on it many times."""
        return self.remember("interveners", self._interveners)(x)

    def intervene(self, x: Any, concepts: Any) -> Tensor:
        """Return the output `target`, had the concepts been as given.

        `concepts` maps names to one value, or to one for each row. Or it is an (N, K) array. None
        and NaN leave a concept alone, and a binary concept may be set to a probability.

        Warns:
            EditWarning: If the values contradict the probe and yet no row moved, or if a row's
                edit did not converge.
        """
        data = gw.Data.of(x)
        values = self.corrections(data, concepts)
        if values.isnan().all():
            return self.predict(data)
        found = self._apply(data, values, detailed=False)
        if not found["moved"].any() and (names := self._contradicted(found["probed"], values)):
            warnings.warn(
                f"This edit moved nothing: layer {self.layer!r} encodes {gw.listing(names)} too "
                "weakly for the edit's strength. See the model's report, or raise strength=.",
                EditWarning,
                stacklevel=2,
            )
        if len(rows := (~found["converged"]).nonzero()):
            warnings.warn(
                f"The edit did not converge in rows {gw.listing(rows[:, 0].tolist())}. Look for "
                "inputs that are not finite, or lower strength=.",
                EditWarning,
                stacklevel=2,
            )
        return found["after"]

    def inspect(self, x: Any, concepts: Any) -> Intervention:
        """Intervene, and tell what that did to each row's concepts and prediction."""
        data = gw.Data.of(x)
        values = self.corrections(data, concepts)
        found = {key: part.cpu() for key, part in self._apply(data, values, detailed=True).items()}
        before, after = (readable(self, found[key]) for key in ("before", "after"))
        return Intervention(
            dims=("row", "class"),
            ids=data.get("ids"),
            classes=self.classes if len(self.classes or ()) == after.shape[1] else None,
            columns=self.concepts.columns,
            given=values.contiguous(),
            before=before,
            after=after,
            concepts_before=found["probed"],
            concepts_after=found["edited"],
            diagnostics={key: found[key] for key in ("moved", "converged")},
        )

    @torch.no_grad()
    def _apply(self, data: gw.Data, values: Tensor, *, detailed: bool) -> dict[str, Tensor]:
        start, parts, first = self._interveners(), [], 0
        for batch in self.batches(data):
            rows = start(batch.x)
            some = values[first : (first := first + len(batch))]
            edit = rows.steer(rows.cut.features, some.to(rows.cut.features.device))
            part = {"after": rows.resume(edit.shift), "probed": rows.concepts}
            part |= {"moved": edit.shift.any(1), "converged": edit.converged}
            if detailed:
                part["before"] = rows.resume(torch.zeros_like(edit.shift))
                part["edited"] = self.reading.values(rows.cut.features + edit.shift)
            parts.append(part)
        return gw.tree.concat(parts)

    def _contradicted(self, probed: Tensor, values: Tensor) -> list[str]:
        """Name the concepts whose value differs by half a class, or by a standard deviation."""
        gap = (self.concepts.standardise(probed.cpu()) - self.concepts.standardise(values)).abs()
        far = gap > torch.where(columns_of(self.concepts, "continuous", gap), 1, 0.5)
        owners = {self.concepts.owners[column] for column in far.any(0).nonzero()[:, 0].tolist()}
        return [self.concepts.names[owner] for owner in sorted(owners)]


def readable(model: gw.Model, output: Tensor) -> Tensor:
    """Give a prediction as (N, columns): probabilities, or values where it has none."""
    output = output.float()
    plain = model.kind in ("values", "embedding")
    return (output if plain else model.spec.probabilities(output)).reshape(len(output), -1)
