"""The files of one command: inputs that must survive, and outputs that appear together."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import glasswork as gw


class Files:
    """Checks the outputs before any work, and each input against them as it is named."""

    def __init__(self, *outputs: Path | None) -> None:
        paths = [path for path in outputs if path is not None]
        for path in paths:
            if path.exists() and not path.is_file():
                raise gw.FileError(f"Cannot write {path}: it is not a file.")
            if not path.resolve().parent.is_dir():
                raise gw.FileError(f"Cannot write {path}: there is no folder {path.parent}.")
            if not os.access(path.resolve().parent, os.W_OK):
                raise gw.FileError(f"Cannot write {path}: its folder is read-only.")
        if len({str(path.resolve()).casefold() for path in paths}) < len(paths):
            raise gw.FileError(f"The outputs need names of their own: {gw.listing(paths)}.")
        self._earlier = [path for path in paths if path.exists()]

    def reading(self, path: Path) -> Path:
        """Give back the path of an input, if it exists and no output would replace it."""
        if not path.exists():
            near = path.parent.iterdir() if path.parent.is_dir() else ()
            hint = gw.unknown("file", path.name, (file.name for file in near)).partition("Did")
            raise gw.FileError(f"There is no file {path}. {''.join(hint[1:])}")
        for output in self._earlier:
            ours = output.suffix.lower() in (".glass", ".html")  # No folder is read for these.
            if output.samefile(path) or (path.resolve() in output.resolve().parents and not ours):
                raise gw.FileError(f"{output} is an input, so it cannot be an output too.")
        return path


def write_all(writers: Mapping[Path, Callable[[Path], object]]) -> None:
    """Write drafts of several files, and put them in place only once all are complete."""
    with ExitStack() as drafts:
        for path, write in writers.items():
            try:
                write(draft := drafts.enter_context(gw.replacing(path)))
            except gw.FileError as error:
                raise gw.FileError(str(error).replace(str(draft), str(path))) from error
        with _uninterrupted():
            drafts.close()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        yield
