"""What every model with correctable concepts tells about them."""

import abc
import itertools
from typing import Any, Protocol, Self

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork.kit._concepts import Concepts
from glasswork.kit._labels import Label

_BINS = 20


@gw.saveable("glasswork.histograms")
@attrs.frozen(eq=False)
class Histograms:
    """How a model's predicted concepts were distributed on its training rows, by target class.

    Attributes:
        classes: The target's classes. A continuous target is cut into thirds, and without a target
            there is the one class `"all"`.
        edges: (W, bins + 1) for the W columns of the output `concepts`.
        counts: (W, classes, bins).
    """

    classes: tuple[str, ...]
    edges: Tensor
    counts: Tensor

    @classmethod
    def of(
        cls,
        concepts: Concepts,
        values: Tensor,
        target: Label | None = None,
        codes: Tensor | None = None,
    ) -> Self:
        """Count (N, W) predicted values by the target's (N,) codes. The result is on the CPU."""
        values = values.detach().cpu().float()
        classes, groups = _groups(target, codes, len(values))
        free = [concepts.labels[owner].kind == "continuous" for owner in concepts.owners]
        continuous = torch.tensor(free, device="cpu")
        low, high = torch.where(continuous, values.amin(0), 0), values.amax(0)
        span = torch.where(continuous & (high > low), high - low, 1)
        known = ~groups.isnan()
        bins = ((values[known] - low) / span * _BINS).long().clamp(0, _BINS - 1)
        cells = (groups[known, None].long() * _BINS + bins).T
        counts = cells.new_zeros(concepts.width, len(classes) * _BINS)
        counts.scatter_add_(1, cells, torch.ones_like(cells))
        edges = low[:, None] + span[:, None] * torch.linspace(0, 1, _BINS + 1, device="cpu")
        return cls(classes, edges, counts.unflatten(1, (len(classes), _BINS)))


def _groups(
    target: Label | None, codes: Tensor | None, rows: int
) -> tuple[tuple[str, ...], Tensor]:
    if target is None or codes is None:
        return ("all",), torch.zeros(rows, device="cpu")
    codes = codes.cpu().double().reshape(-1)
    if target.classes:
        return target.classes, codes
    cuts = codes.nanquantile(codes.new_tensor([1 / 3, 2 / 3])).unique()
    shown = [f"{cut:.4g}" for cut in cuts.tolist()]
    between = [f"{low} to {high}" for low, high in itertools.pairwise(shown)]
    groups = torch.where(codes.isnan(), codes, torch.bucketize(codes, cuts))
    return (f"up to {shown[0]}", *between, f"above {shown[-1]}"), groups


@gw.saveable("glasswork.picture")
@attrs.frozen
class Picture:
    """The form of the images that a model was given as tensors of plain pixels.

    Attributes:
        shape: (channels, height, width).
        white: The value of a white pixel: 1 or 255.
    """

    shape: tuple[int, ...]
    white: float

    @classmethod
    def of(cls, rows: Any) -> Self | None:
        """Describe prepared rows, or give None unless they are grey or colour pixels."""
        if not isinstance(rows, Tensor) or rows.ndim != 4 or rows.shape[1] not in (1, 3):
            return None
        low, high = map(float, rows.aminmax()) if len(rows) else (0, 0)
        if -0.1 < low < high < 1.1:  # Resampling overshoots a little.
            return cls(tuple(rows.shape[1:]), 1.0)
        whole = 0 <= low < high and 32 < high <= 255 and not (rows % 1).any()
        return cls(tuple(rows.shape[1:]), 255.0) if whole else None


class Intervener(Protocol):
    """Interventions on some rows, for which all that precedes the concepts has been computed."""

    @property
    def concepts(self) -> Tensor:
        """The (N, W) output `concepts`."""

    def __call__(self, concepts: Any) -> Tensor:
        """Do what `intervene` does for these rows. `{}` gives the plain prediction."""


@attrs.frozen(eq=False, repr=False, slots=False, kw_only=True)
class ConceptModel(gw.Model, abc.ABC):
    """The base of a `gw.Intervenable` model, with the outputs `target` and `concepts`.

    Attributes:
        concepts: The concepts' names, kinds and levels, and the columns of the output `concepts`.
        label: The coding of the target, if the model has seen one.
        histograms: The output `concepts` on the training rows, by target class.
        pictures: The inputs that were plain pixels, by modality. None stands for all of `x`.
    """

    concepts: Concepts
    label: Label | None = None
    histograms: Histograms
    pictures: dict[str | None, Picture] = attrs.Factory(dict)

    @abc.abstractmethod
    def intervener(self, x: Any) -> Intervener:
        """Run the model up to its concepts on one batch, to intervene on it many times."""

    def corrections(self, data: gw.Data, concepts: Any) -> Tensor:
        """Read what `intervene` was given for these rows, as (N, W) values or NaN."""
        if hasattr(concepts, "columns") and not data.streamed and len(concepts) == len(data):
            data.replace(concepts=concepts)  # Refuses a frame whose index is in another order.
        return self.concepts.parse(concepts, len(data))

    def intervene(self, x: Any, concepts: Any) -> Tensor:
        """Return the output `target`, had the concepts been as given.

        `concepts` maps names to one value, or to one for each row. Or it is an (N, K) array. None
        and NaN leave a concept alone, and a binary concept may be set to a probability.
        """
        data, model = gw.Data.of(x), self.isolated()
        values, parts, start = self.corrections(data, concepts), [], 0
        with torch.no_grad():
            for batch in model.batches(data):
                rows = slice(start, start := start + len(batch))
                parts.append(model.intervener(batch.x)(values[rows]))
        return torch.cat(parts)
