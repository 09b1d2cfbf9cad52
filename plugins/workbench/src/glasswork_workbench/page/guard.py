"""Keeping other web sites away from the page, and the page away from them."""

import ipaddress
import re
import socket
from collections.abc import Mapping
from typing import Self

import attrs
from aiohttp import web

EVERYWHERE = ("0.0.0.0", "::")

_LOCKED = "default-src 'none'; base-uri 'none'; form-action 'none'; "
# A result brings its own style element, and may run nothing.
FRAME_POLICY = _LOCKED + (
    "style-src 'self' 'unsafe-inline'; img-src data:; frame-ancestors 'self'; "
    "sandbox allow-same-origin"
)
_HEADERS = {
    "Content-Security-Policy": _LOCKED
    + "script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "frame-src 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?", re.ASCII)


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    """Tell whether only this machine can reach a host."""
    return host == "localhost" or ((address := _address(host)) is not None and address.is_loopback)


@attrs.frozen
class Names:
    """The hosts by which the page may be addressed.

    A site could point a name of its own at this machine, and would then share the page's origin. It
    cannot do that with a numeric address. The port is free, so that tunnels work.
    """

    known: frozenset[str]
    any_address: bool

    @classmethod
    def of(cls, host: str, bound: str) -> Self:
        """Allow loopback, the host that was asked for, and the address that it stands for."""
        own = [socket.gethostname()] if bound in EVERYWHERE else [host, bound]
        known = frozenset(name.lower() for name in ("localhost", "127.0.0.1", "::1", *own))
        return cls(known, bound in EVERYWHERE)

    def refusal(self, method: str, headers: Mapping[str, str]) -> str | None:
        """Say why a request is refused, if it is."""
        host = headers.get("Host", "").lower()
        name = (match[1] or match[2]) if (match := _HOST.fullmatch(host)) else ""
        if name not in self.known and not (self.any_address and _address(name)):
            return "This host name is not served. Use the address that Glasswork printed."
        visit = method == "GET" and headers.get("Sec-Fetch-Dest") == "document"
        foreign = headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
        if headers.get("Origin") not in (None, f"http://{host}") or (foreign and not visit):
            return "Requests from other sites are refused."
        return None


async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
    """Give every response the page's policies, except where it has its own."""
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
