"""Lightning modules, which often hold the network that an adapter knows."""

from typing import Any

import attrs
from torch import nn

import glasswork as gw


def adapt(module: Any) -> gw.Model:
    """Use the module's own `forward` with its network's hints, or else the network itself."""
    networks = [
        (name, child)
        for name, child in module.named_children()
        if next(child.parameters(), None) is not None
    ]
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    if owner is nn.Module or owner.__name__ == "LightningModule":
        if len(networks) != 1:
            raise gw.ModelError(
                f"{type(module).__name__} has no forward method. Add one, or wrap one of its "
                f"networks: {gw.listing(name for name, _ in networks)}."
            )
        return gw.wrap(networks[0][1])
    for name, child in networks:
        hints = gw.wrap(child).hints
        if hints.embedding or hints.feature_map:
            # Its own forward may normalise images, so the network's statistics may not apply.
            return gw.Model(module, hints=attrs.evolve(hints.under(name), mean=None, std=None))
    return gw.Model(module)
