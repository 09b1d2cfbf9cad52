"""The rows of a fit, read once: encoded inputs, and labels or a fixed model's outputs."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit
from glasswork_masks.encoder import Encoder

_WIDEST, _LEAST_STEPS, _LEAST_SPREAD = 20_000, 32, 1e-4


@attrs.frozen(eq=False)
class Part:
    """Some rows: (N, width) encoded inputs, what to predict as `kit.Concepts` values, and ids."""

    z: Tensor
    y: Tensor
    ids: NDArray[Any]


@attrs.frozen(eq=False)
class Rows:
    """What a network learns from.

    Attributes:
        front: Reads inputs as the fitted model will.
        encoder: The fitted model's first layer, which it holds as `encoder`.
        targets: The coding of what is predicted.
        output: Describes the prediction.
        train: The training rows.
        held: The held-out rows.
    """

    front: gw.Model
    encoder: Encoder
    targets: kit.Concepts
    output: gw.Output
    train: Part
    held: Part

    def loss(self, raw: Tensor, wanted: Tensor) -> Tensor:
        """Give the cross-entropy, or half the squared standardised error, of each row."""
        losses = self.targets.loss(raw, wanted)
        return losses.mean(-1) if losses.shape[-1] > 1 else losses.squeeze(-1)

    def batches(self, size: int | None) -> Callable[[], Iterator[Tensor]]:
        """Make the batches of an epoch, which passes over few rows several times."""
        count = len(self.train.z)
        size = size or min(max(count // _LEAST_STEPS, 64), 1024)
        once = kit.minibatches(count, size, self.train.z.device)
        passes = math.ceil(_LEAST_STEPS / math.ceil(count / size))
        return lambda: (batch for _ in range(passes) for batch in once())

    def scores(self, raw: Tensor) -> dict[str, float]:
        """Score raw predictions for the held-out rows. Soft labels are rounded."""
        found = self.targets.probabilities(raw)
        kind, y = self.targets.kinds[0], self.held.y
        codes = y.argmax(1, True) if kind == "categorical" else y.round() if kind == "binary" else y
        each = kit.concept_scores(self.targets, found, codes).values()
        names = ("rmse", "r2") if kind == "continuous" else ("auroc", "aupr", "brier")
        return {name: sum(scores[name] for scores in each) / len(each) for name in names}

    def model(self, network: nn.Module, report: gw.Explanation, *outputs: str) -> gw.Model:
        """Wrap a network that returns `target` and these further outputs."""
        named = {"target": self.output, **{name: gw.Output(name, "values") for name in outputs}}
        hints = self.front.hints
        if len(self.encoder.shape) == 1 and not isinstance(self.encoder.features, kit.Features):
            hints = self.encoder.table.hints("encoder.table")
        return self.front.replace(module=network, outputs=named, hints=hints, report=report)


@attrs.frozen(eq=False)
class Source:
    """Where features come from, and targets if not from `y`.

    Attributes:
        front: Prepares inputs.
        features: The backbone, if there is one.
        teacher: A fixed model whose outputs are the targets.
    """

    front: gw.Model
    features: kit.Features | None
    teacher: gw.Model | None

    @classmethod
    def of(
        cls, data: gw.Data, backbone: Any, layer: str | None, teacher: Any, device: torch.device
    ) -> "Source":
        """Cut the backbone, or else a fixed model, at `layer`."""
        teacher = None if teacher is None else gw.wrap(teacher).isolated()
        if backbone is None and layer is not None and (backbone := teacher) is None:
            raise gw.SettingsError(f"layer={layer!r} needs a backbone= to cut.")
        if backbone is not None:
            features = kit.Features.of(backbone, data, layer=layer, device=device)
            return cls(features.model("encoder.features"), features, teacher)
        x = next(data.batches(1)).x if data.streamed else data.x
        columns = teacher and teacher.columns
        columns = columns or (kit.TableEncoder.columns_of(x) if hasattr(x, "columns") else None)
        return cls(gw.Model(nn.Identity(), columns=columns), None, teacher)

    def _table(self, batch: gw.Data) -> Tensor:
        advice = "Give a backbone=, or for a fixed model a layer=, whose channels are the features."
        first = batch.x[0] if isinstance(batch.x, list) else None
        x = None if hasattr(first, "split") else self.front.prepare(batch.x)  # Text or PIL image.
        if not isinstance(x, Tensor):
            raise gw.DataError(f"x must be one table or array. {advice}")
        if x.ndim < 2:
            raise gw.DataError("x has one number a row. For a single feature, pass x[:, None].")
        if x[0].numel() > _WIDEST:
            raise gw.DataError(f"A row has {x[0].numel()} numbers; the most is {_WIDEST}. {advice}")
        return x.detach()

    @torch.no_grad()
    def read(self, data: gw.Data) -> gw.Data:
        """Read the features and targets in one pass, since a loader may shuffle."""
        front, parts = self.front.isolated(), list[dict[str, Any]]()
        fields = ["ids", *(name for name in ("y", "subject") if data.has(name))]
        for batch in data.batches(256 if data.streamed else len(data)):
            part = {name: batch.get(name) for name in fields}
            part["x"] = front.predict(batch.x) if self.features else self._table(batch)
            if self.teacher is not None:
                part["y"] = self.teacher.predict(batch.x).float()
            parts.append(gw.tree.apply(Tensor.cpu, part))
        if len(parts) > 1:
            parts = [{name: np.concatenate([part[name] for part in parts]) for name in parts[0]}]
        read = gw.Data(**parts[0])
        x = torch.as_tensor(read.x, device="cpu")
        if len(wrong := (x.isinf() | (x.isnan() & bool(self.features))).nonzero()):
            row, column = wrong[0, :2].tolist()
            name = (
                repr(front.columns.names[column]) if front.columns and not self.features else column
            )
            raise gw.DataError(f"Feature {name} is not finite in row {read.ids[row]}.")
        return read.replace(x=x)


def _imitated(teacher: gw.Model, y: Tensor) -> tuple[kit.Concepts, gw.Output, Tensor]:
    """Code a fixed model's outputs as targets."""
    spec, y = teacher.spec, y[:, None] if y.ndim == 1 else y
    if y.ndim > 2:
        raise gw.ModelError(
            f"The model gives {tuple(y.shape[1:])} numbers a row, but INVASE needs one vector. For "
            "an output at every step of a series, use dynamask."
        )
    if not y.isfinite().all():
        raise gw.DataError(
            "The model's output is not finite for some rows. Look for missing values."
        )
    if spec.kind in ("values", "embedding"):
        labels = [kit.Label.of(c, f"y{i}", kind="continuous") for i, c in enumerate(y.T)]
        return kit.Concepts(tuple(labels)), gw.Output("target", spec.kind, None, spec.classes), y
    width, chances = y.shape[1], spec.probabilities(y)[:, -y.shape[1] :]
    if len(y) > 1 and chances.std(0).max() < _LEAST_SPREAD:
        raise gw.ModelError(
            "The model gives every row the same probabilities, so there is nothing to imitate. If "
            "it is a regression, say gw.wrap(model, kind='values')."
        )
    labels = [kit.Label("y", "categorical", tuple(range(width)))]
    if width == 1 or spec.multilabel:
        labels = [kit.Label(f"y{i}", "binary", (0, 1)) for i in range(width)]
    output = gw.Output("target", "logits", spec.multilabel, spec.classes)
    return kit.Concepts(tuple(labels)), output, chances


def _labelled(
    sides: list[gw.Data], kind: str | None, positive: Any, columns: gw.Columns | None
) -> tuple[kit.Concepts, gw.Output, Tensor]:
    """Code the labels. With `columns`, refuse a table that gives them away."""
    every = (
        sides[0].y if len(sides) == 1 else [cell for side in sides for cell in np.asarray(side.y)]
    )
    label = kit.Label.of(every, kind=kind, positive=positive)
    codes = label.encode(every)
    if len(codes[: len(sides[0])].nan_to_num(codes.nanmedian().item()).unique()) < 2:
        raise gw.DataError("y has the same value in every row, so there is nothing to learn.")
    if label.width > max(len(codes) // 2, 20):
        raise gw.DataError(f"y has {label.width} classes, nearly one a row. Is it an identifier?")
    if columns is not None:
        kit.check_table(torch.cat([side.x for side in sides]), columns, {"target": codes})
    targets = kit.Concepts((label,))
    output = gw.Output("target", "logits" if label.classes else "values", classes=label.classes)
    return targets, output, targets.spread(codes[:, None].float())


def gather(
    source: Source, data: gw.Data, kind: str | None, positive: Any, seed: int, device: torch.device
) -> Rows:
    """Read the labelled rows, hold some out, and fit the encoder on the others."""
    sides = [source.read(side) for side in (data, data.validation) if side is not None]
    shape, columns = tuple(sides[0].x.shape[1:]), source.front.columns
    if source.features:
        columns = gw.Columns(tuple(f"unit {i}" for i in range(shape[0])))
    elif columns is None and len(shape) == 1:
        columns = kit.TableEncoder.columns_of(sides[0].x)
    if source.teacher is None:
        targets, output, y = _labelled(sides, kind, positive, None if source.features else columns)
    else:
        outputs = torch.cat([torch.as_tensor(side.y, device="cpu") for side in sides])
        targets, output, y = _imitated(source.teacher, outputs)
    pairs = zip(sides, y.split([len(side) for side in sides]), strict=True)
    sides = [side.replace(y=own).take(~own[:, 0].isnan()) for side, own in pairs]
    if len(sides) == 1:
        classes = sides[0].y.argmax(1) if y.shape[1] > 1 else sides[0].y[:, 0] > 0.5
        stratify = None if targets.kinds[0] == "continuous" else classes
        sides = list(sides[0].hold_out(0.15, seed=seed, stratify=stratify))
    table = kit.TableEncoder.fit(sides[0].x.flatten(1), columns).to(device)
    train, held = (
        Part(table(side.x.flatten(1).to(device)), side.y.to(device), side.ids) for side in sides
    )
    encoder = Encoder(source.features or nn.Flatten(), table, shape)
    return Rows(source.front, encoder, targets, output, train, held)
