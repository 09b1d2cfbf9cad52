"""The page's routes, and the little that is kept between requests."""

import asyncio
import json
import logging
import secrets
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

import glasswork as gw
from glasswork_workbench.page import demo, guard, inputs, sources
from glasswork_workbench.page.cases import Case, Subject

T = TypeVar("T")

IDLE_SECONDS, MOST_CASES = 600.0, 8
_MOST_UPLOADS, _SPARE_BYTES = 4, 1_000_000
_MOST_BODY = inputs.MOST_BYTES * 4 // 3 + _SPARE_BYTES  # Files come in base 64.
_STATIC = Path(__file__).with_name("static")
# The system's own table of types is not used, as on Windows it may call scripts plain text.
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_FRAME = (
    '<!doctype html><html lang="en"><title>Result</title>'
    '<link rel="stylesheet" href="../static/frame.css">'
)


class _RefusalError(Exception):
    """A request that is not answered: its HTTP status, and the reason."""


class Desk:
    """Answers the requests about one model.

    A view of a model is not safe for threads, so cases are read, corrected and ranked on one.
    Attributions run on another, where they hold up no correction.
    """

    def __init__(self, subject: Subject, slow: ThreadPoolExecutor) -> None:
        self.subject, self.slow = subject, slow
        self.quick = ThreadPoolExecutor(1, "glasswork case")
        self.cases: dict[str, tuple[Case, asyncio.TimerHandle]] = {}
        self.uploads = asyncio.Semaphore(_MOST_UPLOADS)
        self.urgent = 0  # Counts the requests to which a ranking gives way.

    def _keep(self, key: str, case: Case) -> None:
        """Keep a case as the newest, until it has been idle for too long or newer ones crowd it."""
        self._forget(key)
        timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._forget, key)
        self.cases[key] = case, timer
        if len(self.cases) > MOST_CASES:
            self._forget(next(iter(self.cases)))

    def _forget(self, key: str) -> None:
        if key in self.cases:
            self.cases.pop(key)[1].cancel()

    def _case(self, request: web.Request) -> Case:
        if (key := request.match_info["case"]) not in self.cases:
            raise _RefusalError(410, "This case has been forgotten. Read it again.")
        self._keep(key, case := self.cases[key][0])
        return case

    async def open(self, request: web.Request) -> web.Response:
        """Read a case, and keep the model's state at its concepts."""
        async with self.uploads:
            body = await _body(request, _MOST_BODY)
            self.urgent += 1
            case = await _on(self.quick, self.subject.open, body.get("inputs"))
        described = await _on(self.quick, case.describe)
        self._keep(key := secrets.token_urlsafe(), case)
        return web.json_response({"id": key, **described})

    async def close(self, request: web.Request) -> web.Response:
        """Forget a case."""
        self._forget(request.match_info["case"])
        return web.json_response({})

    async def correct(self, request: web.Request) -> web.Response:
        """Predict under corrections."""
        given = (await _body(request, _SPARE_BYTES)).get("given")
        self.urgent += 1
        return web.json_response(await _on(self.quick, self._case(request).correct, given))

    async def rank(self, request: web.Request) -> web.Response:
        """Rank the concepts. The answer is null if a correction came in between."""
        given, urgent = (await _body(request, _SPARE_BYTES)).get("given"), self.urgent
        case = self._case(request)
        ranked = await _on(self.quick, case.rank, given, lambda: self.urgent == urgent)
        return web.json_response({"ranked": ranked})

    async def locate(self, request: web.Request) -> web.Response:
        """Attribute a concept. The input is not kept here, so the browser sends it again."""
        async with self.uploads:
            body = await _body(request, _MOST_BODY)
            arguments = self.subject, body.get("inputs"), body.get("column")
            return web.json_response({"parts": await _on(self.slow, sources.locate, *arguments)})

    async def clear(self, _: web.Application) -> None:
        """Forget every case, and stop the thread."""
        self.urgent += 1
        for key in list(self.cases):
            self._forget(key)
        self.quick.shutdown(wait=False, cancel_futures=True)


async def _on(thread: ThreadPoolExecutor, function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.wrap_future(thread.submit(function, *arguments))


async def _body(request: web.Request, most: int) -> dict[str, Any]:
    """Read a JSON object in memory. `request.json` would keep it while the connection is open."""
    if request.content_type != "application/json" or request.content_length is None:
        raise _RefusalError(415, "Send JSON of a stated length.")
    if request.content_length > most:
        raise _RefusalError(413, f"A case may have {inputs.MOST_BYTES // 10**6} MB.")
    try:
        return dict(json.loads(await request.content.read()))
    except (ValueError, TypeError, RecursionError) as error:
        raise _RefusalError(400, "The request is not a JSON object.") from error


def application(
    model: gw.Model | None, results: Mapping[str, gw.Explanation], names: guard.Names
) -> web.Application:
    """Build the page for a model, for results, or for the demo."""
    samples = []
    if model is None and not results:
        model, samples = demo.model(), demo.samples()
    shown = _browsable(model, results)
    subject = None if model is None else Subject.of(model)
    slow, drawn = ThreadPoolExecutor(1, "glasswork plots"), dict[int, str]()
    page = {
        "model": subject and subject.describe(),
        "results": [{"name": n, "method": r.provenance and r.provenance.method} for n, r in shown],
        "samples": samples,
    }
    files = {file.name: file for file in _STATIC.iterdir() if file.suffix in _TYPES}

    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if refusal := names.refusal(request.method, request.headers):
                raise _RefusalError(403, refusal)
            return await handler(request)
        except (web.HTTPException, ConnectionError):
            raise
        except _RefusalError as error:
            status, message = error.args
        except gw.GlassworkError as error:
            status, message = 422, str(error)
        except Exception as error:
            logging.getLogger(__name__).exception("%s failed", request.method)
            status, message = 500, f"That failed. {type(error).__name__}: {error}"
        return web.json_response({"error": message}, status=status)

    async def static(request: web.Request) -> web.Response:
        if (file := files.get(request.match_info.get("name", "index.html"))) is None:
            raise web.HTTPNotFound
        return web.Response(text=file.read_text("utf-8"), content_type=_TYPES[file.suffix])

    async def describe(_: web.Request) -> web.Response:
        return web.json_response(page)

    async def result(request: web.Request) -> web.Response:
        if (position := int(request.match_info["position"])) >= len(shown):
            raise web.HTTPNotFound
        if position not in drawn:
            drawn[position] = _FRAME + await _on(slow, shown[position][1]._repr_html_)
        headers = {"Content-Security-Policy": guard.FRAME_POLICY}
        return web.Response(text=drawn[position], content_type="text/html", headers=headers)

    async def stop(_: web.Application) -> None:
        slow.shutdown(wait=False, cancel_futures=True)

    app = web.Application(middlewares=[guarded])
    app.on_response_prepare.append(guard.add_headers)
    app.on_cleanup.append(stop)
    app.router.add_get("/", static)
    app.router.add_get("/static/{name}", static)
    app.router.add_get("/api/page", describe)
    app.router.add_get("/results/{position:[0-9]{1,9}}", result)
    if subject is not None:
        desk = Desk(subject, slow)
        app.on_cleanup.append(desk.clear)
        app.router.add_post("/api/cases", desk.open)
        app.router.add_delete("/api/cases/{case}", desk.close)
        app.router.add_post("/api/cases/{case}/prediction", desk.correct)
        app.router.add_post("/api/cases/{case}/next", desk.rank)
        app.router.add_post("/api/source", desk.locate)
    return app


def _browsable(
    model: gw.Model | None, results: Mapping[str, gw.Explanation | gw.Model]
) -> list[tuple[str, gw.Explanation]]:
    """List the results, with a report in place of each model, and the served model's own."""
    shown = []
    for name, value in results.items():
        if (result := value.report if isinstance(value, gw.Model) else value) is None:
            continue
        if not isinstance(result, gw.Explanation):
            raise gw.DataError(f"results[{name!r}] is {type(value).__name__}, not an Explanation.")
        shown.append((str(name), result))
    report = model.report if isinstance(model, gw.Model) else None
    if report is not None and all(report is not result for _, result in shown):
        shown.append(("This model on held-out cases", report))
    return shown
