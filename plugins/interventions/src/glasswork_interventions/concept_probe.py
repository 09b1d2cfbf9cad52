"""Making a black box intervenable (thesis, Section 6.2)."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import attrs
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit
from glasswork.kit import Site, sites
from glasswork_interventions.columns import codes_of, columns_of, labelled
from glasswork_interventions.model import Cut, EditWarning, ProbedModel, Steering, Tap
from glasswork_interventions.probe import Examples, Probe, base_rates, fit_probe
from glasswork_interventions.recording import Recording
from glasswork_interventions.reports import ProbeReport
from glasswork_interventions.steering import Distance, Nearest
from glasswork_interventions.study import Labelled, Study

Readings = Labelled[dict[Site, Tensor]]

_TRIAL_ROWS = 32


@attrs.frozen(kw_only=True, eq=False)
class Probing(gw.Editor):
    """The settings of a probe and its edits, and the fitting that all editors here share."""

    layer: str | None = gw.setting(
        None, "The layer to probe and edit. By default it is chosen on held-out rows."
    )
    probe: Literal["linear", "nonlinear"] | None = gw.setting(
        None, "The kind of probe. By default linear."
    )
    hidden: int = gw.setting(64, "The hidden units of a nonlinear probe.", at_least=1, at_most=1024)
    penalty: float | None = gw.setting(
        None, "The probe's ridge penalty. By default it is chosen on held-out rows.", above=0
    )
    kinds: Mapping[str, str] | str | None = gw.setting(
        None, "'binary', 'categorical' or 'continuous', for all concepts or by name."
    )
    distance: Distance | None = gw.setting(
        None,
        "What an edit keeps small. By default 'spread'. A model that is fine-tuned on its edits "
        "has the given concepts set exactly, unless this or strength is given.",
    )
    strength: float | None = gw.setting(
        None,
        "How many standard deviations an edit may move the layer to save one unit of the probe's "
        "loss. By default from 2 to 100, by how well the layer encodes each concept.",
        above=0,
        at_most=1e6,
    )
    seed: int = gw.setting(0, "Seeds the held-out rows and every draw.", at_least=0)

    def steering(self, probe: Probe, *, tuned: bool) -> Nearest:
        """Fill in the defaults of the edit, for a head that is `tuned` on it or is not.

        An untuned head is misled by a long move towards a concept that the layer hardly encodes.
        """
        distance = self.distance or ("euclidean" if tuned else "spread")
        least = 2.0 if distance == "spread" else 10.0
        trusted = (min(max((share - 0.3) / 0.4, 0), 1) for share in probe.explained)
        usual = (10.0 if tuned else least * (100 / least) ** trust for trust in trusted)
        return Nearest(distance, tuple(float(self.strength or amount) for amount in usual))

    def fit(self, study: Study, training: Readings, held: Readings) -> tuple[Tap, dict[str, float]]:
        """Probe each site, and choose one. Also give each layer's held-out loss."""
        if training.values.isnan().all() or held.values.isnan().all():
            raise gw.DataError("Too few rows have concept labels to fit a probe and to check it.")
        concepts, probes, losses = study.concepts, dict[Site, Probe](), dict[Site, float]()
        for site in training.content:
            ours, theirs = (Examples(r.content[site], r.values) for r in (training, held))
            if broken := sum(int((~e.features.isfinite()).any(1).sum()) for e in (ours, theirs)):
                raise gw.DataError(
                    f"Layer {site.layer!r} is not finite in {broken} rows. Look for missing or "
                    "infinite values in x."
                )
            hidden = self.hidden if self.probe == "nonlinear" else 0
            probes[site] = probe = fit_probe(
                concepts, ours, theirs, hidden=hidden, penalty=self.penalty, seed=self.seed
            )
            losses[site] = float(concepts.loss(probe(theirs.features), theirs.values).mean())
        table = {site.layer: loss for site, loss in losses.items()}
        source = study.network.replace(module=nn.Identity(), reader=None, transform=None)
        while losses:
            site = _deepest_good(losses)
            if _matters(study, site, probes[site]):
                return Tap(source, site, concepts, probes[site]), table
            del losses[site]
        raise gw.LayerError(
            f"An edit of {gw.listing(map(repr, table))} could move nothing: the output does not "
            "depend on a shift of the channels there. Choose another layer."
        )

    def read(
        self, study: Study, places: list[Site], recording: Recording | None = None
    ) -> tuple[Readings, Readings]:
        """Give the pooled activations of the training and held-out rows, from one pass."""
        network = study.network.isolated()
        by_layer = {site.layer: site for site in places}

        def pooled(x: Any) -> dict[Site, Tensor]:
            if len(places) == 1:  # The layers after it need not run.
                return {places[0]: Cut.of(network.split(places[0].layer)[0], places[0], x).features}

            def run(rows: slice) -> dict[Site, Tensor]:
                some = gw.tree.take(x, rows)

                def keep(layer: str, value: Tensor) -> tuple[Tensor, Cut | None]:
                    cut = recording.cut(by_layer[layer], some, value) if recording else None
                    return by_layer[layer].read(some, value) if cut is None else cut.features, cut

                read = network.tap(some, list(by_layer), keep)[1]
                if recording:
                    for site in places:
                        recording.add(site, read[site.layer][1])
                return {site: read[site.layer][0] for site in places}

            return gw.tree.concat(list(network.in_batches(run, gw.tree.count(x), x)))

        training, held = (joined(study.read(rows, pooled)) for rows in (study.training, study.held))
        return training, held


def joined(parts: Iterable[Readings]) -> Readings:
    """Join the readings of several batches."""
    found = list(parts)
    if len({gw.tree.shapes(part.content) for part in found}) > 1:
        raise gw.DataError("The layer's width differs between batches. Give inputs of one size.")
    return gw.tree.concat(found)


@attrs.frozen(kw_only=True, eq=False)
class ConceptProbe(Probing):
    """Fit a probe from a layer to the concepts, through which predictions can be corrected.

    The network is not changed. See Marcinkevičs (2024), Section 6.2.
    """

    name = "concept_probe"
    needs = ("concepts",)

    def edit(self, model: gw.Model, data: gw.Data) -> ProbedModel:
        """Probe the model."""
        study = Study.of(model, data, self.seed, kinds=self.kinds)
        training, held = self.read(study, sites(study.network.isolated(), study.first, self.layer))
        tap, layers = self.fit(study, training, held)
        steering = self.steering(tap.probe, tuned=False)
        return assemble(study, tap, steering, training, held, layers)


def _deepest_good(losses: dict[Site, float]) -> Site:
    """Take the last layer that is all but as good as the best: its head is the cheapest."""
    best = min(losses.values())
    return [site for site, loss in losses.items() if loss <= 1.01 * best + 0.002][-1]


def _positive(gaps: Tensor) -> bool:
    """Tell whether a mean lies above 0 by more than two standard errors."""
    return len(gaps) > 1 and bool(gaps.mean() > 2 * gaps.std() / math.sqrt(len(gaps)) + 1e-6)


@torch.no_grad()
def _matters(study: Study, site: Site, probe: Probe) -> bool:
    """Check that shifts of about the layer's own size reach the output."""
    body, head = study.network.isolated().split(site.layer)
    cut = gw.tree.take(Cut.of(body, site, study.first), [0] * 5)
    generator = torch.Generator().manual_seed(0)
    shifts = torch.randn(cut.features.shape, generator=generator, device="cpu")
    size = float(cut.state.value.float().square().mean().sqrt() + probe.centre.abs().mean())
    shifts = shifts * torch.tensor([0, 1, 1, 4, 4], device="cpu")[:, None] * (size or 1)
    output = cut.resume(head, site, shifts.to(cut.features)).double()
    if study.network.kind == "probabilities":
        output = output.logit(1e-30).nan_to_num(posinf=70)
    return not bool((output - output[:1]).abs().max() <= 1e-5 * output.abs().max())


def assemble(
    study: Study,
    tap: Tap,
    steering: Steering,
    training: Readings,
    held: Readings,
    layers: dict[str, float],
) -> ProbedModel:
    """Score the probe on the held-out rows, and attach it to the network."""
    concepts, features = study.concepts, held.content[tap.site]
    raw, known = tap.probe(features), labelled(concepts, held.values)
    prior = base_rates(concepts, training.values).expand_as(raw)
    gains = concepts.loss(prior, held.values) - concepts.loss(raw, held.values)
    scores = kit.concept_scores(concepts, tap.values(features), codes_of(concepts, held.values))
    encoded = [
        name
        for k, (name, score) in enumerate(scores.items())
        if (score["auroc"] > 0.5 or score["r2"] > 0) and _positive(gains[known[:, k], k])
    ]
    moves = _movable(tap, steering, features[:_TRIAL_ROWS])
    report = ProbeReport(
        dims=("concept", "score"),
        layer=tap.site.layer,
        layers=layers,
        scores=scores,
        encoded=tuple(encoded),
        movable=tuple(name for name, moved in zip(concepts.names, moves, strict=True) if moved),
        diagnostics={
            "training_rows": len(training.values),
            "held_out_rows": len(features),
            "split_seed": study.seed,
        },
    )
    if not report.movable:
        warnings.warn(
            f"No single concept can move layer {tap.site.layer!r} at this strength. See in the "
            "report whether the layer encodes them, or raise strength=.",
            EditWarning,
            stacklevel=2,
        )
    label = study.outcome.label if study.outcome else None
    said = tap.values(training.content[tap.site])
    probabilities = "continuous" not in concepts.kinds
    outputs = {
        "target": attrs.evolve(study.network.spec, select="target"),
        "concepts": gw.Output(
            "concepts", "probabilities" if probabilities else "values", True, concepts.columns
        ),
    }
    return study.network.recast(
        ProbedModel,
        call=tap,
        outputs=outputs,
        report=report,
        concepts=concepts,
        label=label,
        histograms=kit.Histograms.of(concepts, said, label, training.codes[:, 0]),
        pictures={None: picture} if (picture := kit.Picture.of(study.first)) else {},
        steering=steering,
    )


@torch.no_grad()
def _movable(tap: Tap, steering: Steering, features: Tensor) -> list[bool]:
    """Contradict each concept in turn, and tell for which of them some row moves."""
    concepts = tap.concepts
    steer = steering.bind(concepts, tap.probe, features.device)
    raw = tap.probe(features)
    opposite = (raw + 2).where(columns_of(concepts, "continuous", raw), -1e3 * raw)
    values = concepts.probabilities(opposite)
    owners = torch.tensor(concepts.owners, device=raw.device)
    moved = []
    for some in torch.split(torch.arange(len(concepts), device=raw.device), 64):
        single = values.where(owners == some[:, None, None], torch.nan).flatten(0, 1)
        shift = steer(features.repeat(len(some), 1), single).shift
        moved += shift.reshape(len(some), -1).any(1).tolist()
    return moved
