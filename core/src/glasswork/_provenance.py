"""Where a result came from."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
from torch import Tensor, nn

from glasswork._batching import digest
from glasswork._saveable import saveable


def _tensors(module: nn.Module) -> list[Tensor]:
    found = [t for t in (*module._parameters.values(), *module._buffers.values()) if t is not None]
    for child in module._modules.values():
        if child is not None:
            found += _tensors(child)
    return found


def fingerprint(module: nn.Module) -> str:
    """Hash a module's weights and buffers."""
    return digest(_tensors(module))[:16]


def deferred_fingerprint(module: nn.Module) -> Callable[[], str | None]:
    """Put off hashing until it is asked for. Weights that change in between give None."""
    tensors = _tensors(module)

    def versions() -> list[int]:
        return [tensor._version for tensor in tensors if not tensor.is_inference()]

    then = versions()
    return lambda: digest(tensors)[:16] if versions() == then else None


@saveable("glasswork.provenance")
@attrs.frozen
class Provenance:
    """The method, settings, versions and model behind a result.

    Attributes:
        method: The method's registered name.
        settings: Its settings. Tables, tensors and models among them are described, not copied.
        versions: The versions of Glasswork, torch and the method's plugin.
    """

    method: str
    settings: Mapping[str, Any]
    versions: Mapping[str, str]
    _fingerprint: str | Callable[[], str | None] | None = attrs.field(eq=False, repr=False)

    @property
    def fingerprint(self) -> str | None:
        """A hash of the model's weights, or None if they changed before it was first read."""
        if callable(self._fingerprint):
            object.__setattr__(self, "_fingerprint", self._fingerprint())
        return self._fingerprint if isinstance(self._fingerprint, str) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Provenance, (self.method, self.settings, self.versions, self.fingerprint)
