"""The first layer of a fitted model, which defines its features."""

from typing import Any, TypeVar

import attrs
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit

A = TypeVar("A", bound=kit.Attribution)


@gw.saveable("masks.encoder")
class Encoder(nn.Module):
    """Maps inputs to (N, width) standardised numbers, each of which belongs to one feature.

    A feature is a column of a table, an entry of an array, or a channel of a backbone.
    """

    def __init__(
        self, features: nn.Module, table: kit.TableEncoder, shape: tuple[int, ...]
    ) -> None:
        super().__init__()
        self.features, self.table, self.shape = features, table, shape

    @property
    def owners(self) -> Tensor:
        """The feature of each output."""
        return self.table.expand.owners

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the features."""
        return self.table.columns.names

    def forward(self, x: Any) -> Tensor:
        """Encode prepared inputs."""
        if not isinstance(self.features, kit.Features) and x.shape[1:] != self.shape:
            raise gw.DataError(
                f"The model takes rows of shape {self.shape}, but x has shape {tuple(x.shape)}."
            )
        encoded: Tensor = self.table(self.features(x))
        return encoded

    def result(
        self,
        cls: type[A],
        model: gw.Model,
        data: gw.Data,
        target: gw.Target,
        values: Tensor,
        diagnostics: dict[str, Any],
        names: tuple[str, ...] | None = None,
    ) -> A:
        """Make a result from (N, K) values: for the input's parts, its units, or other `names`."""
        if names is None and not isinstance(self.features, kit.Features):
            return cls.of(model, data, target, values.view(-1, *self.shape), **diagnostics)
        result = cls.of(model, data, target, values, inputs=values, **diagnostics)
        return attrs.evolve(result, inputs=None, columns=gw.Columns(names or self.names))
