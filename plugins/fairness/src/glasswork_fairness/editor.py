"""What the two repairs share: the split of the rows, the held-out test and the new model."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import attrs
import numpy as np
from torch import nn
from torch.jit import ScriptModule

import glasswork as gw
from glasswork_fairness import rates as stats
from glasswork_fairness.audit import Decided, GroupRates
from glasswork_fairness.evidence import Rows
from glasswork_fairness.groups import Cells
from glasswork_fairness.passes import Passes
from glasswork_fairness.published import PublishedSearch
from glasswork_fairness.report import Repair, verdict_of
from glasswork_fairness.score import Decision, scored
from glasswork_fairness.search import Goal, Search
from glasswork_fairness.settings import IntervalMethod
from glasswork_fairness.units import LAYER, Network

_JUDGING = 0.25  # The share of the search rows that give no gradients.


class Job(NamedTuple):
    """What a repair works on. The network is a view of `module`, and shares its weights."""

    module: nn.Module
    network: Network
    layers: list[str]
    passes: Passes
    search: Search | PublishedSearch


@attrs.frozen(kw_only=True, eq=False)
class Debiaser(IntervalMethod, gw.Editor):
    """Changes some layers on one part of the rows, and tests the change on the other."""

    step_name: ClassVar[str]

    tolerance: float = gw.setting(0.03, "The largest gap that you accept.", above=0, below=1)
    margin: float | None = gw.setting(
        None,
        "How far inside the tolerance the search aims. By default far enough for the held-out "
        "interval to fit, up to two thirds of the tolerance.",
        at_least=0,
    )
    floor: float | None = gw.setting(
        None,
        "The least balanced accuracy. By default halfway between chance and the original's.",
        at_least=0.5,
        below=1,
    )
    rule: Literal["balanced", "published"] = gw.setting(
        "balanced",
        "'balanced' keeps the most accuracy within the tolerance. 'published' follows the thesis, "
        "and keeps the least bias above the floor.",
    )
    layer: str | Sequence[str] | None = gw.setting(
        None, LAYER + "By default all of a small network, and the last layers of a large one."
    )
    held_out: float = gw.setting(
        0.25, "The share of rows kept from the search, without validation=.", above=0, below=1
    )

    @abc.abstractmethod
    def choose(self, model: gw.Model, data: gw.Data) -> tuple[Network, list[str]]:
        """Trace the model, and name the layers that may change."""

    @abc.abstractmethod
    def repair(self, job: Job) -> dict[str, Any]:
        """Leave the module as the search's best candidate, and give fields of the report."""

    def edit(self, model: gw.Model, data: gw.Data) -> gw.Model:
        """Return the repaired model, with the output `decision`."""
        model = scored(model)
        flags = [(weight, weight.requires_grad) for weight in model.module.parameters()]
        for weight, _ in flags:
            weight.detach_()
        # A view of TorchScript is a copy, whose gradients would not reach these weights.
        scripted = any(isinstance(part, ScriptModule) for part in model.module.modules())
        view = model.replace(role="view") if scripted else model.isolated()
        cells = self.cells(view, data)
        fitting, held, rows = self._split(data, cells)
        network, layers = self.choose(view, fitting)
        passes = Passes(view, fitting, cells.score, network.cut_before(layers))
        ratio = len(held) / len(fitting)
        goal = Goal(self.tolerance, self.margin, self.floor, self.confidence, ratio)
        rule = PublishedSearch if self.rule == "published" else Search
        search = rule(rows, passes.first_scores(), goal)

        decided = list[Decided]()

        def measure(cut: float) -> GroupRates:
            decided.append(Decided.by(model.isolated(), cells.complete(held), cells, cut))
            return GroupRates.of(self, cells, decided[-1], cut, len(held))

        before = measure(search.original.cut)
        found = self.repair(Job(model.module, network, layers, passes, search))
        after = before if search.best is search.original else measure(search.best.cut)
        for weight, flag in flags:
            weight.requires_grad_(flag)
        report = Repair(
            dims=("step",),
            before=before,
            after=after,
            tolerance=self.tolerance,
            floor=search.floor,
            verdict=verdict_of(after, self.tolerance, search.floor),
            trajectory=np.array([(c.step, c.gap, c.accuracy) for c in search.history]),
            chosen=search.history.index(search.best),
            ids=np.asarray(held.get("ids")),
            diagnostics={
                "step": self.step_name,
                "layers": tuple(layer or "all" for layer in layers),
                "aim": search.aim,
                "search_rows": len(fitting),
                "incomplete_rows": int((cells.encode(data) < 0).sum()),
                **_others_kept(decided[0], decided[-1], cells.score.exclusive),
            },
            **found,
        )
        decision = gw.Output(Decision(cells.score, search.best.cut), "probabilities")
        outputs = {**model.outputs, next(iter(model.outputs)): cells.score.source}
        return model.replace(outputs={**outputs, "decision": decision}, report=report)

    def _split(self, data: gw.Data, cells: Cells) -> tuple[gw.Data, gw.Data, Rows]:
        """Give the search rows, with the taught ones first and shuffled, and the held-out rows."""
        if data.size is None:
            raise gw.DataError(
                f"{self.name} passes over the same rows many times, but this loader can only be "
                "read through. Give its Dataset, or a loader without a custom sampler."
            )
        _require_independence(data)
        whole = cells.complete(data).replace(validation=data.validation)
        fitting, held = whole.hold_out(self.held_out, seed=self.seed, stratify=cells.encode(whole))
        coded, subjects = cells.encode(fitting), fitting.subjects()
        positions = gw.Data(np.arange(len(coded)), subject=subjects)
        taught, judging = positions.hold_out(_JUDGING, seed=self.seed, stratify=coded)
        order = np.append(np.random.default_rng(self.seed).permutation(taught.x), judging.x)
        known = stats.defined(coded, subjects, len(cells.members), self.min_count)
        rows = Rows(coded[order], known, self.metric, len(taught))
        self.require_two_groups(cells.names, rows.sizes, known)
        if not rows.sizes.sum(0).all():
            raise gw.DataError(
                f"{'No' if rows.sizes[:, 0].any() else 'Every'} row of the search has the label "
                f"{cells.score.name}. Accuracy can be kept only with rows of both kinds."
            )
        return fitting.take(order), held, rows


def _others_kept(before: Decided, after: Decided, exclusive: bool) -> dict[str, float]:
    """Give the share of the answers about other classes or labels that are the same."""
    if before.others is None or after.others is None:
        return {}
    same = (before.others == after.others).numpy()
    same = same[before.outcomes // 2 % 2 == 0] if exclusive else same
    return {"others_kept": float(same.mean())} if same.size else {}


def _require_independence(data: gw.Data) -> None:
    """Refuse validation rows that are plainly those of the search."""
    if (given := data.validation) is None:
        return
    if given.x is data.x:
        raise gw.DataError("validation= must be other rows than the data, to test the repair.")
    if data.has("subject") and given.has("subject"):
        ours, theirs = (np.asarray(part.get("subject")).astype(str) for part in (data, given))
        if len(shared := np.intersect1d(ours, theirs)):
            raise gw.DataError(
                f"Subjects {gw.listing(shared)} are in both the data and validation=, so the "
                "verdict would not be independent of the search."
            )
