"""Reading any data file or folder as `gw.Data`."""

import functools
import io
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

import glasswork as gw
from glasswork import kit
from glasswork_workbench import grids, images, tables
from glasswork_workbench.cells import key, prose
from glasswork_workbench.roles import LABELS, Roles, Use, from_table
from glasswork_workbench.terminal import flag, say

_TABLES = (*tables.CSV, *tables.WORKBOOKS, *tables.PARQUET)
SUFFIXES = (*_TABLES, ".npz", ".npy", ".txt", *images.SUFFIXES)
_MOST_ARRAY_BYTES = 2**34


def read(path: Path, roles: Roles, use: Use) -> gw.Data:
    """Read a table, arrays, lines of text, an image or a folder of images."""
    suffix = tables.suffix_of(path)
    if path.is_dir() or suffix in images.SUFFIXES:
        data = _folder(path, roles, use)
    elif suffix in (".npz", ".npy"):
        data = _arrays(path, roles, use)
    elif suffix not in SUFFIXES:
        raise gw.DataError(f"Cannot tell the format of {path}. Known: {', '.join(SUFFIXES)}.")
    elif suffix == ".txt" and (lines := _lines(path, roles, use)):
        data = gw.Data(list(lines.values()), ids=list(lines))
    else:
        load = functools.partial(_images, roles=roles, use=use)
        return from_table(tables.read_table(path, roles), roles, use, load)
    for role in use.needs:
        if role in LABELS and not data.has(role):
            raise gw.DataError(
                f"This needs {role}, which {path} does not have. Give a table or an .npz file and "
                f"{flag(role)}. In a table, --text or --images names the input."
            )
    if use.side is None:
        say(f"Read {len(data):,} {'row' if len(data) == 1 else 'rows'} from {path}.")
    return data


def _lines(path: Path, roles: Roles, use: Use) -> dict[int, str]:
    """Give the texts by line number, or nothing if the file is a table, as Excel saves them."""
    if use.model is None or use.model.columns or roles.text or roles.images or roles.x:
        return {}
    if use.model.reader is None and use.model.transform is None:
        return {}
    lines = io.StringIO(grids.read_text(path, roles.encoding), newline=None)
    texts = {n: text for n, line in enumerate(lines, 1) if (text := prose(line))}
    if not texts:
        raise gw.DataError(f"{path} is empty.")
    return texts


def _folder(path: Path, roles: Roles, use: Use) -> gw.Data:
    """Read images. If each is in a folder of its own class, those folders' names are `y`."""
    root = path if path.is_dir() else path.parent
    found = [
        file.relative_to(root)
        for file in (sorted(path.rglob("*")) if path.is_dir() else [path])
        if file.suffix.lower() in images.SUFFIXES
    ]
    if path.is_dir():  # Without the hidden companions that macOS leaves.
        found = [file for file in found if not any(part[0] == "." for part in file.parts)]
    if not found:
        raise gw.DataError(f"{path} holds no images ({', '.join(images.SUFFIXES)}).")
    sorted_by_class = all(len(file.parts) > 1 for file in found)
    return gw.Data(
        _images([root / file for file in found], roles, use),
        y=[file.parts[0] for file in found] if sorted_by_class else None,
        ids=[file.as_posix() for file in found],
    )


def _images(paths: list[Path], roles: Roles, use: Use) -> Any:
    if missing := [path for path in paths if not path.is_file()]:
        raise gw.DataError(f"There is no image {gw.listing(missing, 3)}.")
    channels, model = images.channels_of(use.model), use.model
    if isinstance(model, kit.ConceptModel) and (picture := model.pictures.get(None)):
        return images.Images(paths, picture)
    if roles.pixels:
        return images.Images(paths, kit.Picture((channels, roles.pixels[0], roles.pixels[-1]), 1))
    if model is not None and model.reader is None and model.transform is None:
        raise gw.DataError(
            "This model has no preprocessing for images. Give --preprocess, or --pixels SIZE if it "
            "takes numbers from 0 to 1."
        )
    return images.Images(paths, None)


def _arrays(path: Path, roles: Roles, use: Use) -> gw.Data:
    """Read arrays. One that is named as a role has that role."""
    try:
        single = path.suffix.lower() == ".npy"
        if single and use.in_batches:  # It stays on disk, so it may be larger than memory.
            arrays = {"x": np.asarray(np.lib.format.open_memmap(path, "r"))}
            return _assigned(arrays, path, roles, use)
        grids.require_bytes(path, _MOST_ARRAY_BYTES)
        with path.open("rb") as file:
            held = {"x": np.lib.format.read_array(file)} if single else np.lib.npyio.NpzFile(file)
            return _assigned(held, path, roles, use)
    except gw.GlassworkError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        why = "it holds Python objects, which could run code" if "pickle" in str(error) else error
        raise gw.DataError(f"Cannot read {path}: {why}.") from error


def _assigned(arrays: Any, path: Path, roles: Roles, use: Use) -> gw.Data:
    names = {key(name): name for name in arrays if name not in roles.drop}
    fields: dict[str, Any] = {}
    for role in (*LABELS, "x"):
        wanted = roles.named(role) or ([role] if role in names else [])
        if absent := [name for name in wanted if name not in arrays and key(name) not in names]:
            if use.requires(role) or role == "x":
                raise gw.DataError(f"{path}: {gw.unknown('array', absent[0], arrays)}")
        elif wanted:
            parts = {name: arrays[name if name in arrays else names[key(name)]] for name in wanted}
            fields[role] = parts if len(parts) > 1 else parts[wanted[0]]
            names = {k: name for k, name in names.items() if k not in map(key, wanted)}
    if "x" not in fields:
        if len(names) != 1:
            raise gw.DataError(f"{path} holds {gw.listing(arrays)}. Name the input with --x.")
        fields["x"] = arrays[names.popitem()[1]]
    if roles.event_value or roles.since:
        raise gw.SettingsError("--event-value and --since are for tables, not for arrays.")
    return gw.Data(**fields)
