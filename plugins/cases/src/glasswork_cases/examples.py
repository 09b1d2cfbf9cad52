"""The result of the methods that answer with members of a corpus."""

import functools
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from torch import Tensor

import glasswork as gw
from glasswork import kit

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@gw.saveable("cases.examples")
@attrs.frozen(kw_only=True, eq=False, repr=False, slots=False)
class Examples(gw.Explanation):
    """For each row, some members of a corpus. Only `projections` holds any member's inputs.

    Attributes:
        members: (N, K) positions in the corpus, by falling score, filled up with -1.
        member_ids: For each row, the ids of its members.
        scores: (N, K) weights or influences, filled up with 0.
        measure: What the scores are.
        corpus_size: The number of members in the whole corpus.
        distances: (N, K) latent distances from the row, filled up with NaN.
        projections: For each row, an attribution with a row for each of its members.
    """

    members: Tensor
    member_ids: list[list[Any]]
    scores: Tensor
    measure: str
    corpus_size: int
    distances: Tensor | None = None
    projections: list[kit.Attribution] | None = None

    @functools.cached_property
    def weights(self) -> Tensor:
        """The scores as (rows, corpus members), with 0 for the others. It is made on first use."""
        dense = self.scores.new_zeros(len(self.scores), self.corpus_size)
        return dense.scatter_add_(1, self.members.clamp(min=0), self.scores)

    def to_frame(self) -> "pd.DataFrame":
        """Return a line for each row and each of its members."""
        import pandas as pd

        used = self.members >= 0
        rows, ranks = used.nonzero().numpy().T
        columns = {
            "member": [name for names in self.member_ids for name in names],
            "position": self.members[used].numpy(),
            self.measure: self.scores[used].numpy(),
        }
        if self.distances is not None:
            columns["distance"] = self.distances[used].numpy()
        ids = np.arange(len(used)) if self.ids is None else self.ids
        index = pd.MultiIndex.from_arrays([ids[rows], ranks], names=["row", "rank"])
        return pd.DataFrame(columns, index)

    def draw(
        self,
        figure: "Figure",
        row: int | None = None,
        *,
        corpus: Any = None,
        data: Any = None,
        top: int = 6,
    ) -> None:
        """Draw the members' scores, or the members themselves.

        Args:
            figure: An empty figure.
            row: The position of one row to show. By default the first few.
            corpus: The corpus, to show one row's members as pictures, texts or a table.
            data: The explained rows, to show that row beside its members.
            top: The most members to show.
        """
        from glasswork_cases.plot import examples

        examples(self, figure, row, corpus, data, top)
