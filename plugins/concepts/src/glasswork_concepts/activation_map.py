"""One case inside a network, beside the logistic regression that comes closest to it."""

import numbers
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_concepts import surrogate
from glasswork_concepts.layer import Layer
from glasswork_concepts.surrogate import Table, Terms

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_FEWEST_ROWS, _MOST_EXACT = 10, 512


@gw.saveable("concepts.map")
@attrs.frozen(kw_only=True, eq=False, repr=False)
class Map(gw.Explanation):
    """A layer in two dimensions, a case traced through the layers, and a surrogate.

    Attributes:
        label: The name of the class or output that is shown.
        coordinates: (rows, 2) the rows on the map.
        output: (rows,) their probabilities of that class, or a regression model's values.
        case_coordinates: (2,) the case on the map.
        case_output: The case's probability or value.
        case_inputs: If the input is a table, the case's cells by column.
        trace: The case's activations by layer, in order, averaged over positions.
        logistic: Whether the surrogate is a logistic regression, and not a linear one.
        terms: The surrogate's terms.
        slopes: (terms,) the change of the log odds, or of the value, for one unit of each.
        steps: (terms,) a typical change of each: a standard deviation, or 1 for a yes or no.
    """

    label: str
    coordinates: Tensor
    output: Tensor
    case_coordinates: Tensor
    case_output: float
    case_inputs: dict[str, Any]
    trace: dict[str, Tensor]
    logistic: bool
    terms: tuple[str, ...]
    slopes: Tensor
    steps: Tensor

    def to_frame(self) -> "pd.DataFrame":
        """Return the surrogate's odds ratios, or a regression's slopes, for a unit and a step."""
        import pandas as pd

        unit, step = self.slopes, self.slopes * self.steps
        name = "odds_ratio" if self.logistic else "change"
        unit, step = (unit.exp(), step.exp()) if self.logistic else (unit, step)
        cells = {name: unit.numpy(), "step": self.steps.numpy(), f"{name}_per_step": step.numpy()}
        return pd.DataFrame(cells, pd.Index(self.terms, name="term"))

    def draw(self, figure: "Figure", *, top: int = 12) -> None:
        """Draw the trace, the map and the surrogate's `top` terms."""
        from glasswork_concepts.plot import activation_map

        activation_map(figure, self, top)


@attrs.frozen(kw_only=True, eq=False)
class ActivationMap(gw.Explainer):
    """One case traced through the layers and placed among the others, with a logistic surrogate.

    Joyce, Kormilitzin, Smith and Cipriani (2023).
    """

    name, rowwise = "activation_map", False

    case: int | gw.Data | Any = gw.setting(0, "The case's position among the rows, or a new row.")
    layer: str | None = gw.setting(None, "The layer to map. By default the last hidden one.")
    target: Any = gw.setting(None, "A class's number or name. By default the case's predicted.")
    samples: int = gw.setting(
        5000, "The most rows to use, drawn at random.", at_least=_FEWEST_ROWS, at_most=1_000_000
    )
    seed: int = gw.setting(0, "Seeds the draw, and the rows held out for fidelity.", at_least=0)

    def explain(self, model: gw.Model, data: gw.Data) -> Map:
        """Map the rows, trace the case and fit the surrogate."""
        case, data = self._case(data), self._sample(data)
        layer = Layer.of(model, data, self.layer)
        model, x = layer.model, layer.model.prepare(next(case.batches(1)).x)
        target = self._target(model, x)
        logistic = model.kind != "values"
        features, output, inputs = _read(layer, data, target)
        own_features, own_output, own_inputs = _read(layer, gw.Data(x), target)

        centre = features.mean(0)
        axes = _principal_axes(features.sub_(centre), self.seed)
        coordinates, place = features @ axes, (own_features - centre) @ axes
        if not (total := float(features.square().sum())):
            raise gw.LayerError(f"Layer {layer.site.layer!r} is the same for all rows.")

        own: Table | None
        if inputs is not None and own_inputs is not None:
            columns = model.columns or kit.TableEncoder.columns_of(inputs)
            basis, table, own = "inputs", Table(inputs, columns), Table(own_inputs, columns)
        elif data.has("concepts"):
            basis, (table, own) = "concepts", _concept_tables(data, case)
        else:
            columns = gw.Columns(("horizontal axis", "vertical axis"))
            basis, table, own = "map", Table(coordinates, columns), Table(place, columns)
        terms = Terms.of(table)
        design, wanted = terms.design(table), output.numpy()
        numbered = gw.Data(np.arange(len(data)), subject=data.subjects())
        train, held = (part.x for part in numbered.hold_out(0.25, seed=self.seed))
        weights = surrogate.fit(design[train], wanted[train], logistic)
        said = surrogate.predict(design[held], weights, logistic)
        diagnostics = {
            **layer.notes,
            **kit.logit_note(model, target),
            "variance_shown": float(coordinates.square().sum()) / total,
            "surrogate_of": basis,
            **surrogate.fidelity(said, wanted[held], logistic),
        }
        if own is not None:
            diagnostics["case_surrogate"] = float(
                surrogate.predict(terms.design(own), weights, logistic)[0]
            )
        cells = table.columns.decode(own_inputs) if own_inputs is not None else None
        return Map(
            dims=("row", "axis"),
            ids=data.get("ids"),
            target=target.record(),
            label=target.labels()[0][0],
            coordinates=coordinates,
            output=output,
            case_coordinates=place[0],
            case_output=float(own_output),
            case_inputs={}
            if cells is None
            else {str(k): v[0] for k, v in cells.to_dict("list").items()},
            trace=_trace(layer, x),
            logistic=logistic,
            terms=terms.names,
            slopes=terms.slopes(weights),
            steps=terms.steps,
            diagnostics=diagnostics,
        )

    def _case(self, data: gw.Data) -> gw.Data:
        case: Any = self.case
        if isinstance(case, numbers.Integral):
            if not -len(data) <= int(case) < len(data):
                raise gw.SettingsError(f"case={case} is no position among {len(data)} rows.")
            return data.take([int(case)])
        if hasattr(data.x, "columns") and (isinstance(case, dict) or hasattr(case, "to_frame")):
            import pandas as pd

            case = pd.DataFrame([case]).infer_objects()
        elif getattr(case, "ndim", None) == getattr(data.x, "ndim", 0) - 1:
            case = case[None]
        if len(row := gw.Data.of(case)) != 1:
            raise gw.SettingsError(f"case= takes one row, but was given {len(row)}.")
        return row

    def _sample(self, data: gw.Data) -> gw.Data:
        if len(data) < _FEWEST_ROWS:
            raise gw.DataError(
                f"A map needs {_FEWEST_ROWS} rows or more, but x has {len(data)}. Give the whole "
                "cohort, and name one row of it with case=."
            )
        rows = np.random.default_rng(self.seed).permutation(len(data))[: self.samples]
        return data.take(np.sort(rows))

    def _target(self, model: gw.Model, x: Any) -> gw.Target:
        target = gw.Target.resolve(model, gw.Data(x), self.target)
        if target.weights is not None or len(target.shape) > 1:
            raise gw.ModelError(
                "A map is coloured by a class's probability or by one value, but this output is "
                "an embedding or has several axes. Choose another with gw.wrap(model, outputs=...)."
            )
        return target


def _read(layer: Layer, data: gw.Data, target: gw.Target) -> tuple[Tensor, Tensor, Tensor | None]:
    """Give the rows' activations and outputs, and their cells if they are a table."""
    (body, head), column = layer.model.split(layer.site.layer), int(target.index)
    features, outputs, cells = [], [], []
    for batch in layer.model.batches(data):
        with torch.no_grad():
            state = body(batch.x)
        features.append(layer.vectors(batch, state.value))
        output = head.predict(state).double()
        output = output if target.spec.kind == "values" else target.spec.probabilities(output)
        outputs.append(output.reshape(len(batch), -1)[:, column].cpu())
        flat = isinstance(batch.x, Tensor) and batch.x.ndim == 2
        if flat and (batch.x.is_floating_point() or layer.model.columns):  # Not token ids.
            cells.append(batch.x.detach().cpu().double())
    return torch.cat(features), torch.cat(outputs), torch.cat(cells) if cells else None


def _principal_axes(centred: Tensor, seed: int) -> Tensor:
    """Give the (C, 2) principal axes: those of classical scaling, for Euclidean distances."""
    if centred.shape[1] <= _MOST_EXACT:
        axes = torch.linalg.eigh((centred.T @ centred).double())[1].flip(1).to(centred)
    else:
        with kit.seeded(seed):
            axes = torch.svd_lowrank(centred, min(16, len(centred)), niter=6)[2]
    axes = axes[:, :2] * axes[:, :2].take_along_dim(axes[:, :2].abs().argmax(0)[None], 0).sign()
    return torch.nn.functional.pad(axes, (0, 2 - axes.shape[1]))


def _concept_tables(data: gw.Data, case: gw.Data) -> tuple[Table, Table | None]:
    concepts = kit.Concepts.of(data.get("concepts"))
    levels = {label.name: label.levels for label in concepts.labels if label.kind == "categorical"}
    columns = gw.Columns(concepts.names, levels)
    own = Table(concepts.encode(case.get("concepts")), columns) if case.has("concepts") else None
    return Table(concepts.encode(data.get("concepts")), columns), own


def _trace(layer: Layer, x: Any) -> dict[str, Tensor]:
    """Read the case at up to eight layers that feed weights, and at the one that is mapped."""
    sites = {site.layer: site for site in (*kit.sites(layer.model, x, None), layer.site)}
    with torch.no_grad():
        return layer.model.tap(x, [*sites], lambda name, v: sites[name].read(x, v)[0].cpu())[1]
