"""The known cases that rows are explained by."""

from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_cases.examples import Examples
from glasswork_cases.ranking import lowest
from glasswork_cases.space import Space

_PAIRS = 2**23  # The most numbers in a block of rows by members.


def blocks(rows: int, width: int) -> Iterator[slice]:
    """Slice the rows so that a block with `width` numbers for each is of bounded size."""
    step = 1 << max((_PAIRS // width).bit_length() - 1, 0)  # Powers of two multiply fastest.
    return (slice(start, start + step) for start in range(0, rows, step))


def classes_of(y: Any, model: gw.Model, width: int, positive: Any) -> kit.Label:
    """Code `y` as the classes of an output with `width` columns."""
    try:
        return kit.Label.for_model(y, model, width, positive=positive)
    except gw.DataError as error:
        if width > 1 or kit.Label.of(y).kind != "continuous":
            raise
        raise gw.DataError(
            f"{error} If the model is a regression, say so with gw.wrap(model, kind='values')."
        ) from error


def _subjects(rows: gw.Data, what: str) -> list[str]:
    if not rows.has("subject"):
        raise gw.DataError(f"other_subjects needs gw.Data(x, subject=...) for {what}.")
    return kit.subject_keys(rows)


class Roster:
    """Who the members of a corpus are, noted as their batches go by."""

    def __init__(self, other_subjects: bool) -> None:
        self.ids: list[Any] = []
        self._subjects: list[int] | None = [] if other_subjects else None
        self._codes: dict[str, int] = {}

    def note(self, batch: gw.Data) -> None:
        """Add the next members."""
        self.ids += batch.get("ids").tolist()
        if self._subjects is not None:
            codes = self._codes
            self._subjects += [
                codes.setdefault(key, len(codes)) for key in _subjects(batch, "the corpus")
            ]

    def barred(
        self, rows: gw.Data, device: torch.device, members: slice = slice(None)
    ) -> Callable[[slice], Tensor | None]:
        """Give a function that marks, for some of these rows, the members of the same subject."""
        if self._subjects is None:
            return lambda _: None
        own = [self._codes.get(key, -1) for key in _subjects(rows, "the explained rows")]
        theirs, ours = (
            torch.tensor(codes, device=device) for codes in (self._subjects[members], own)
        )
        return lambda some: (theirs[:, None] == ours[some]).T  # Laid out as `cheapest` reads it.

    def examples(self, members: Tensor, scores: Tensor, measure: str, **fields: Any) -> Examples:
        """Make the result. It names only the members that were chosen."""
        return Examples(
            members=members.cpu(),
            member_ids=[[self.ids[m] for m in row if m >= 0] for row in members.tolist()],
            scores=scores.cpu(),
            measure=measure,
            corpus_size=len(self.ids),
            dims=("row", "member"),
            **gw.tree.apply(lambda tensor: tensor.cpu(), fields),
        )


class Embedded:
    """The latent vectors of a corpus.

    Attributes:
        latents: (C, H), less their mean, which keeps distances from a matrix product accurate.
        norms: Their squared lengths.
        spread: Their root mean square length.
        noted: What `note(batch, output)` gave for each member, if it was given.
    """

    def __init__(
        self,
        space: Space,
        rows: gw.Data,
        roster: Roster,
        note: Callable[[gw.Data, Tensor], Tensor] | None = None,
    ) -> None:
        self.space, self.roster = space, roster
        latents, noted = None, []
        with gw.progress("corpus", rows.size) as advance:
            for batch in space.vectors.body.batches(rows):
                if note is None:
                    vectors = space.vectors.body.predict(batch.x)
                else:
                    vectors, output = space.vectors.read(batch.x)
                    noted.append(note(batch, output))
                if latents is None:
                    latents = vectors.new_empty(rows.size or len(vectors), vectors.shape[1])
                kit.require_finite(vectors, batch, "The activations of the corpus members")
                kit.require_width(vectors, latents.shape[1])
                start = len(roster.ids)
                roster.note(batch)
                if len(roster.ids) > len(latents):  # A loader of unknown length.
                    latents.resize_(2 * len(roster.ids), latents.shape[1])
                latents[start : len(roster.ids)] = vectors
                advance(len(batch))
        assert latents is not None
        self.latents = latents[: len(roster.ids)]
        self.noted = torch.cat(noted) if noted else latents.new_empty(0)
        self.centre = self.latents.mean(0)
        self.norms = torch.linalg.vector_norm(self.latents.sub_(self.centre), dim=1).square()
        self.spread = float(self.norms.mean().sqrt()) or 1.0

    def place(self, vectors: Tensor, rows: gw.Data) -> Tensor:
        """Give other rows' vectors in the coordinates of `latents`."""
        kit.require_finite(vectors, rows, "The activations of rows")
        return kit.require_width(vectors, len(self.centre)) - self.centre

    def cheapest(
        self, slopes: Tensor, curvatures: Tensor, count: int, barred: Tensor | None
    ) -> Tensor:
        """For each row, list the members h by rising `slope . h + curvature * |h|^2`.

        Gives (n, count) positions, with -1 where only barred members are left.
        """
        prices = kit.linear(self.latents, slopes).addcmul_(self.norms[:, None], curvatures)
        if barred is not None:
            prices.masked_fill_(barred.T, torch.inf)
        values, members = lowest(prices, count)
        return members.masked_fill_(values.isinf(), -1)


@attrs.frozen(kw_only=True, eq=False, slots=False)
class WithCorpus(gw.Explainer):
    """An explainer that answers with members of a corpus."""

    # As a Data it is described in the provenance. A short list of texts would be copied there.
    corpus: gw.Data = gw.setting(
        attrs.NOTHING, "The known cases, such as the training rows.", converter=gw.Data.of
    )
    other_subjects: bool = gw.setting(False, "Leave out the members with the row's own subject.")


@attrs.frozen(kw_only=True, eq=False, slots=False)
class Latent(gw.Explainer):
    """An explainer that compares cases by their activations."""

    layer: str | None = gw.setting(
        None,
        "Where cases are compared. By default an encoder's output, or else the input of the last "
        "linear layer on each path.",
    )
    pool: bool = gw.setting(
        True, "Average feature maps and tokens over their positions. Otherwise they are flattened."
    )

    def space(self, model: gw.Model, rows: gw.Data) -> Space:
        """Find where the model is read."""
        return Space.of(model, model.prepare(next(rows.batches(1)).x), self.layer, self.pool)
