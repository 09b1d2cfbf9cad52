"""A hash of settings, models and rows, to tell whether two runs are of the same work."""

import hashlib
import json
from typing import Any

import attrs
import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from glasswork._batching import digest
from glasswork._data import Data
from glasswork._encode import CodeError, Encoder
from glasswork._model import Model
from glasswork._rows import is_raw


class _Stamper(Encoder):
    """Describes a value as a file would, with hashes for its tensors and names for its code."""

    def encode(self, value: Any) -> Any:
        if isinstance(value, Model):
            value = value.replace(report=None, provenance=None, batch_size=None)
        if isinstance(value, set | frozenset):
            return sorted(map(stamp, value))
        return super().encode(value)

    def _tensor(self, tensor: Tensor) -> dict[str, Any]:
        return {"hash": digest([tensor.to_dense()])}

    def _scientific(self, value: Any) -> Any:
        if isinstance(value, Data | Dataset | DataLoader):
            rows = Data.of(value)
            batches = rows.batches(256) if rows.streamed else [rows]
            return [stamp([batch.x, batch._beside]) for batch in batches]
        if attrs.has(type(value)):
            fields = [field.name for field in attrs.fields(type(value)) if field.name[0] != "_"]
            return {name: self.encode(getattr(value, name)) for name in fields}
        if is_raw(value) or getattr(value, "ndim", None) == 1:
            value = np.asarray(value)
        try:
            return super()._scientific(value)
        except CodeError:
            return getattr(value, "__qualname__", type(value).__qualname__)


def stamp(value: Any) -> str:
    """Hash a value alike in every process. Of a function, only the name counts."""
    return hashlib.sha256(json.dumps(_Stamper().encode(value)).encode()).hexdigest()[:16]
