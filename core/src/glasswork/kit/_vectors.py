"""Where a network's last hidden layer is, and each row as one vector there."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Self

import attrs
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork._layers import until_stopped
from glasswork.kit._features import channel_axis
from glasswork.kit._site import Site, module_of


@attrs.frozen
class Ending:
    """The layers nearest to a model's default output, by address.

    Attributes:
        linear: The last linear layer on each path to the output. `""` is the module itself.
        hidden: The last layer that weights separate from the output, if possible one on every path.
            Of an encoder, the last layer.
        bypassed: Whether a path to the output goes around `hidden`.
        learned: Whether `hidden` or a layer before it has weights.
    """

    linear: tuple[str, ...]
    hidden: str | None
    bypassed: bool
    learned: bool

    @classmethod
    def of(cls, model: gw.Model, x: Any) -> Self:
        """Walk back from the output, in a pass of one prepared row."""
        *calls, end = model.trace(x)
        *inner, (_, final) = _sources([*calls, end], x)
        sources = dict(inner)
        layers = {call.address: module_of(model, call) for call in calls}
        # Of the layers on the way: those yet to visit, those before no linear layer, and those
        # before weights.
        ahead, bare, fed = set(final), set(final), set(final if model.kind == "embedding" else ())
        linear, hidden, weighted = list[str](), dict[str, bool](), list[str]()
        for name in reversed(sources):
            if name not in ahead:
                continue
            if name in fed:
                hidden[name] = len(ahead) == 1
            if any(weight.ndim > 1 for weight in layers[name].parameters()):
                weighted.append(name)
            if name in fed or name in weighted[-1:]:
                fed.update(sources[name])
            if name in bare and isinstance(layers[name], nn.Linear):
                linear.insert(0, name)
            elif name in bare:
                bare.update(sources[name])
            ahead.remove(name)
            ahead.update(sources[name])
        last = max(hidden, key=hidden.__getitem__, default=None)
        order = list(sources)
        return cls(
            ("",) if issubclass(end.type, nn.Linear) else tuple(linear),
            last,
            bypassed=last is not None and not hidden[last],
            learned=bool(last and weighted) and order.index(weighted[-1]) <= order.index(str(last)),
        )


def _sources(calls: list[gw.LayerCall], x: Any) -> list[tuple[str, set[str]]]:
    """List the innermost calls, each with those whose numbers it takes."""
    found = [(call.address, set(call.sources)) for call in calls if call.sources is not None]
    if not any("input" in own for _, own in found):  # Preprocessing left torch.
        return [(name, own or {"input"}) for name, own in found]
    if any(leaf.is_floating_point() for leaf in gw.tree.leaves(x)):
        return found
    return [(name, own - {"input"} or own) for name, own in found]  # A mask is no path.


def _copied(_: nn.Module, __: Any, output: Any) -> Any:
    return gw.tree.apply(Tensor.clone, output)


@attrs.frozen(eq=False, slots=False)
class Vectors:
    """Makes one vector of each row: its activations at some sites, side by side.

    Attributes:
        model: The model.
        sites: Where it is read, in the order in which they run. Without any, at its default output.
        pool: Whether positions are averaged, and not flattened.
    """

    model: gw.Model
    sites: tuple[Site, ...]
    pool: bool = True

    @functools.cached_property
    def body(self) -> gw.Model:
        """The Model whose output is the (N, C) vectors. The later layers do not run."""
        return self.model.recast(
            gw.Model,
            call=attrs.evolve(self),
            outputs={"vectors": gw.Output(kind="embedding")},
            report=None,
            cache=self.model._scoped("vectors", self.sites, self.pool),
        )

    def __call__(self, module: nn.Module, x: Any) -> Tensor:
        """Give the vectors, inside a Model's `call`."""
        sites, found = {site.layer: site for site in self.sites}, {}

        def keep(stop: Callable[[Any], Any], name: str, value: Tensor) -> None:
            value = sites[name].rows_first(value, gw.tree.count(x))
            found[name] = sites[name].vectors(x, value, self.pool)
            if len(found) == len(sites):
                stop(None)

        tapped = until_stopped(
            lambda stop: self.model.tap(x, list(sites), functools.partial(keep, stop), module)
        )
        if sites:
            return torch.cat([found[name] for name in sites], 1)
        return self._of_output(x, next(iter(tapped[0].values())))

    def _of_output(self, x: Any, output: Tensor) -> Tensor:
        return Site("", channels=channel_axis(output, [])).vectors(x, output, self.pool)

    @torch.no_grad()
    def read(self, x: Any, wanted: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Give the vectors of prepared rows and the default output, from one pass.

        With `wanted`, the output is what it would be if those were the vectors.
        """
        model = self.model.isolated()
        if not self.sites:
            return self._of_output(x, output := model.predict(x)), output

        def run(some: slice) -> tuple[Tensor, Tensor]:
            return self._pass(
                model, gw.tree.take(x, some), None if wanted is None else wanted[some]
            )

        with contextlib.ExitStack() as stack:
            for site in self.sites if wanted is not None else ():  # Other paths keep the original.
                layer = model.module.get_submodule(site.layer.partition("#")[0])
                stack.enter_context(layer.register_forward_hook(_copied))
            return gw.tree.concat(list(model.in_batches(run, gw.tree.count(x), x)))

    def _pass(self, model: gw.Model, x: Any, wanted: Tensor | None) -> tuple[Tensor, Tensor]:
        sites, end = {site.layer: site for site in self.sites}, 0

        def keep(name: str, value: Tensor) -> Tensor:
            nonlocal end
            site = sites[name]
            value = site.rows_first(value, gw.tree.count(x))
            own = site.vectors(x, value, self.pool)
            if wanted is not None:
                shift = wanted[:, end : (end := end + own.shape[1])] - own
                if self.pool:
                    value.copy_(site.shifted(value, shift, site.mask(x, value)))
                else:
                    value += shift.view_as(value).to(value)
            return own

        outputs, found = model.tap(x, list(sites), keep)
        return torch.cat(list(found.values()), 1), next(iter(outputs.values()))
