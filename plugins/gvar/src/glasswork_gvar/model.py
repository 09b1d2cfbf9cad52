"""A fitted GVAR."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork_gvar.network import Forecaster
from glasswork_gvar.results import Coefficients

if TYPE_CHECKING:
    import pandas as pd

    from glasswork_gvar.series import Rows, Series

_MOST_COEFFICIENTS, _ELEMENTS_A_PASS = 500_000_000, 4_000_000


@gw.saveable("gvar.model")
@attrs.frozen(eq=False, repr=False, slots=False, kw_only=True)
class GVARModel(gw.Model):
    """A forecaster. `predict` maps windows (N, lags, variables), oldest step first, to the next.

    Attributes:
        groups: The members of each group of variables.
    """

    module: Forecaster = attrs.field(kw_only=False)
    groups: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict)

    @property
    def lags(self) -> int:
        """How many past steps a forecast uses."""
        return self.module.lags

    @torch.no_grad()
    def fitted(self, series: Any) -> "pd.DataFrame":
        """Forecast each step of a series from the window before it, where that is complete."""
        import pandas as pd

        read, module = self._read(series), self.isolated().module
        rows = read.targets(self.lags, least=1)
        values = torch.cat([module(window).cpu() for window in self._windows(read, rows)])
        return pd.DataFrame(values.numpy(), read.index[rows], list(read.names))

    @torch.no_grad()
    def forecast(self, series: Any, steps: int = 1) -> "pd.DataFrame":
        """Continue each run past its last complete row, feeding each forecast back in."""
        import pandas as pd

        if not isinstance(steps, int | np.integer) or steps < 1:
            raise gw.SettingsError(f"steps must be a whole number from 1, not {steps!r}.")
        read, module = self._read(series), self.isolated().module
        last = np.flatnonzero(np.r_[np.diff(read.run) > 0, True])
        runs = read.index.get_level_values(0)[last] if read.index.nlevels > 1 else None
        if (short := np.flatnonzero(read.depth[last] < self.lags - 1)).size:
            which = "The series" if runs is None else f"Run {runs[short[0]]}"
            raise gw.DataError(f"{which} must end in {self.lags} consecutive, complete steps.")
        window, ahead = torch.cat(list(self._windows(read, last + 1))), []
        for _ in range(steps):
            ahead.append(module(window))
            window = torch.cat([window[:, 1:], ahead[-1][:, None]], 1)
        index: Any = pd.RangeIndex(1, steps + 1, name="step")
        index = index if runs is None else pd.MultiIndex.from_product([runs, index])
        values = torch.stack(ahead, 1).flatten(0, 1).cpu().numpy()
        return pd.DataFrame(values, index, list(read.names))

    @torch.no_grad()
    def coefficients(self, series: Any, effects: Sequence[str] | None = None) -> Coefficients:
        """Give the generalised coefficients at each step, for all effects or those named."""
        read, module = self._read(series), self.isolated().module
        rows = read.targets(self.lags, least=1)
        effects = (effects,) if isinstance(effects, str) else tuple(effects or read.names)
        for name in effects:
            if name not in read.names:
                raise gw.SettingsError(gw.unknown("variable", name, read.names))
        shape = (len(rows), self.lags, len(read.names), len(effects))
        if np.prod(shape) > _MOST_COEFFICIENTS:
            raise gw.DataError(
                f"That is {np.prod(shape):,} coefficients; the limit is {_MOST_COEFFICIENTS:,}. "
                "Pass a part of the series, or name some effects=."
            )
        wanted = [read.names.index(name) for name in effects]
        values, start = np.empty(shape, np.float32), 0
        for window in self._windows(read, rows):
            part = module.network.coefficients(module.standardise(window))[..., wanted].flip(1)
            values[start : (start := start + len(part))] = part.cpu().float().numpy()
        index = read.index[rows]
        return Coefficients(
            values=values,
            causes=read.names,
            effects=effects,
            ids=index.get_level_values(-1).to_numpy(),
            runs=index.get_level_values(0).to_numpy() if index.nlevels > 1 else None,
        )

    def _read(self, series: Any) -> "Series":
        from glasswork_gvar.series import read

        return read(series, self.columns)

    def _windows(self, series: "Series", rows: "Rows") -> Iterator[Tensor]:
        from glasswork_gvar.series import windows

        size = min(max(_ELEMENTS_A_PASS // (self.lags * len(series.names) ** 2), 1), 4096)
        for start in range(0, len(rows), size):
            part = windows(series.values, rows[start : start + size], self.lags)
            yield torch.as_tensor(part, device=self.device)
