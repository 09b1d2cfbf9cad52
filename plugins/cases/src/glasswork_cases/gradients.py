"""Each row's own gradient in a model's parameters.

A gradient is a list of blocks, each a pair (left, right) that stands for their outer product. A
linear layer's block is its output's gradient and its input, so the product is never formed. A
convolution's gradient is a sum of such products over positions.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit
from glasswork_cases.corpus import blocks

Blocks = list[tuple[Tensor, Tensor]]

_MOST_BY_DEFAULT = 2**16  # Numbers in a row's gradient, beside the linear layers' blocks.


def products(ours: Blocks, theirs: Blocks) -> Tensor:
    """Give the (n, m) inner products of two sets of gradients."""
    total = ours[0][0].new_zeros(len(ours[0][0]), len(theirs[0][0]))
    for (left, right), (other_left, other_right) in zip(ours, theirs, strict=True):
        total.addcmul_(left @ other_left.T, right @ other_right.T)
    return total


def paired(ours: Blocks, theirs: Blocks) -> Tensor:
    """Give the (n,) inner products of each gradient with its counterpart."""
    pairs = zip(ours, theirs, strict=True)
    return torch.stack([(a * c).sum(1) * (b * d).sum(1) for (a, b), (c, d) in pairs]).sum(0)


def flattened(gradients: Blocks) -> Tensor:
    """Give the gradients as (n, parameters)."""
    return torch.cat(
        [(left[:, :, None] * right[:, None]).flatten(1) for left, right in gradients], 1
    )


def whole(gradients: Tensor) -> tuple[Tensor, Tensor]:
    """Give (n, parameters) as one block."""
    return gradients, torch.ones_like(gradients[:, :1])


def _block(layer: Any, slope: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """Give a layer's block, with channels and then the bias last, from its slope and input."""
    slope, given, bias = kit.wide(slope), kit.wide(given), layer.bias is not None
    if isinstance(layer, nn.Linear):
        return slope, nn.functional.pad(given, (0, bias), value=1)
    (down, across), parts = layer.padding, []
    patches = nn.functional.pad(
        given.movedim(1, -1), (0, 0, across, across, down, down)
    ).contiguous()
    for axis, size, stride in zip((1, 2), layer.kernel_size, layer.stride, strict=True):
        patches = patches.unfold(axis, size, stride)
    patches, slope = patches.movedim(3, -1), slope.flatten(2)
    for some in blocks(len(slope), 32 * patches[0].numel()):  # Few enough to stay in the cache.
        parts.append(slope[some] @ patches[some].flatten(3).flatten(1, 2))
    found = torch.cat(parts)
    return whole((torch.cat([found, slope.sum(2, True)], 2) if bias else found).flatten(1))


def _simple(layer: nn.Module) -> bool:
    """Tell whether `_block` knows this kind of layer."""
    if type(layer) is not nn.Conv2d:
        return type(layer) is nn.Linear
    usual = (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
    return usual and not isinstance(layer.padding, str)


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
        layers: The layers whose gradients follow from their inputs and their outputs' gradients.
        others: The names of the other parameters, each with those of all its uses.
        size: The number of parameters.
        width: The numbers that hold one row's gradient.
    """

    def __init__(self, model: gw.Model, x: Any, names: Sequence[str], listed: bool) -> None:
        self.model = model.replace(role="users").isolated()
        self._vectorised: bool | None = None
        self._every = dict(self.model.module.named_parameters())
        uses: dict[int, list[str]] = {}  # A view has a tensor for each use of a tied weight.
        for name, parameter in self._every.items():
            uses.setdefault(parameter.data_ptr(), []).append(name)
        wanted = set(names)
        self.others = {tied[0]: tied for tied in uses.values() if wanted.intersection(tied)}
        self.layers = self._factorable(gw.tree.take(x, slice(1)), listed)
        linear = [layer for layer in self.layers if isinstance(layer, nn.Linear)]
        sizes = [(m.out_features, m.in_features + (m.bias is not None)) for m in linear]
        rest = sum(self._every[name].numel() for name in self.others)
        rest += sum(p.numel() for m in self.layers if m not in linear for p in m.parameters())
        if rest > _MOST_BY_DEFAULT and not listed:
            if not linear:
                raise gw.SettingsError(
                    f"The model has {rest:,} parameters and no plain linear layer. Choose some "
                    "with parameters=, a list of layers."
                )
            self.layers, self.others, rest = [*linear], {}, 0
        self.size = rest + sum(a * b for a, b in sizes)
        self.width = rest + sum(a + b for a, b in sizes)

    def names(self) -> list[str]:
        """Name those layers and the other parameters."""
        layers = [name for name, m in self.model.module.named_modules() if m in self.layers]
        return [name or "the model" for name in (*layers, *self.others)]

    def _plain(self, row: Any, slope: Tensor | None, names: Sequence[str]) -> list[Tensor]:
        """Differentiate one row in these parameters, along `slope` or else a fixed direction."""
        groups = [[self._every[use] for use in self.others[n]] for n in names]
        leaves = [leaf for group in groups for leaf in group]
        frozen = [leaf.requires_grad_() for leaf in leaves if not leaf.requires_grad]
        try:
            if not (output := self.model.forward(row)).requires_grad:
                raise gw.ModelError(
                    "The model's output has no gradient in these parameters. Use simplex or "
                    "nearest_neighbours, which need none."
                )
            slope = _probe(output) if slope is None else slope
            found = iter(torch.autograd.grad(output, leaves, slope, materialize_grads=True))
            return [functools.reduce(torch.add, [next(found) for _ in group]) for group in groups]
        finally:
            for leaf in frozen:
                leaf.requires_grad_(False)

    @contextlib.contextmanager
    def _watch(self, layers: Sequence[nn.Module]) -> Iterator[dict[nn.Module, Blocks]]:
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

    def _factorable(self, row: Any, listed: bool) -> list[nn.Module]:
        """Move out of `others` the layers whose `_block` is the true gradient of a row."""
        layers = {}
        for prefix, layer in self.model.module.named_modules():
            own = [name for name, _ in layer.named_parameters(prefix)]
            if _simple(layer) and set(own) <= set(self.others):
                layers[layer] = own
        kernels = [layer for layer in layers if isinstance(layer, nn.Conv2d)]
        if not listed and sum(layer.weight.numel() for layer in kernels) > _MOST_BY_DEFAULT:
            layers = {layer: own for layer, own in layers.items() if layer not in kernels}
        with self._watch(list(layers)) as seen, torch.no_grad():
            self.model.forward(row)
        once = {m: calls[0][0] for m, calls in seen.items() if len(calls) == 1}
        plain = [
            m for m, z in once.items() if (len(z), z.ndim) == (1, self._every[layers[m][0]].ndim)
        ]
        if not plain:
            return []
        true = self._plain(row, None, [layers[layer][0] for layer in plain])
        with self._watch(plain) as seen:
            output = self.model.forward(row)
        zeros = [seen[layer][0][0] for layer in plain]
        lefts = torch.autograd.grad(output, zeros, _probe(output), materialize_grads=True)
        kept = []
        for layer, left, gradient in zip(plain, lefts, true, strict=True):
            found = flattened([_block(layer, left, seen[layer][0][1])]).view(len(gradient), -1)
            if _agree(found[:, : gradient[0].numel()], gradient.movedim(1, -1).flatten(1)):
                kept.append(layer)
                self.others = {k: v for k, v in self.others.items() if k not in layers[layer]}
        return kept

    def forward(self, x: Any) -> tuple[Tensor, Callable[[Tensor], Blocks]]:
        """Run one pass. Gives the output, and the map from slopes in it to the rows' gradients."""
        with self._watch(self.layers) as seen:
            output = self.model.forward(x)
        calls = [seen[layer][0] for layer in self.layers]

        def back(slopes: Tensor) -> Blocks:
            slopes, zeros = slopes.to(output), [zero for zero, _ in calls]
            lefts = zeros and torch.autograd.grad(
                output, zeros, slopes, True, materialize_grads=True
            )
            found = list(map(_block, self.layers, lefts, (given for _, given in calls)))
            return [*found, whole(self._of_others(x, slopes))] if self.others else found

        return output.detach(), back

    def _of_others(self, x: Any, slopes: Tensor) -> Tensor:
        """Give (n, parameters): all rows at once, if that gives what one row on its own does."""

        def alone(row: int) -> Tensor:
            some = slice(row, row + 1)
            found = self._plain(gw.tree.take(x, some), slopes[some], list(self.others))
            return kit.wide(torch.cat([gradient.flatten() for gradient in found]))

        if self._vectorised is not False and len(slopes) > 1:
            # vmap refuses a model that branches on its data, and misses an RNN's weights.
            try:
                together = self._together(x, slopes)
                row = int(together.norm(dim=1).argmax()) if self._vectorised is None else 0
                self._vectorised = self._vectorised or _agree(together[row], alone(row))
            except (RuntimeError, gw.ModelError):
                self._vectorised = False
            if self._vectorised:
                return together
        return torch.stack([alone(row) for row in range(len(slopes))])

    def _together(self, x: Any, slopes: Tensor) -> Tensor:
        whole_model, values = _Whole(self.model), [self._every[name] for name in self.others]

        def one(leaves: list[Tensor], slope: Tensor) -> Tensor:
            row = gw.tree.rebuild(x, [leaf[None] for leaf in leaves])

            def run(*values: Tensor) -> Any:
                pairs = zip(self.others.values(), values, strict=True)
                given = {f"module.{use}": value for uses, value in pairs for use in uses}
                return torch.func.functional_call(whole_model, given, (row,))

            found = torch.func.vjp(run, *values)[1](slope[None])
            return torch.cat([gradient.flatten() for gradient in found])

        with warnings.catch_warnings(action="ignore"):  # About operations that vmap loops over.
            return kit.wide(torch.func.vmap(one)(gw.tree.leaves(x), slopes)).detach()


def _probe(output: Tensor) -> Tensor:
    return torch.arange(output.numel(), device=output.device).cos().view_as(output).to(output)


def _agree(found: Tensor, true: Tensor) -> bool:
    rounding = max(1e-4, 4 * torch.finfo(true.dtype).eps)
    return bool((found - true).abs().max() <= rounding * true.abs().max())
