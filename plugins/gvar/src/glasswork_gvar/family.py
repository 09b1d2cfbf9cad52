"""The settings of `gw.fit("gvar", ...)`."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs
import torch
from torch import nn

import glasswork as gw
from glasswork_gvar.model import GVARModel

MOST_LAGS = 200


@attrs.frozen(kw_only=True, eq=False)
class GVAR(gw.Family):
    """A vector autoregression whose coefficients a network sets at each step.

    After Marcinkevičs and Vogt, "Interpretable Models for Granger Causality Using Self-explaining
    Neural Networks" (ICLR 2021). Lags and penalties that are left as None are chosen from the data.
    """

    name: ClassVar[str] = "gvar"

    lags: int | None = gw.setting(
        None, "How many past steps a forecast uses.", at_least=1, at_most=MOST_LAGS
    )
    max_lags: int = gw.setting(
        10, "The most lags that are tried when lags is None.", at_least=1, at_most=MOST_LAGS
    )
    sparsity: float | None = gw.setting(
        None, "How strongly coefficients are pulled to 0. Useful from 0.3 to 7.", at_least=0
    )
    smoothness: float | None = gw.setting(
        None, "How strongly coefficients are kept from changing. Useful up to 3.", at_least=0
    )
    groups: Mapping[str, Sequence[str | int]] | None = gw.setting(
        None, "Variables that are kept or dropped together, as {group: [columns]}."
    )
    network: nn.Module | None = gw.setting(
        None, "Your own coefficient network, giving variables² numbers a step. A copy is trained."
    )
    hidden: int = gw.setting(
        6, "Hidden units for each variable, in the built-in network.", at_least=1, at_most=1024
    )
    steps: int | None = gw.setting(
        None, "Gradient steps of one fit: 150, or 300 with your own network.", at_least=1
    )
    learning_rate: float | None = gw.setting(
        None, "Adam's starting rate: 0.04, or 0.005 with your own network.", above=0
    )
    batch_size: int = gw.setting(512, "Windows in one gradient step.", at_least=2)
    seed: int = gw.setting(0, "Seeds the weights, batches and held-out runs.", at_least=0)

    def fit(self, data: gw.Data, device: torch.device) -> GVARModel:
        """Fit to one series or many runs."""
        from glasswork_gvar import fitting, series

        known = series.read(data)
        given = data.validation
        extra = None if given is None else series.read(given, gw.Columns(known.names))
        return fitting.fit(self, known, extra, device)
