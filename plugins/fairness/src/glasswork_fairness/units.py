"""The layers whose units can be pruned, and the two ways to silence a unit."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

import attrs
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit

Granularity = Literal["channels", "positions"]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
SMALL = 2_000_000  # Multiplications a row, up to which a whole network is searched.
_LATE_SHARE = 1 / 7

LAYER = "A layer or block by name, a list of them, or 'all'. "
GRANULARITY = "Whether a unit of a convolution is a whole channel or one position of a channel."


@attrs.frozen(eq=False)
class Site:
    """One linear or convolutional layer.

    Attributes:
        name: Its dotted name.
        layer: The layer.
        shape: The shape of its output for one row, with the axis of the rows.
        positions: Whether each position of each channel is a unit.
    """

    name: str
    layer: nn.Module
    shape: tuple[int, ...]
    positions: bool

    @property
    def convolution(self) -> bool:
        """Whether the units lie along axis 1 of the output, and not along the last."""
        return isinstance(self.layer, _CONVOLUTIONS)

    @property
    def units(self) -> tuple[int, ...]:
        """The shape of its array of units."""
        return self.shape[1:] if self.positions else (self.shape[1 if self.convolution else -1],)

    @property
    def size(self) -> int:
        """The number of units."""
        return math.prod(self.units)

    @property
    def cost(self) -> int:
        """The multiplications for one row."""
        width = self.shape[1 if self.convolution else -1]
        return self.layer.weight.numel() * math.prod(self.shape) // width  # type: ignore[operator]

    @property
    def width(self) -> int:
        """The number of its input features or channels."""
        shape = self.layer.weight.shape
        return int(shape[0 if _transposed(self.layer) else 1] * getattr(self.layer, "groups", 1))  # type: ignore[index]

    def _row_axis(self, value: Tensor) -> int:
        return int(not self.convolution and value.ndim > 2 and self.shape[1] == 1 != self.shape[0])

    def pooled(self, x: Tensor) -> Tensor:
        """Average the layer's input over positions."""
        return kit.pool(x.movedim(self._row_axis(x), 0), 1 if self.convolution else -1, None)

    def spread(self, values: Tensor, output: Tensor) -> Tensor:
        """Shape (rows or 1, size) values so that they broadcast over the layer's output."""
        rows, axis = len(values), self._row_axis(output)
        if output.shape[axis] % rows:  # The layer does not work on rows; it makes a shared table.
            values = values.mean(0, keepdim=True)
        elif 1 < rows < output.shape[axis]:
            values = values.repeat_interleave(output.shape[axis] // rows, 0)
        if self.positions:
            _require_shape(output, self.units)
            return values.view(-1, *self.units)
        shape = [1] * output.ndim
        shape[axis], shape[1 if self.convolution else -1] = -1, self.size
        return values.view(shape)

    @torch.no_grad()
    def prune(self, module: nn.Module, pruned: Tensor) -> bool:
        """Silence the marked units of a module for good. Tell whether its weights hold that."""
        layer = module.get_submodule(self.name)
        own = dict(layer.named_parameters(recurse=False))
        if self.positions or "weight" not in own or own.keys() - {"weight", "bias"}:
            shape = self.units + (1,) * (len(self.shape) - 1 - len(self.units)) * self.convolution
            layer.register_forward_hook(Mask(pruned.view(shape).cpu()))
            return False
        (own["weight"].T if _transposed(layer) else own["weight"])[pruned] = 0
        if "bias" in own:
            own["bias"][pruned] = 0
        return True


@gw.saveable("fairness.mask")
@attrs.frozen(eq=False)
class Mask:
    """A forward hook that zeroes the units which no weight of their own can silence."""

    pruned: Tensor

    def __call__(self, layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        """Mask the layer's output."""
        if self.pruned[0].numel() > 1:
            _require_shape(output, tuple(self.pruned.shape))
        return output.masked_fill(self.pruned.to(output.device), 0)


def _require_shape(output: Tensor, shape: tuple[int, ...]) -> None:
    if output.shape[1:] != shape:
        raise gw.DataError(
            f"Positions belong to a feature map of shape {shape}, but this input gives "
            f"{tuple(output.shape[1:])}. Use inputs of one size, or units='channels'."
        )


def _transposed(layer: nn.Module) -> bool:
    """Recognise GPT-2's linear layer, which keeps a unit's weights in a column."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


@contextmanager
def hooked(sites: Sequence[Site], change: Callable[[int, Tensor], Tensor]) -> Iterator[None]:
    """Replace each site's output by `change(its number, the output)` inside the block."""
    with ExitStack() as stack:
        for number, site in enumerate(sites):
            hook = site.layer.register_forward_hook(lambda _, __, z, i=number: change(i, z))
            stack.enter_context(hook)
        yield


class Network(NamedTuple):
    """The calls of one pass of a model, and its linear and convolutional layers in that order."""

    model: gw.Model
    calls: list[gw.LayerCall]
    sites: list[Site]

    @classmethod
    def of(cls, model: gw.Model, data: gw.Data, units: Granularity = "channels") -> "Network":
        """Trace the first row through an isolated model."""
        calls, sites = model.trace(data), dict[str, Site]()
        for call in calls[:-1]:
            layer = model.module.get_submodule(name := _name(call))
            if isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) or _transposed(layer):
                positions = units == "positions" and isinstance(layer, _CONVOLUTIONS)
                sites.setdefault(name, Site(name, layer, call.shape, positions))
        return cls(model, calls, list(sites.values()))

    def named(self, layer: str | Sequence[str]) -> list[str]:
        """Check the `layer` setting, and list its names. The whole model's is empty."""
        names = list(map(str, layer if isinstance(layer, list | tuple) else [layer]))
        known = self.model.layers()
        known += [name for name, _ in self.model.module.named_modules() if name]
        if layer == "all" and layer not in known:
            return [""]
        for name in names or [""]:
            if name not in known:
                raise gw.LayerError(gw.unknown("layer", name, known))
        return names

    def late(self) -> list[Site]:
        """Give all sites of a small network, and the last seventh of a large one's work."""
        budget = max(SMALL, _LATE_SHARE * sum(site.cost for site in self.sites))
        late = list[Site]()
        for site in reversed(self.sites):
            if (budget := budget - site.cost) < 0 and len(late) > 1:
                break
            late.insert(0, site)
        return late

    def prunable(self, layer: str | Sequence[str] | None) -> list[Site]:
        """Give the sites that `layer` names. By default they are the hidden units of `late`."""
        hidden = self._hidden()
        if layer is None:
            chosen = [site for site in self.late() if site in hidden] or hidden[-1:]
        else:
            names = self.named(layer)
            inside = [site for site in hidden if any(within(site.name, name) for name in names)]
            chosen = [site for site in self.sites if site in inside or site.name in names]
        if not chosen and layer not in (None, "all"):
            raise gw.LayerError(
                f"layer={layer!r} holds no linear or convolutional layer that runs. These do: "
                f"{gw.listing(site.name for site in hidden)}."
            )
        return chosen

    def _hidden(self) -> list[Site]:
        """Leave out output layers and, in transformers, all but the feed-forward units."""
        feeds, reached = {call.address: call.sources or () for call in self.calls[:-1]}, set[str]()
        names = {site.name for site in self.sites}
        waiting = [
            s for call in self.calls[:-1] if _name(call) in names for s in call.sources or ()
        ]
        while waiting:  # Everything from which a later site is computed.
            if (address := waiting.pop()) not in reached:
                reached.add(address)
                waiting += feeds.get(address, ())
        blocks = self.model.module.named_modules()
        attention = [name for name, block in blocks if type(block).__name__.endswith("Attention")]
        feeding = {address.partition("#")[0] for address in reached}
        return [
            site
            for site in self.sites
            if site.name in feeding
            and not any(within(site.name, name) for name in attention if name)
            and not (attention and _narrows(site))
        ]

    def cut_before(self, names: Sequence[str]) -> str | None:
        """Give the last call that finishes before any of these layers, or a part of one, runs."""
        previous, counts = None, Counter(map(_name, self.calls))
        for call in self.calls[:-1]:
            if any(within(_name(call), name) or within(name, _name(call)) for name in names):
                break
            previous = call.address if counts[_name(call)] == 1 else previous
        return previous

    def onwards(self, site: Site) -> list[str]:
        """Name the innermost layers that first run at or after a site."""
        order = list(dict.fromkeys(_name(c) for c in self.calls[:-1] if c.sources is not None))
        return order[order.index(site.name) :] if site.name in order else [site.name]


def _name(call: gw.LayerCall) -> str:
    return call.address.partition("#")[0]


def _narrows(site: Site) -> bool:
    """Tell a feed-forward block's second layer, which writes to the residual stream."""
    tokens = not site.convolution and len(site.shape) > 2
    return tokens and site.layer.weight.numel() > site.size**2  # type: ignore[operator]


def within(name: str, block: str) -> bool:
    """Tell whether a dotted name is that of a block, or lies inside it."""
    return not block or f"{name}.".startswith(f"{block}.")
