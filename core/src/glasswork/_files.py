"""Saving and loading: one safetensors file, in which one entry is JSON."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from glasswork._batching import digest
from glasswork._decode import Decoder
from glasswork._encode import Encoder
from glasswork._errors import FileError, GlassworkError
from glasswork._model import Model
from glasswork._wrap import wrap

FORMAT = 1
_JSON_GROWTH = 30  # Parsed, JSON can take this many times its size.


@contextmanager
def replacing(path: str | PathLike[str]) -> Iterator[Path]:
    """Yield a draft path that takes the place of `path` only if the block finishes."""
    final = Path(path).resolve()
    draft = final.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        draft.touch()
        mode = (final if final.is_file() else draft).stat().st_mode
        draft.chmod(0o600)
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.chmod(mode)
        draft.replace(final)
    except (OSError, safetensors.SafetensorError) as error:
        reason = error if final.parent.is_dir() else f"there is no folder {final.parent}"
        raise FileError(f"Cannot write {path}: {reason}") from error
    finally:
        if draft.exists():
            draft.unlink()


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    return digest(tensors[key] for key in sorted(tensors))


def save(value: Any, path: str | PathLike[str]) -> None:
    """Save a result, a Model or a Pipeline's results. An earlier file survives any failure."""
    if not isinstance(path, str | PathLike):
        raise FileError("Pass what to save first, and the path second: gw.save(result, path).")
    encoder = Encoder()
    root = encoder.encode(wrap(value) if isinstance(value, torch.nn.Module) else value)
    text = bytearray(json.dumps(root, allow_nan=False).encode())
    tensors = {**encoder.tensors, "json": torch.frombuffer(text, dtype=torch.uint8)}
    header = {"glasswork": str(FORMAT), "sha256": _checksum(tensors)}
    with replacing(path) as draft:
        safetensors.torch.save_file(tensors, draft, header)


def _fits(path: str | PathLike[str], size: int) -> None:
    import psutil

    if size > (memory := psutil.virtual_memory().total):
        raise FileError(
            f"{path} is too large: it may need {size / 2**30:.0f} GiB of memory, and this machine "
            f"has {memory / 2**30:.0f}."
        )


def load(path: str | PathLike[str], *, base: Any = None) -> Any:
    """Load what `save` wrote, on the CPU.

    Args:
        path: The file.
        base: Where the file needs your code: a module of the saved architecture, a Model wrapped
            with the same `preprocess=`, or a list of these. It is not changed, and its weights are
            not used.
    """
    given = base if isinstance(base, list | tuple) else [] if base is None else [base]
    bases = [item if isinstance(item, Model) else wrap(item) for item in given]
    try:
        _fits(path, Path(path).stat().st_size)
        with safetensors.safe_open(path, framework="pt") as file:
            header = file.metadata() or {}
            if "glasswork" not in header:
                raise FileError(f"{path} is a safetensors file, but not one that Glasswork wrote.")
            if header["glasswork"] != str(FORMAT):
                raise FileError(
                    f"{path} has format {header['glasswork']}, but this Glasswork reads up to "
                    f"{FORMAT}. Upgrade Glasswork."
                )
            _fits(path, _JSON_GROWTH * file.get_slice("json").get_shape()[0])
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        if header.get("sha256") != _checksum(tensors):
            raise FileError(f"{path} is damaged: its contents do not match its checksum.")
        return Decoder(tensors, bases).decode(json.loads(tensors["json"].numpy().tobytes()))
    except GlassworkError:
        raise
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error}") from error
    except Exception as error:
        raise FileError(f"{path} is damaged, or is not a Glasswork file: {error}") from error
