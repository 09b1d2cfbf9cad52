"""The latent space in which cases are compared."""

from typing import Any, NamedTuple, Self

import attrs
import torch
from torch import nn

import glasswork as gw
from glasswork import kit


def _through_input(layer: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return (layer.input(arguments[0]), *arguments[1:])


def _input_of(model: gw.Model, x: Any, address: str) -> kit.Site:
    """Send a linear layer's input through one more layer, since only outputs can be addressed."""
    name, mark, number = address.partition("#")
    linear = model.module.get_submodule(name)
    if not hasattr(linear, "input"):
        linear.add_module("input", nn.Identity())
        linear.register_forward_pre_hook(_through_input)
    site = kit.Site(f"{name}.input{mark}{number}".lstrip("."))
    with torch.no_grad():
        shape = model.tap(x, [site.layer], lambda _, value: value.shape)[1][site.layer]
    if shape[:-1] == (1,):
        return site
    return attrs.evolve(kit.sites(model, x, site.layer)[0], channels=-1)


class Space(NamedTuple):
    """The vectors that stand for rows, and in words where they are read."""

    vectors: kit.Vectors
    name: str

    @classmethod
    def of(cls, model: gw.Model, x: Any, layer: str | None, pool: bool) -> Self:
        """Read `layer`, an encoder's output, or the last linear layers' inputs. `x` is one row."""
        if layer is not None:
            return cls(kit.Vectors(model, tuple(kit.sites(model, x, layer)), pool), layer)
        encoder = model.kind == "embedding" or isinstance(model, gw.Body)
        if encoder or not (last := kit.Ending.of(model, x).linear):
            return cls(kit.Vectors(model, (), pool), "the output")
        model = model.replace(role="users").isolated()
        sites = tuple(_input_of(model, x, address) for address in last)
        name = f"the input{'s' * (len(last) > 1)} of {gw.listing(last) or 'the model'}"
        return cls(kit.Vectors(model, sites, pool), name)
