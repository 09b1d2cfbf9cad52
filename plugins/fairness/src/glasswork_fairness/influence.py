"""Where a disparity lives: the influence of each unit and each input (Eq. 7.5 of the thesis)."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork_fairness import rates as stats
from glasswork_fairness.audit import THRESHOLD, Decided, cut_of
from glasswork_fairness.gates import gradients
from glasswork_fairness.groups import Cells, Floats
from glasswork_fairness.inputs import Inputs
from glasswork_fairness.score import scored
from glasswork_fairness.settings import GroupMethod
from glasswork_fairness.units import GRANULARITY, LAYER, Granularity, Network, Site, hooked

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@gw.saveable("fairness.influences")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Influences(gw.Explanation):
    """Each unit's and each input's part in the proxy, a gap between mean probabilities.

    Attributes:
        proxy: The proxy's value: that of the first group in `between`, minus the second's.
        between: The two groups.
        units: For each layer, Eq. 7.5 for each of its units.
        unit_removal: For each layer, how the proxy changes if a unit is pruned, to first order.
        inputs: For each input, Eq. 7.5 for each feature. A sole input is called `"input"`.
        input_removal: Each feature's part of the change when all are set to their means, or
            tokens blanked, by integrated gradients. The parts add up to about minus the proxy.
        features: For an input that is a table or a text, the names of its columns or tokens.
    """

    proxy: float
    between: tuple[str, str]
    units: dict[str, Floats]
    unit_removal: dict[str, Floats]
    inputs: dict[str, Floats]
    input_removal: dict[str, Floats]
    features: dict[str, tuple[str, ...]]

    def to_frame(self) -> "pd.DataFrame":
        """Return a line for each feature and unit. Positions are numbered in row-major order."""
        import pandas as pd

        def part(kind: str, name: str, influence: Floats, removal: Floats) -> pd.DataFrame:
            names = self.features.get(name) if kind == "input" else None
            which = {"kind": kind, "layer": name, "unit": names or np.arange(influence.size)}
            return pd.DataFrame(
                {**which, "influence": influence.ravel(), "removal": removal.ravel()}
            )

        parts = [part("input", k, v, self.input_removal[k]) for k, v in self.inputs.items()]
        parts += [part("unit", k, v, self.unit_removal[k]) for k, v in self.units.items()]
        return pd.concat(parts, ignore_index=True)

    def draw(self, figure: "Figure", value: str = "removal", *args: Any, **options: Any) -> None:
        """Draw `"removal"` or `"influence"` for each unit of each layer, and for the inputs."""
        from glasswork_fairness import plot

        if value not in ("removal", "influence"):
            raise gw.SettingsError(gw.unknown("value", value, ("removal", "influence")))
        plot.influences(figure, self, value)

    def sections(self) -> "Iterator[str | pd.DataFrame | Callable[[Figure], None]]":
        """Yield the proxy, the picture, and what would narrow the gap most if it were removed."""
        yield (
            f"The mean probability of {' minus '.join(self.between)} is {self.proxy:.3f}, over the "
            f"rows that the {self.diagnostics['rate'].replace('_', ' ')} rate counts."
        )
        yield self.draw
        yield self.to_frame().sort_values("removal", ascending=self.proxy > 0).head(20)


@attrs.frozen(kw_only=True, eq=False)
class BiasInfluence(GroupMethod, gw.Explainer):
    """The influence of every unit and input feature on the gap between two groups.

    After chapter 7 of Marcinkevičs, "Explore, Support, and Interact", ETH Zurich, 2024.
    """

    name: ClassVar[str] = "bias_influence"
    rowwise: ClassVar[bool] = False

    layer: str | Sequence[str] | None = gw.setting(
        "all", LAYER + "'all' is every hidden layer that can be pruned."
    )
    units: Granularity = gw.setting("channels", GRANULARITY)
    steps: int = gw.setting(
        4, "Passes for the inputs' integrated gradients.", at_least=1, at_most=256
    )
    threshold: float | None = gw.setting(
        None, THRESHOLD + " It only picks the two groups that differ most.", above=0, below=1
    )

    def explain(self, model: gw.Model, data: gw.Data) -> Influences:
        """Accumulate the gradients over batches, of the rows that have a weight in the proxy."""
        cells = self.cells(model := scored(model), data)
        data = cells.complete(data)
        coded = cells.encode(data)
        weights, (rate, first, second) = self._proxy(model, data, cells)
        network = Network.of(model, data, self.units)
        sites, inputs = network.prunable(self.layer or "all"), Inputs(network, data)
        counted = data if data.size is None else data.take(weights[coded] != 0)
        wide = torch.promote_types(model.dtype, torch.float32)

        def one_round(watched: list[Site]) -> Floats:
            total = torch.zeros(
                1 + 2 * sum(s.size for s in watched), dtype=wide, device=model.device
            )
            with gw.progress(self.name, counted.size) as advance:
                for batch in model.batches(counted):
                    if (own := np.append(weights, 0)[cells.encode(batch)]).any():
                        x = gw.tree.take(batch.x, np.flatnonzero(own).tolist())
                        kept = total.new_tensor(own[own != 0])
                        total += _sums(model, cells, watched, inputs, x, kept)
                    advance(len(batch))
            return total.cpu().double().numpy()

        sums, rows = one_round(sites), int((coded >= 0).sum())
        if not np.isfinite(sums).all():
            Decided.by(model, data, cells, 0.0)  # Names the rows, if their outputs are to blame.
            raise gw.ModelError("The model's gradients are not finite on these rows.")
        nodes, shares = np.polynomial.legendre.leggauss(self.steps)
        for node, share in zip(nodes, shares, strict=True) if inputs.found else ():
            inputs.point = float(node + 1) / 2, float(share) / 2
            one_round([])
        parts = np.split(sums[1:], np.cumsum([site.size for site in sites] * 2)[:-1])
        by_inputs, input_removal, features = inputs.results(rows)
        if not (sites or by_inputs):
            raise gw.ModelError("The model has no hidden units, and no input with a gradient.")
        return Influences(
            dims=("unit",),
            proxy=float(sums[0]),
            between=(cells.names[first], cells.names[second]),
            units={s.name: p.reshape(s.units) / rows for s, p in zip(sites, parts, strict=False)},
            unit_removal={
                s.name: -p.reshape(s.units)
                for s, p in zip(sites, parts[len(sites) :], strict=False)
            },
            inputs=by_inputs,
            input_removal=input_removal,
            features=features,
            diagnostics={
                "rate": stats.RATES[rate],
                "rows": rows,
                "explained_by_inputs": -sum(float(own.sum()) for own in input_removal.values()),
            },
        )

    def _proxy(
        self, model: gw.Model, data: gw.Data, cells: Cells
    ) -> tuple[Floats, tuple[int, int, int]]:
        """Give the cells' weights. Only a choice among groups or rates needs a pass."""
        groups, coded = len(cells.members), cells.encode(data)
        if groups > 2 or self.metric == "odds":
            decided = Decided.by(model, data, cells, cut_of(model, cells, self.threshold))
        else:
            decided = Decided(2 * coded[coded >= 0], data.subjects()[coded >= 0])
        counts, rates = decided.rates(groups, self.min_count)
        self.require_two_groups(cells.names, counts.sum(-1), np.isfinite(rates))
        return stats.proxy_weights(counts.sum(-1), rates, self.metric)


def _sums(
    model: gw.Model, cells: Cells, sites: list[Site], inputs: Inputs, x: Any, weights: Tensor
) -> Tensor:
    """Give these rows' part of the proxy, then of its gradients to each unit's shift and gain."""
    knobs = [
        torch.zeros(1, site.size, dtype=model.dtype, device=model.device, requires_grad=True)
        for site in sites * 2
    ]

    def change(i: int, z: Tensor) -> Tensor:
        shift, gain = (sites[i].spread(knob, z) for knob in knobs[i :: len(sites)])
        return torch.addcmul(shift, z, 1 + gain)

    def one(rows: slice) -> Tensor:
        with inputs.watch(gw.tree.take(x, rows)) as (watched, leaves):
            output = model.forward(watched)
        # Scaled up for the backward pass, since small gradients vanish in half precision.
        scale = weights.abs().max()
        proxy = (weights[rows] / scale * cells.score(output).sigmoid()).sum()
        found = [scale * g for g in gradients(proxy, [*knobs, *leaves.values()])]
        inputs.add(leaves, found[len(knobs) :])
        return torch.cat([scale * proxy.detach()[None], *(g[0] for g in found[: len(knobs)])])

    with hooked(sites, change):
        return sum(model.in_batches(one, len(weights), x), weights.new_zeros(()))
