"""What the server refuses, what it keeps, and how it starts and stops."""

import contextlib
import gc
import http.client
import itertools
import json
import struct
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import glasswork as gw
from glasswork_workbench import page
from glasswork_workbench.page import app, guard
from glasswork_workbench.page.cases import Case, Subject
from tests.plugins.workbench.page import subjects
from tests.plugins.workbench.page.visiting import Client, encoded, served, upload

FILES = [upload(subjects.picture())]


@pytest.fixture(scope="module")
def client():
    with served(subjects.probed_pictures()) as client:
        yield client


def alive(kind):
    gc.collect()
    return [one for one in gc.get_objects() if type(one) is kind]


def test_it_listens_on_loopback_under_a_strict_policy(client):
    assert client.url.startswith("http://127.0.0.1:")
    for path in ("/", "/static/main.js", "/api/page", "/nothing"):
        headers = client.request("GET", path)[1]
        assert "default-src 'none'" in headers["Content-Security-Policy"]
        assert "unsafe" not in headers["Content-Security-Policy"]
        assert headers["Cache-Control"] == "no-store"
    assert client.request("GET", "/static/..%2Fapp.py")[0] == 404
    assert client.request("GET", "/results/7")[0] == 404


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Host": "localhost.rebound.example:8765"},
        {"Host": "rebound.example@localhost"},
        {"Host": "192.0.2.1"},
        {"Host": ""},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Sec_Fetch_Site": "same-site", "Sec_Fetch_Dest": "iframe"},
    ],
)
def test_other_hosts_and_origins_are_refused(client, headers):
    for path in ("/", "/api/page", "/results/0"):
        assert client.request("GET", path, **headers)[0] == 403
    assert client.request("POST", "/api/cases", {"inputs": [FILES]}, **headers)[0] == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "LOCALHOST:9000", "Origin": "http://localhost:9000"},
        {"Host": "[::1]:8765"},
        {"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": "document"},
    ],
)
def test_tunnels_and_links_work(client, headers):
    assert client.request("GET", "/", **headers)[0] == 200


def test_the_names_of_a_wider_host():
    def allowed(names):
        hosts = ["ward.example:80", "192.0.2.1", "192.0.2.2", "rebound.example"]
        return [names.refusal("GET", {"Host": host}) is None for host in hosts]

    assert allowed(guard.Names.of("Ward.example", "192.0.2.1")) == [True, True, False, False]
    assert allowed(guard.Names.of("0.0.0.0", "0.0.0.0")) == [False, True, True, False]


def test_a_large_upload_is_refused_before_it_is_read(client):
    status, _, answer = client.request("POST", "/api/cases", b"", Content_Length=str(10**9))
    assert (status, answer["error"]) == (413, "A case may have 50 MB.")
    assert client.request("POST", "/api/cases", b"{}", Content_Type="text/plain")[0] == 415
    assert client.request("POST", "/api/cases", iter([b"{}"]))[0] == 415
    packed = zlib.compress(json.dumps({"inputs": [FILES]}).encode())
    assert client.request("POST", "/api/cases", packed, Content_Encoding="deflate")[0] == 400


def claiming(side):
    """Give a small PNG whose header claims a large picture."""
    data = bytearray(encoded(subjects.picture()))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return upload(bytes(data), "huge.png")


def test_pixels_and_views_are_counted_before_decoding(client):
    assert "huge.png has more than 80,000,000 pixels" in client.refusal([claiming(9000)])
    with served() as demo:
        assert "more than 24,000,000 pixels" in demo.refusal([claiming(5000)] * 10, [])
        assert "the most is 32" in demo.refusal(FILES * 33, [])
    assert "notes.txt is not an image" in client.refusal([upload(b"text", "notes.txt")])
    assert "Cannot read" in client.refusal([upload(encoded(subjects.picture())[:100])])


JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "data", "0"]), inner)
    ),
    max_leaves=5,
)


@given(JSON)
def test_any_request_gets_an_answer_in_words(client, value):
    case = client.open(FILES)["id"]
    for path in ("cases", "source", f"cases/{case}/prediction", f"cases/{case}/next"):
        for body in ({"inputs": [[value]], "given": value, "column": 0}, json.dumps(value)):
            status, _, answer = client.request("POST", f"/api/{path}", body)
            assert status == 200 or (status in (400, 422) and answer["error"]), answer


def test_the_body_runs_once_for_a_case(client):
    case, passes = client.open(FILES), []

    convolve = nn.Conv2d._conv_forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.Conv2d, "_conv_forward", lambda *a: passes.append(1) or convolve(*a))
        assert client.predict(case, {0: 1}) != client.predict(case, {0: 0})
        assert client.rank(case, {0: 1})
        assert not passes
        client.open(FILES)
        assert passes == [1]


def test_an_upload_reaches_no_file_and_is_not_kept():
    written, watching = [], [True]

    def audit(event, arguments):
        writes = event == "open" and arguments[2] & 3 and "__pycache__" not in str(arguments[0])
        if watching and (writes or event.startswith("tempfile")):
            written.append(arguments)

    large = subjects.picture().resize((1531, 1531))
    body = json.dumps({"inputs": [[upload(large, format="bmp")]], "column": 0})
    with (
        served(subjects.probed_pictures()) as client,
        contextlib.closing(http.client.HTTPConnection(client.address)) as link,
    ):
        sys.addaudithook(audit)
        for path in ("/api/source", "/api/cases"):
            link.request("POST", path, body, {"Content-Type": "application/json"})
            assert "error" not in json.load(link.getresponse())
        watching.clear()
        time.sleep(0.1)  # The worker drops its job just after it has answered.
        assert [one for one in alive(Image.Image) if one.size == large.size] == [large]
        assert not any(request._read_bytes for request in alive(web.Request))
    assert written == []


def test_cases_are_forgotten(monkeypatch):
    def known(case):
        return (
            client.request("POST", f"/api/cases/{case['id']}/prediction", {"given": {}})[0] == 200
        )

    before = len(alive(Case))
    with served(subjects.probed_pictures()) as client:
        cases = [client.open(FILES) for _ in range(app.MOST_CASES + 1)]
        assert list(map(known, cases)) == [False] + [True] * app.MOST_CASES
        client.request("DELETE", f"/api/cases/{cases[1]['id']}")
        assert not known(cases[1])
        monkeypatch.setattr(app, "IDLE_SECONDS", 0)
        assert not known(client.open(FILES))
    assert len(alive(Case)) == before


def test_a_ranking_gives_way_to_a_correction(client, monkeypatch):
    case, ranking, arrived = client.open(FILES), threading.Event(), threading.Event()
    explain, find = gw.explain, app.Desk._case

    def held(*arguments, **settings):
        monkeypatch.setattr(app.Desk, "_case", lambda *a: arrived.set() or find(*a))
        ranking.set()
        arrived.wait(60)
        return explain(*arguments, **settings)

    monkeypatch.setattr(gw, "explain", held)
    with ThreadPoolExecutor(1) as pool:
        ranked = pool.submit(client.rank, case, {})
        ranking.wait(60)
        assert client.predict(case, {0: 1})
        assert ranked.result() is None


def test_a_ranking_that_is_stopped_anywhere_leaves_the_case_as_it_was():
    case, calls = Subject.of(subjects.probed_pictures()).open([FILES]), itertools.count()
    ranked, corrected = case.rank({}, lambda: next(calls) >= 0), case.correct({"0": 1})
    total = next(calls)
    for stop in range(0, total * 9 // 10, total // 40):
        assert case.rank({}, iter([True] * stop + [False]).__next__) is None
        assert case.correct({"0": 1}) == corrected
    assert case.rank({}, lambda: True) == ranked


def test_serve_prints_its_address_and_stops_at_ctrl_c(monkeypatch, capsys):
    def visit(seconds):
        url = capsys.readouterr().out.split()[3]
        visitor = Client(type("Printed", (), {"url": url}))
        assert visitor.ask("page")["model"] is None
        assert visitor.request("POST", "/api/cases", {})[0] == 404
        raise KeyboardInterrupt

    results, before = {"report": subjects.table().report}, threading.active_count()
    monkeypatch.setattr(time, "sleep", visit)
    page.serve(None, results, port=0)
    assert threading.active_count() <= before


def test_a_bad_address_or_result_is_named(client):
    taken = int(client.address.partition(":")[2])
    for options in ({"port": taken}, {"port": 70000}, {"host": ""}):
        with pytest.raises(gw.SettingsError, match=r"port|host"):
            page.start(**options)
    with pytest.raises(gw.DataError, match="not an Explanation"):
        page.start(None, {"numbers": [1, 2]})
