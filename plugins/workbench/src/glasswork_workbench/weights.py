"""Weights in files that need no Glasswork."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

import glasswork as gw

SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
_NESTS = ("state_dict", "model_state_dict", "model", "net")


def load_weights(module: nn.Module, path: Path) -> None:
    """Load a state dict, also from inside a training checkpoint. No code in the file can run."""
    state: Any
    try:
        if path.suffix.lower() == ".safetensors":
            state = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise gw.FileError(
            f"{path} is damaged, or holds more than tensors, which could run code. Save the "
            "weights alone, with torch.save(model.state_dict(), path)."
        ) from error
    if isinstance(state, Mapping):
        state = next((state[k] for k in _NESTS if isinstance(state.get(k), Mapping)), state)
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise gw.FileError(f"{path} holds no state dict.")
    own = module.state_dict(keep_vars=True)
    state = _unprefixed(state, set(own))
    # safetensors keeps a tied weight under one name.
    given = {id(tensor) for name, tensor in own.items() if name in state}
    faults = {
        "lacks": [name for name, tensor in own.items() if id(tensor) not in given],
        "also has": [name for name in state if name not in own],
    }
    if found := [f"{fault} {gw.listing(names, 3)}" for fault, names in faults.items() if names]:
        raise gw.ModelError(f"{path} does not fit the model: it {', and '.join(found)}.")
    try:
        module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise gw.ModelError(
            f"{path} does not fit the model: {str(error).splitlines()[1]}"
        ) from error


def _unprefixed(state: Mapping[str, Any], names: set[str]) -> Mapping[str, Any]:
    """Remove what DataParallel, torch.compile or Lightning put before the names."""
    prefixes = {key[: i + 1] for key in state for i, letter in enumerate(key) if letter == "."}
    fitting = [prefix for prefix in prefixes if all(prefix + name in state for name in names)]
    if names & state.keys() or len(fitting) != 1:
        return state
    return {k.removeprefix(fitting[0]): v for k, v in state.items() if k.startswith(fitting[0])}


def portable(edited: gw.Model, original: gw.Model, data: gw.Data) -> dict[str, Tensor]:
    """Give an edit's weights for the original architecture.

    They are first loaded into a copy of the original, which must then predict as the edit does.
    """
    module, rows = copy.deepcopy(original.module), next(data.batches(16)).x
    names, wanted = module.state_dict().keys(), edited.predict(rows)
    for part in edited.module.modules():
        if type(part) is type(module) and (state := part.state_dict()).keys() == names:
            module.load_state_dict(state)
            found = original.replace(module=module).predict(rows)
            if found.shape == wanted.shape and found.allclose(wanted, 1e-3, 1e-4, equal_nan=True):
                return {name: value.cpu().contiguous().clone() for name, value in state.items()}
    raise gw.ModelError(
        "No weights were written: this edit adds hooks or layers, or unties weights, so weights "
        "alone would not give its predictions."
    )


def write(state: dict[str, Tensor], path: Path, draft: Path) -> None:
    """Write a draft in the format that `path` names."""
    if path.suffix.lower() == ".safetensors":
        safetensors.torch.save_file(state, draft, {"format": "pt"})
    else:
        with draft.open("wb") as file:
            torch.save(state, file)
