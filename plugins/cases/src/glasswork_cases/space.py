"""The latent space in which cases are compared."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit


def wide(tensor: Tensor) -> Tensor:
    """Give at least single precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def require_finite(values: Tensor, rows: gw.Data, what: str) -> None:
    """Refuse rows whose `values` hold a NaN or an infinity."""
    if not (finite := values.reshape(len(values), -1).sum(1).isfinite()).all():
        raise gw.DataError(
            f"The model gives no finite numbers for {what} "
            f"{gw.listing(rows.get('ids')[~finite.cpu().numpy()])}. Look there for missing or "
            "infinite values."
        )


def _through_input(layer: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return (layer.input(arguments[0]), *arguments[1:])


def _last_linear(calls: list[gw.LayerCall]) -> str | None:
    """Give the address of the last linear layer that the default output depends on."""
    if issubclass(calls[-1].type, nn.Linear):
        return ""
    needed = set(calls[-1].sources or ())
    for call in reversed(calls[:-1]):
        if call.address in needed:
            if issubclass(call.type, nn.Linear):
                return call.address
            needed.update(call.sources or ())
    return None


class Space:
    """A model cut at a layer, whose activations become one vector for each row.

    Attributes:
        name: Where the cut is, in words.
        body: The half before the cut.
        head: The half after it, or None if the vectors are the model's output.
    """

    def __init__(self, model: gw.Model, x: Any, layer: str | None, pool: bool) -> None:
        """Cut at `layer`, or else at an encoder's output or the last linear layer's input."""
        model = model.replace(role="users").isolated()
        self.name, self._pool = layer or "the output", pool
        self._site = None if layer is None else kit.sites(model, x, layer)[0]
        encoder = model.kind == "embedding" or isinstance(model, gw.Body)
        last = None if layer is not None or encoder else _last_linear(model.trace(x))
        if last is not None:
            # Only outputs can be addressed, so the layer's input is sent through one more layer.
            name, mark, number = last.partition("#")
            linear = model.module.get_submodule(name)
            linear.add_module("input", nn.Identity())
            linear.register_forward_pre_hook(_through_input)
            self._site = kit.Site(f"{name}.input{mark}{number}".lstrip("."))
            self.name = f"the input of {last or 'the model'}"
        halves = model.split(self._site.layer) if self._site else (model, None)
        self.body: gw.Model = halves[0]
        self.head: gw.Model | None = halves[1]

    def vectors(self, activation: Tensor, x: Any) -> Tensor:
        """Average the activation for the inputs `x` over its positions, or flatten it."""
        if not self._pool:
            return wide(activation).reshape(len(activation), -1)
        site = self._site or kit.Site(self.name, channels=kit.channel_axis(activation, []))
        return site.pool(activation, site.mask(x, activation))

    def embed(self, x: Any) -> Tensor:
        """Give (N, H) vectors for prepared rows."""
        return self.vectors(self.body.predict(x), x)

    @torch.no_grad()
    def read(self, x: Any) -> tuple[Tensor, Tensor]:
        """Give the vectors and the model's output, from one pass."""
        if self.head is None:
            return self.vectors(output := self.body.predict(x), x), output
        state = self.body(x)
        return self.vectors(state.value, x), self.head.predict(state)

    def spread(self, direction: Tensor, activation: Tensor, x: Any) -> Tensor:
        """Give weights whose inner product with the activation is `direction` times its vector."""
        leaf = wide(activation).detach().requires_grad_()
        return torch.autograd.grad(self.vectors(leaf, x), leaf, direction.to(leaf))[0]

    @torch.no_grad()
    def sensitivity(self, x: Any) -> tuple[Tensor, Callable[[Tensor], Tensor] | None]:
        """Give the vectors, and a function for the change of the output if they move by (N, H)."""
        if self.head is None or self._site is None:
            return self.embed(x), None
        head, site, state = self.head, self._site, self.body(x)

        def change(shift: Tensor) -> Tensor:
            value = state.value
            if self._pool:
                moved = site.shifted(value, shift, site.mask(x, value))
            else:
                moved = value + shift.view_as(value).to(value)
            return wide(head.predict(state.replace(moved))) - head.predict(state)

        return self.vectors(state.value, x), change
