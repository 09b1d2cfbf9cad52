"""SimplEx's integrated Jacobian projections.

A member's projection is the integrated gradient of `v . g(x)`, where g gives the latent vector and
v is the mixture less the baseline's vector, over its squared length. No Jacobian is formed.
"""

from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_cases.examples import Examples

_TOLERANCE = 0.005


def _start(model: gw.Model, members: gw.Data, baseline: Any) -> Any:
    """Give the baseline of prepared members, as the model's input."""
    inputs = kit.Inputs.choose(model, members.x, None)
    starts = inputs.baselines(baseline, members, background=True)
    if any(start.shape[1] > 1 for start in starts):
        raise gw.SettingsError("baseline= must be a number or one row.")
    return inputs.swapped(
        [s[:, 0].expand_as(t) for s, t in zip(starts, inputs.tensors, strict=True)]
    )


def project(
    body: gw.Model,
    corpus: gw.Data,
    found: Examples,
    mixtures: Tensor,
    data: gw.Data,
    baseline: Any,
    steps: int | None,
) -> list[kit.Attribution]:
    """Give for each row the weighted projections of its members, which add up to 1."""
    used = found.members >= 0
    owners, weights = used.nonzero()[:, 0].to(mixtures.device), found.scores[used].to(mixtures)

    def pairs() -> Iterator[tuple[slice, gw.Data]]:
        end = 0
        for batch in body.batches(corpus.take(found.members[used])):
            yield slice(end, end := end + len(batch)), batch

    # A text's baseline has its own length, so the baselines' vectors are mixed as the members' are.
    shifts = mixtures.clone()
    for some, batch in pairs():
        starts = body.predict(_start(body, batch, baseline))
        shifts.index_add_(0, owners[some], weights[some, None] * starts, alpha=-1)
    lengths = shifts.norm(dim=1, keepdim=True)
    if (level := ~(lengths[:, 0] > 1e-5 * mixtures.norm(dim=1))).any():
        raise gw.DataError(
            f"The mixtures of rows {gw.listing(data.get('ids')[level.cpu().numpy()])} have the "
            "baseline's latent vector, so there is no shift to share out. Give another baseline=."
        )
    directions, parts = shifts / lengths.square(), []
    for some, batch in pairs():
        along = weights[some, None] * directions[owners[some]]
        explainer = gw.explainer(
            "integrated_gradients",
            target=gw.Target.weighted(along, "projection"),
            baseline=baseline,
            steps=steps,
            tolerance=_TOLERANCE,
        )
        try:
            parts.append(attrs.evolve(explainer.explain(body, batch), ids=batch.get("ids")))
        except gw.ModelError as error:
            raise gw.ModelError(
                "projections=True needs gradients in the inputs. Categories and tokens have them "
                "through a table encoder or an embedding, but not through scikit-learn. "
                f"Integrated gradients said: {error}"
            ) from error
    joined: Any = parts[0].concat(parts)
    numbered = torch.arange(len(owners), device="cpu")
    return [joined.take(own) for own in numbered.split(used.sum(1).tolist())]
