"""Joining a Ray cluster, or starting one that stays on this machine."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import ray

import glasswork as gw

_OBJECT_STORE_BYTES = 2**30
_SCRATCH = "/tmp" if os.name == "posix" else None  # A socket's path must be short.


@contextmanager
def connected(address: str | None, processors: int | None) -> Iterator[None]:
    """Be connected inside the block. A connection that the user made is used, and left open."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            if address is None:
                folder = tempfile.TemporaryDirectory(
                    prefix="ray", dir=_SCRATCH, ignore_cleanup_errors=True
                )
                _start(stack.enter_context(folder), processors)
            else:
                _join(address)
            stack.callback(ray.shutdown)
        elif address not in (None, "auto", ray.get_runtime_context().gcs_address):
            raise gw.SettingsError(
                f"This process is connected to a Ray cluster already, so it cannot join {address}. "
                "Leave address= out, or call ray.shutdown() first."
            )
        yield


def _join(address: str) -> None:
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise gw.SettingsError(f"Cannot join a Ray cluster at {address!r}: {error}") from error


def _start(folder: str, processors: int | None) -> None:
    """Start a cluster that listens on loopback alone and makes no outside request.

    Ray has no public switch for either. It listens on every interface of a Linux machine, and its
    API server asks cloud metadata addresses where it runs even with usage reports off. Patching
    raises if Ray renames these parts, so a cluster never starts without them.
    """
    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            "local",
            num_cpus=processors,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.WARNING,
            _temp_dir=f"{folder}/r",  # Ray opens its own folder to all users, so nest it.
        )
