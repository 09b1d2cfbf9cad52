"""Starting and stopping the page."""

import asyncio
import contextlib
import socket
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Self

from aiohttp import web

import glasswork as gw
from glasswork_workbench.page import guard
from glasswork_workbench.page.app import application


class Server:
    """The page, served from a thread of its own. Made by `start`.

    Attributes:
        url: Its address.
    """

    def __init__(self, app: web.Application, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        host = socket.gethostname() if host in guard.EVERYWHERE else host
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/"
        self._closing: Future[None] = Future()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._run(app, listener)], name="glasswork page", daemon=True
        )
        self._thread.start()

    async def _run(self, app: web.Application, listener: socket.socket) -> None:
        runner = web.AppRunner(app, access_log=None, auto_decompress=False, shutdown_timeout=0.5)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        await asyncio.wrap_future(self._closing)
        await runner.cleanup()

    def close(self) -> None:
        """Stop serving, and forget every case."""
        if not self._closing.done():
            self._closing.set_result(None)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def start(
    model: gw.Model | None = None,
    results: Mapping[str, gw.Explanation] | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
) -> Server:
    """Serve the page in the background, until `close` or the end of a `with` block.

    The arguments are those of `serve`. By default the port is any that is free.
    """
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        app = application(model, results or {}, guard.Names.of(host, listener.getsockname()[0]))
        stack.pop_all()
    return Server(app, listener)


def serve(
    model: gw.Model | None = None,
    results: Mapping[str, gw.Explanation] | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8765,
) -> None:
    """Print the page's address, and serve it until Ctrl-C.

    Args:
        model: An intervenable model. With neither a model nor results, the demo model is served.
        results: Results to browse, by name.
        host: The address to listen on. The page has no login.
        port: The port, or 0 for any that is free.
    """
    with start(model, results, host=host, port=port) as server:
        if not guard.is_loopback(host):
            print("The page has no login or encryption: whoever can reach this port can use it.")
        with contextlib.suppress(KeyboardInterrupt):
            print(f"Glasswork is at {server.url} (Ctrl-C stops it)", flush=True)
            while True:
                time.sleep(3600)


def _listen(host: str, port: int) -> socket.socket:
    if not host.strip():  # A socket would take that for every address.
        raise gw.SettingsError("host is empty. Give an address, such as 127.0.0.1.")
    if not 0 <= port < 2**16:
        raise gw.SettingsError(f"port must be from 0 to 65535, but is {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise gw.SettingsError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another port or host."
        ) from error
