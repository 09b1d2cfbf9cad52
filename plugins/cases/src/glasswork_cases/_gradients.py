"""Each row's own gradient in a model's parameters.

A gradient is a list of blocks, each a pair (left, right) that stands for their outer product. A
linear layer's block is its output's gradient and its input, so the product is never formed.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork_cases._space import wide

Blocks = list[tuple[Tensor, Tensor]]

_MOST_BY_DEFAULT = 2**16  # Numbers in a row's gradient, beside the linear layers' blocks.


def products(ours: Blocks, theirs: Blocks) -> Tensor:
    """Give the (n, m) inner products of two sets of gradients."""
    total = ours[0][0].new_zeros(len(ours[0][0]), len(theirs[0][0]))
    for (left, right), (other_left, other_right) in zip(ours, theirs, strict=True):
        total.addcmul_(left @ other_left.T, right @ other_right.T)
    return total


def flattened(blocks: Blocks) -> Tensor:
    """Give the gradients as (n, parameters)."""
    return torch.cat([(left[:, :, None] * right[:, None]).flatten(1) for left, right in blocks], 1)


def whole(gradients: Tensor) -> tuple[Tensor, Tensor]:
    """Give (n, parameters) as one block."""
    return gradients, torch.ones_like(gradients[:, :1])


def chosen(model: gw.Model, x: Any, layer: str | None, given: Any) -> tuple[list[str], bool]:
    """Name the parameters to differentiate in, and tell whether the user listed them."""
    names = [name for name, p in model.module.named_parameters() if p.is_floating_point()]
    if not names:
        raise gw.ModelError("The model has no parameters that Glasswork can see.")
    if layer is not None and given is not None:
        raise gw.SettingsError("Give layer= or parameters=, not both.")
    if layer is not None:
        model.split(layer)  # Refuses a layer that does not exist.
        ran = [call.address for call in model.trace(x)]
        if layer not in ran:
            raise gw.LayerError(gw.unknown("layer among those that ran", layer, ran))
        starts = [address.partition("#")[0] for address in ran[: ran.index(layer) + 1]]
    else:
        starts = [given] if isinstance(given, str) else names if given is None else list(given)
    for start in starts if given is not None else ():
        if not any(f"{name}.".startswith(f"{start}.") for name in names):
            raise gw.SettingsError(gw.unknown("parameter or layer", start, names))
    prefixes = tuple(f"{start}." for start in starts)
    if not (names := [name for name in names if f"{name}.".startswith(prefixes)]):
        raise gw.SettingsError("layer= or parameters= leaves no parameter to differentiate in.")
    return names, given is not None


class _Whole(nn.Module):
    """A Model as a module, for `functional_call`."""

    def __init__(self, model: gw.Model) -> None:
        super().__init__()
        self.module, self.model = model.module, model

    def forward(self, x: Any) -> Tensor:
        return self.model.forward(x)


class Differentiator:
    """Differentiates one model, for each row separately.

    Attributes:
        linear: The linear layers whose gradients are outer products.
        others: The other parameters, by name.
        size: The number of parameters.
        width: The numbers that hold one row's gradient.
    """

    def __init__(self, model: gw.Model, x: Any, names: Sequence[str], listed: bool) -> None:
        self.model = model.replace(role="users").isolated()
        self._whole, self._vectorised = _Whole(self.model), True
        every = dict(self.model.module.named_parameters())
        self._uses: dict[int, list[str]] = {}  # A view has a tensor for each use of a tied weight.
        for name, parameter in every.items():
            self._uses.setdefault(parameter.data_ptr(), []).append(name)
        first = {every[name].data_ptr(): name for name in reversed(names)}
        self.others = {name: every[name] for name in names if name in first.values()}
        self.linear = self._factorable(gw.tree.take(x, slice(1)))
        sizes = [(m.out_features, m.in_features + (m.bias is not None)) for m in self.linear]
        rest = sum(parameter.numel() for parameter in self.others.values())
        if rest > _MOST_BY_DEFAULT and not listed:
            if not self.linear:
                raise gw.SettingsError(
                    f"The model has {rest:,} parameters and no plain linear layer. Choose some "
                    "with parameters=, a list of layers."
                )
            self.others, rest = {}, 0
        self.size = rest + sum(a * b for a, b in sizes)
        self.width = rest + sum(a + b for a, b in sizes)

    def names(self) -> list[str]:
        """Name the linear layers and the other parameters."""
        layers = [name for name, m in self.model.module.named_modules() if m in self.linear]
        return [name or "the model" for name in (*layers, *self.others)]

    def _run(self, parameters: dict[str, Tensor], x: Any) -> Tensor:
        given = {
            f"module.{use}": value
            for name, value in parameters.items()
            for use in self._uses[self.others[name].data_ptr()]
        }
        output: Tensor = torch.func.functional_call(self._whole, given, (x,))
        return output

    @contextlib.contextmanager
    def _watch(self, layers: Sequence[nn.Linear]) -> Iterator[dict[nn.Module, Blocks]]:
        """Collect, for each call of these layers, a zero added to its output, and its input."""
        seen: dict[nn.Module, Blocks] = {layer: [] for layer in layers}

        def hook(layer: nn.Module, arguments: Any, output: Tensor) -> Tensor:
            zero = torch.zeros_like(output, requires_grad=True)
            seen[layer].append((zero, arguments[0].detach().clone()))
            return output + zero

        with contextlib.ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer.register_forward_hook(hook, prepend=True))
            yield seen

    def _factorable(self, row: Any) -> list[nn.Linear]:
        """Move out of `others` the layers for which the outer product is the gradient of a row."""
        layers = {}
        for prefix, layer in self.model.module.named_modules():
            own = [name for name, _ in layer.named_parameters(prefix)]
            if type(layer) is nn.Linear and set(own) <= set(self.others):
                layers[layer] = own
        with self._watch(list(layers)) as seen, torch.no_grad():
            self.model.forward(row)
        plain = [m for m in layers if [tuple(z.shape[:-1]) for z, _ in seen[m]] == [(1,)]]
        if not plain:
            return []
        weights = {layers[m][0]: m.weight.detach().requires_grad_() for m in plain}
        with self._watch(plain) as seen:
            output = _differentiable(self._run(weights, row))
        probe = torch.arange(output.numel(), device=output.device).cos().view_as(output).to(output)
        leaves = [*weights.values(), *(seen[m][0][0] for m in plain)]
        found = torch.autograd.grad(output, leaves, probe, materialize_grads=True)
        kept = []
        for layer, true, left in zip(plain, found, found[len(plain) :], strict=False):
            if torch.allclose(left.T * seen[layer][0][1], true, rtol=0.02, atol=0, equal_nan=True):
                kept.append(layer)
                self.others = {k: v for k, v in self.others.items() if k not in layers[layer]}
        return kept

    def forward(self, x: Any) -> tuple[Tensor, Callable[[Tensor], Blocks]]:
        """Run one pass. Gives the output, and the map from slopes in it to the rows' gradients."""
        with self._watch(self.linear) as seen:
            output = self.model.forward(x)
        calls = [seen[layer][0] for layer in self.linear]
        inputs = [
            wide(given if m.bias is None else nn.functional.pad(given, (0, 1), value=1))
            for m, (_, given) in zip(self.linear, calls, strict=True)
        ]

        def back(slopes: Tensor) -> Blocks:
            slopes, zeros = slopes.to(output), [zero for zero, _ in calls]
            lefts = zeros and torch.autograd.grad(
                output, zeros, slopes, True, materialize_grads=True
            )
            blocks = list(zip(map(wide, lefts), inputs, strict=True))
            return [*blocks, whole(self._of_others(x, slopes))] if self.others else blocks

        return output.detach(), back

    def _of_others(self, x: Any, slopes: Tensor) -> Tensor:
        def score(parameters: dict[str, Tensor], leaves: list[Tensor], slope: Tensor) -> Tensor:
            row = gw.tree.rebuild(x, [leaf[None] for leaf in leaves])
            return (self._run(parameters, row) * slope).sum()

        leaves = gw.tree.leaves(x)
        if self._vectorised:
            each = torch.func.vmap(functools.partial(torch.func.grad(score), self.others))
            try:
                with warnings.catch_warnings(
                    action="ignore"
                ):  # Of operations that vmap loops over.
                    return wide(
                        torch.cat(
                            [g.reshape(len(slopes), -1) for g in each(leaves, slopes).values()], 1
                        )
                    )
            except (RuntimeError, gw.ModelError):  # It branches on its data, or leaves torch.
                self._vectorised = False
        own = {name: value.detach().requires_grad_() for name, value in self.others.items()}
        rows = []
        for row, slope in enumerate(slopes):
            total = _differentiable(score(own, [leaf[row] for leaf in leaves], slope))
            found = torch.autograd.grad(total, list(own.values()), materialize_grads=True)
            rows.append(torch.cat([gradient.flatten() for gradient in found]))
        return wide(torch.stack(rows))


def _differentiable(output: Tensor) -> Tensor:
    if not output.requires_grad:
        raise gw.ModelError(
            "The model's output has no gradient in these parameters. Use simplex or "
            "nearest_neighbours, which need none."
        )
    return output
