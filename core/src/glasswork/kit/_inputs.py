"""Which of a model's inputs are explained, and what stands in for them when they are absent."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

import glasswork as gw


@attrs.frozen(eq=False)
class Inputs:
    """A prepared batch, with the positions among its tensors of those that are explained."""

    model: gw.Model
    x: Any
    slots: tuple[int, ...]
    keys: tuple[Any, ...]

    @classmethod
    def choose(cls, model: gw.Model, x: Any, wanted: Sequence[Any] | str | int | None) -> "Inputs":
        """Choose those `wanted`, or else all real-valued inputs, or else the token ids."""
        if isinstance(x, Tensor | gw.State):
            return cls(model, x, (0,), (None,))
        named = [
            (".".join(map(str, path)), leaf)
            for path, leaf in gw.tree.items(x)
            if isinstance(leaf, Tensor)
        ]
        if wanted is None:
            free = [
                (n, t) for n, t in named if t.ndim and t.dtype != torch.bool and "mask" not in n
            ]
            ids = [(n, t) for n, t in free if not t.is_floating_point()]
            ids = [(n, t) for n, t in ids if n == "input_ids"] or ids[:1]
            real = [n for n, t in free if t.is_floating_point() and not _masks(t, ids)]
            names = real or [n for n, _ in ids]
        else:
            names = [str(n) for n in ([wanted] if isinstance(wanted, str | int) else wanted)]
        for name in names or ["(any input that is not a mask)"]:
            if name not in dict(named):
                raise gw.SettingsError(gw.unknown("input", name, dict(named)))
        slots = tuple(i for i, (name, _) in enumerate(named) if name in names)
        if len(slots) > 1 and not all(named[i][1].is_floating_point() for i in slots):
            raise gw.SettingsError("Token ids are explained on their own: name one in inputs=.")
        return cls(model, x, slots, tuple(named[i][0] for i in slots))

    @property
    def tensors(self) -> list[Tensor]:
        """The explained tensors."""
        leaves = gw.tree.leaves(self.x)
        return [leaves[slot] for slot in self.slots]

    @property
    def discrete(self) -> bool:
        """Whether token ids are explained."""
        return not self.tensors[0].is_floating_point()

    def pack(self, tensors: Sequence[Tensor]) -> Any:
        """Give one tensor for each explained input, in the form that users see."""
        if isinstance(self.x, Mapping) and not self.discrete:
            return dict(zip(self.keys, tensors, strict=True))
        return tensors[0] if len(tensors) == 1 else tuple(tensors)

    def swapped(self, tensors: Sequence[Tensor], rows: Tensor | slice = slice(None)) -> Any:
        """Give these rows of the batch, with other tensors in place of the explained ones."""
        if isinstance(self.x, Tensor):
            return tensors[0]
        given = dict(zip(self.slots, tensors, strict=True))
        leaves = enumerate(gw.tree.leaves(self.x))
        return gw.tree.rebuild(
            self.x, [given[i] if i in given else gw.tree.take(t, rows) for i, t in leaves]
        )

    def embedding(self) -> str:
        """Name the layer at which token ids become vectors."""
        if self.model.hints.embedding:
            return self.model.hints.embedding
        tokens = self.tensors[0][0].numel()
        for call in self.model.trace(self.x):
            fed = issubclass(call.type, nn.Embedding) and call.sources == ("input",)
            if fed and np.prod(call.shape[:-1]) == tokens:
                return call.address
        raise gw.ModelError(
            "The input holds integers, which have no gradient, and no one embedding layer takes "
            "them all. Name a layer with layer=, or use kernel_shap, lime or ablation. If they are "
            "measurements, pass x.float()."
        )

    def padding(self) -> Tensor:
        """Mark the token ids that are padding.

        A mask without the standard name may have either polarity, so a candidate counts only for
        rows whose output does not change when its tokens do.
        """
        ids = self.tensors[0]
        if isinstance(self.x, Mapping) and "attention_mask" in self.x:
            return torch.eq(self.x["attention_mask"], 0)
        masks = [t != 0 for t in gw.tree.leaves(self.x) if t is not ids and t.shape == ids.shape]
        padding, output = torch.zeros_like(ids, dtype=torch.bool), None
        for candidate in (c for mask in masks for c in (mask, ~mask)):
            output = self.model.predict(self.x) if output is None else output
            other = self.model.predict(self.swapped([torch.where(candidate, ids == 0, ids)]))
            same = torch.isclose(output, other, atol=1e-6).reshape(len(ids), -1).all(1)
            padding |= candidate & same.view(-1, *[1] * (ids.ndim - 1))
        return padding

    def baselines(self, given: Any, data: gw.Data, background: bool) -> list[Tensor]:
        """Give a baseline for each explained tensor, as (1 or N rows, M alternatives, ...).

        With `background`, several given rows are alternatives for every row. Otherwise they are
        one for each row.
        """
        hint = self.model.hints.baseline
        if self.discrete and isinstance(given, numbers.Integral | None):
            ids = self.tensors[0]
            special = ids.new_tensor(self.model.hints.special_tokens)
            token = next(int(t) for t in (given, hint, self._pad_id()) if t is not None)
            return [torch.where(self.padding() | torch.isin(ids, special), ids, token).unsqueeze(1)]
        given = next(value for value in (given, hint, 0) if value is not None)
        if isinstance(given, Mapping) and self.model.columns and isinstance(self.x, Tensor):
            import pandas as pd

            given = pd.DataFrame([given])
        if isinstance(given, str) and self.model.reader is None:
            raise gw.SettingsError(f"baseline= takes a number or rows of input, not {given!r}.")
        if not isinstance(given, Mapping | tuple):
            if len(self.slots) > 1 and not isinstance(given, numbers.Real):
                raise gw.SettingsError(f"baseline= must be a number, or a dict for {self.keys}.")
            given = dict.fromkeys(map(str, self.keys), given)
        given = given if isinstance(given, Mapping) else {str(i): v for i, v in enumerate(given)}
        if isinstance(self.x, Tensor) and len(given) == 1:
            given = {"None": next(iter(given.values()))}
        if missing := [key for key in self.keys if str(key) not in given]:
            raise gw.SettingsError(f"baseline= has nothing for the input {missing[0]!r}.")
        pairs = zip(self.keys, self.tensors, strict=True)
        return [self._baseline(given[str(key)], like, data, background) for key, like in pairs]

    def _pad_id(self) -> int:
        layers = (m for m in self.model.module.modules() if isinstance(m, nn.Embedding))
        return next((m.padding_idx or 0 for m in layers), 0)

    def _baseline(self, given: Any, like: Tensor, data: gw.Data, background: bool) -> Tensor:
        row = like.shape[1:]
        if hasattr(given, "to_frame") and self.model.columns:  # A Series, such as frame.mean().
            given = given.to_frame().T
        if isinstance(given, numbers.Real):
            return like.new_full((1, 1, *row), float(given))
        if not isinstance(given, Tensor):
            given = given if getattr(given, "ndim", 1) else np.array([given])
            prepared = self.model.prepare(gw.Data.of(given).x)
            given = (
                prepared["input_ids"] if self.discrete and isinstance(prepared, dict) else prepared
            )
        value: Tensor = given.detach()
        value = value if value.ndim > len(row) else value[(None,) * (like.ndim - value.ndim)]
        if value.ndim != like.ndim or any(
            a not in (1, b) for a, b in zip(value.shape[1:], row, strict=True)
        ):
            raise gw.SettingsError(
                f"baseline= has shape {tuple(given.shape)}, but a row has shape {tuple(row)}."
            )
        if len(value) > 1 and not background:
            value = data.part_of(value, "baseline")
        elif len(value) > 1 and (value == value[:1]).all():
            value = value[:1]
        return value.to(like).expand(-1, *row).unsqueeze(0 if background else 1)


def _masks(tensor: Tensor, ids: list[tuple[str, Tensor]]) -> bool:
    """Tell whether a real-valued tensor is a mask of zeros and ones beside token ids."""
    beside = bool(ids) and tensor.shape == ids[0][1].shape and tensor.ndim > 1
    return beside and bool(((tensor == 0) | (tensor == 1)).all())
