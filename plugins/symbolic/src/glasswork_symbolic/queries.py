"""Asking a model about the user's rows, and about points between them."""

from typing import Any, Self

import attrs
import numpy as np
import torch
from torch import Tensor

import glasswork as gw
from glasswork import kit
from glasswork_symbolic.calculus import Array

FEWEST_ROWS, MOST_VARIABLES = 20, 1000
_MOST_SCORED, _PROBED = 5000, 128


@attrs.frozen(eq=False)
class Rows:
    """Rows as an (N, columns) matrix of doubles, with the model's answer to each."""

    matrix: Tensor
    answers: Array


@attrs.frozen(eq=False, kw_only=True)
class Queries:
    """One number of a model's output, on rows to fit to, to choose by and to score on.

    Attributes:
        influence: For each column, how much the answers change when it is shuffled.
        target: The one target of all rows.
        every: All of the user's own rows that were asked about, with the held-out ones last.
    """

    columns: gw.Columns
    target: gw.Target
    fitting: Rows
    choosing: Rows
    held_out: Rows
    every: Rows
    influence: Array

    @classmethod
    def of(cls, model: gw.Model, data: gw.Data, target: Any, samples: int, seed: int) -> Self:
        """Split the rows, keeping each subject together, and query the model."""
        rng = np.random.default_rng(seed)
        parts = _split(model, data, samples, rng)
        like = parts[0].x
        columns = model.columns or kit.TableEncoder.columns_of(_matrix(like))
        resolved = _one_target(model, parts[0], target)

        def ask(matrix: Tensor) -> Array:
            output = model.predict(matrix.to(like).reshape(-1, *like.shape[1:]))
            rows = output.new_zeros(len(output), dtype=torch.long)
            answers: Array = resolved.score(output, rows)[:, 0].cpu().double().numpy()
            return answers

        real = [Rows(_matrix(part.x), ask(_matrix(part.x))) for part in parts]
        for part, rows in zip(parts, real, strict=True):
            if (bad := ~np.isfinite(rows.answers) | rows.matrix.isinf().any(1).numpy()).any():
                raise gw.DataError(
                    f"Rows {gw.listing(part.get('ids')[bad])} are infinite, or the model's output "
                    "for them is not finite. Look there for missing values, or leave them out."
                )

        def topped_up(rows: Rows, count: int) -> Rows:
            if len(rows.matrix) >= count:
                return rows
            more = _matrix(_between(rows.matrix, count - len(rows.matrix), rng).to(like))
            finite = np.isfinite(answers := ask(more))
            return Rows(
                torch.cat([rows.matrix, more[finite]]), np.r_[rows.answers, answers[finite]]
            )

        fitting = topped_up(real[0], samples)
        probed, influence = fitting.matrix[:_PROBED], np.zeros(len(columns.names))
        for start in range(0, len(influence), 32):
            copies = probed.repeat(min(32, len(influence) - start), 1, 1)
            for column, copy in enumerate(copies, start):
                copy[:, column] = probed[:, column].roll(1)
            change = ask(copies.flatten(0, 1)).reshape(len(copies), -1) - fitting.answers[:_PROBED]
            influence[start : start + 32] = np.square(
                np.where(np.isfinite(change), change, 0)
            ).mean(1)
        return cls(
            columns=columns,
            target=resolved,
            fitting=fitting,
            choosing=topped_up(real[1], samples // 4),
            held_out=real[2],
            every=Rows(torch.cat([r.matrix for r in real]), np.hstack([r.answers for r in real])),
            influence=influence,
        )


def _matrix(x: Tensor) -> Tensor:
    return x.detach().cpu().double().reshape(len(x), -1)


def _prepared(model: gw.Model, data: gw.Data) -> gw.Data:
    """Read rows into memory, as the model takes them."""
    batches = []
    for batch in model.batches(data):
        x = batch.x
        if not isinstance(x, Tensor) or x.ndim > 2 or model.reader is not None:
            what = f"has shape {(*x.shape,)}" if isinstance(x, Tensor) else "has several parts"
            raise gw.DataError(
                f"A formula needs a table of rows and columns, but a batch of x {what}. For images "
                "or texts, explain a head that reads concepts or features."
            )
        if x[0].numel() > MOST_VARIABLES:
            raise gw.DataError(f"x has {x[0].numel()} columns; the limit is {MOST_VARIABLES}.")
        batches.append(batch)
    subject = data.subjects() if data.has("subject") else None
    ids = np.concatenate([batch.get("ids") for batch in batches])
    return gw.Data(torch.cat([batch.x for batch in batches]), ids=ids, subject=subject)


def _split(model: gw.Model, data: gw.Data, samples: int, rng: np.random.Generator) -> list[gw.Data]:
    """Give shuffled, prepared rows to fit to, to choose by and to score on."""
    data = data if data.size else _prepared(model, data)
    if len(data) < FEWEST_ROWS:
        _prepared(model, data)
        raise gw.DataError(
            f"A formula needs at least {FEWEST_ROWS} rows that show where the model is used, but x "
            f"has {len(data)}. Pass the training rows; result.importance(x) then explains any row."
        )
    seed = int(rng.integers(2**31))
    known, held_out = data.hold_out(0.2, seed=seed)
    if known.has("subject") and known.subjects().max() == 0:
        known = gw.Data(known.x, ids=known.ids, fields=known.fields)
    # Rows that the fit has no use for show where a formula fails, as at a rare 0 in a logarithm.
    spare = 0 if known.has("subject") else 1 - samples / len(known)
    parts = (*known.hold_out(max(spare, 0.15), seed=seed), held_out)
    return [
        _prepared(model, part.take(rng.permutation(len(part))[:most]))
        for part, most in zip(parts, (samples, _MOST_SCORED, _MOST_SCORED), strict=True)
    ]


def _one_target(model: gw.Model, data: gw.Data, given: Any) -> gw.Target:
    """Resolve the target, as one and the same for every row."""
    if isinstance(given, list) or getattr(given, "ndim", 0) > 0:
        raise gw.SettingsError("A formula mimics one output for all rows. Give target= one class.")
    target = gw.Target.resolve(model, data, given)
    if target.weights is not None:
        raise gw.SettingsError("This output is an embedding. Choose one entry of it with target=.")
    index = target.index.mode(0, keepdim=True).values
    if target.shape == (2,) and (given is None or isinstance(given, gw.Model)):
        index = torch.ones_like(index)
    return attrs.evolve(target, index=index)


def _between(matrix: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Draw points between pairs of rows. Whole numbers and gaps come from one row of the pair."""
    rows = matrix.numpy()
    one, other = rows[rng.integers(len(rows), size=(2, count))]
    share = rng.random(one.shape)
    whole = (np.nan_to_num(rows) % 1 == 0).all(0) | np.isnan(one + other)
    return torch.from_numpy(
        np.where(whole, np.where(share < 0.5, one, other), one + share * (other - one))
    )
