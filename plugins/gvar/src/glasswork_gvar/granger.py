"""The settings of `gw.explain("granger", ...)`, and the linear baseline."""

from typing import Any, ClassVar, Literal

import attrs

import glasswork as gw
from glasswork_gvar.family import MOST_LAGS
from glasswork_gvar.results import GrangerGraph


@attrs.frozen(kw_only=True, eq=False)
class Granger(gw.Explainer):
    """The Granger-causal graph of a forecaster that maps (N, lags, variables) to the next step.

    An edge's strength is the mean absolute derivative of the effect's forecast by the cause, in
    standard deviations. By default an edge is drawn only if a test on the series confirms it.
    """

    name: ClassVar[str] = "granger"
    rowwise: ClassVar[bool] = False
    tabular: ClassVar[bool] = False

    lags: int | None = gw.setting(
        None, "The length of the forecaster's window. A GVAR knows its own.",
        at_least=1, at_most=MOST_LAGS,
    )  # fmt: skip
    threshold: Literal["test", "forward_backward"] | float = gw.setting(
        "test", "How edges are chosen: by tests, by Algorithm 1, or from a strength up.", at_least=0
    )
    confidence: float = gw.setting(
        0.95, "One minus the highest false discovery rate of the tests.", at_least=0.5, below=1
    )
    backward: gw.Model | Any = gw.setting(
        None, "For forward_backward: your forecaster, trained on the reversed series."
    )
    seed: int = gw.setting(0, "Seeds the halves on which stability is measured.", at_least=0)

    def explain(self, model: gw.Model, data: gw.Data) -> GrangerGraph:
        """Infer the graph from one series or many runs."""
        from glasswork_gvar import inference

        return inference.of_forecaster(self, model, data)


def var_test(series: Any, *, lags: int | None = None, confidence: float = 0.95) -> GrangerGraph:
    """Infer the graph by F-tests on a linear vector autoregression, the classical baseline.

    Args:
        series: Whatever `gw.fit("gvar", series)` takes.
        lags: The order. By default Akaike's information criterion chooses up to 10.
        confidence: One minus the false discovery rate of the Benjamini-Hochberg procedure.
    """
    from glasswork_gvar import inference

    return inference.of_var(Granger(lags=lags, confidence=confidence), series)
