"""The process that holds one copy of the model."""

import functools
import os
import traceback
from typing import Any

import ray
import torch

import glasswork as gw
from glasswork_ray.transport import pack, unpack


def placed(value: Any, device: torch.device) -> Any:
    """Move a Model, or those among a partial function's arguments, to a device."""
    if isinstance(value, functools.partial):
        arguments = [placed(argument, device) for argument in value.args]
        return functools.partial(value.func, *arguments, **value.keywords)
    if isinstance(value, gw.Model) and value.device.type != device.type:
        return value.to(device).isolated()
    return value


class Worker:
    """Keeps the latest function, and so its model and what that remembers, between items."""

    def __init__(self, threads: int, gpu: bool) -> None:
        if not gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch.set_num_threads(threads)
        self.device = torch.device("cuda" if gpu else "cpu")
        self.key: Any = None
        self.function: Any = None

    def run(self, shared: list[Any], dtype: torch.dtype, item: bytes) -> bytes:
        """Give the packed result and error. The list keeps Ray from fetching `shared` each time."""
        try:
            torch.set_default_dtype(dtype)
            if self.key != shared:
                self.key = self.function = None
                self.function, self.key = placed(unpack(ray.get(shared[0])), self.device), shared
            return pack((self.function(placed(unpack(item), self.device)), None))
        except Exception as error:
            error.add_note(f"On a Ray worker:\n{traceback.format_exc()}")
            return pack((None, error))
