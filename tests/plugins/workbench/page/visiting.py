"""Two ways to visit a page that a test has started: by plain requests, and in Chromium."""

import base64
import contextlib
import http.client
import io
import json
import os
import shutil
from urllib.parse import urlsplit

import numpy as np
import pytest

from glasswork_workbench import page


class Client:
    def __init__(self, server):
        self.url, self.address = server.url, urlsplit(server.url).netloc

    def request(self, method, path, body=None, **headers):
        """Give the status, the headers and the body. `Sec_Fetch_Site` is sent with hyphens."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        body = json.dumps(body) if isinstance(body, dict) else body
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=120)) as link:
            link.request(method, path, body, {"Content-Type": "application/json", **headers})
            response = link.getresponse()
            text = response.read().decode()
        is_json = "json" in response.headers["Content-Type"]
        return response.status, response.headers, json.loads(text) if is_json else text

    def ask(self, path, status=200, **body):
        found, _, answer = self.request("POST" if body else "GET", f"/api/{path}", body or None)
        assert found == status, answer
        return answer if status == 200 else answer["error"]

    def open(self, *inputs):
        return self.ask("cases", inputs=inputs)

    def refusal(self, *inputs):
        return self.ask("cases", 422, inputs=inputs)

    def predict(self, case, given):
        answer = self.ask(f"cases/{case['id']}/prediction", given=given)
        return [row["now"] for row in answer["prediction"]["rows"]]

    def rank(self, case, given):
        return self.ask(f"cases/{case['id']}/next", given=given)["ranked"]

    def locate(self, column, *inputs):
        return self.ask("source", inputs=inputs, column=column)["parts"]


@contextlib.contextmanager
def served(model=None, results=None):
    with page.start(model, results) as server:
        yield Client(server)


def encoded(value, format="png", **options):
    """Give the bytes of the file of an image or array."""
    file = io.BytesIO()
    np.save(file, value) if isinstance(value, np.ndarray) else value.save(file, format, **options)
    return file.getvalue()


def upload(value, name="file", **options):
    data = value if isinstance(value, bytes) else encoded(value, **options)
    return {"name": name, "data": base64.b64encode(data).decode()}


@contextlib.contextmanager
def chromium():
    """Launch the Chromium on PATH. Without it, skip, or fail if GLASSWORK_BROWSER is set."""
    missing = pytest.fail if os.environ.get("GLASSWORK_BROWSER") else pytest.skip
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("Chromium is not on PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("Playwright is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-gpu", "--disable-quic"]
        )
