"""The page in Chromium."""

import contextlib

import numpy as np
import pandas as pd
import pytest

import glasswork as gw
from glasswork_workbench import page
from tests.plugins.workbench.page import subjects
from tests.plugins.workbench.page.visiting import Client, chromium, encoded

FRAME = pd.DataFrame({"crp": [55.0], "pain": [0.3], "ward": ["west"]})
MARKUP = '<img src=x onerror="document.title=1"><b>&amp;'
PASTE = """(field, text) => {
  const clipboardData = new DataTransfer();
  clipboardData.setData("text/plain", text);
  field.dispatchEvent(new ClipboardEvent("paste", {clipboardData, bubbles: true}));
}"""
UNNAMED = """() => [...document.querySelectorAll("button, input, select, textarea, iframe, img")]
  .filter((e) => !(e.ariaLabel || e.labels?.length || e.textContent || e.title))
  .filter((e) => !e.hasAttribute("alt"))
  .map((e) => e.outerHTML)"""
FOCUSED = """() => {
  const e = document.activeElement, label = e.labels?.[0] ?? e;
  return e.ariaLabel ?? (label.firstElementChild?.textContent || label.textContent);
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Open a page, and watch for outside requests, console errors and controls without a name."""
    tab, problems = browser.new_page(viewport={"width": 1400, "height": 900}), []
    tab.set_default_timeout(60_000)
    tab.on("pageerror", lambda error: problems.append(error))
    tab.on("console", lambda line: "Failed to load" in line.text or problems.append(line.text))
    with contextlib.ExitStack() as stack:

        def open_page(model=None, results=None):
            tab.server = stack.enter_context(page.start(model, results))
            own = tab.server.url, "data:"
            tab.on("request", lambda sent: sent.url.startswith(own) or problems.append(sent.url))
            tab.goto(tab.server.url)
            return tab

        yield open_page
        problems += tab.evaluate(UNNAMED)
        tab.close()
    assert problems == []


def shows(tab, selector, text):
    tab.locator(selector, has_text=text).first.wait_for()


def shows_prediction(tab, **corrections):
    share = float(subjects.table().intervene(FRAME, corrections).sigmoid())
    shows(tab, ".classes li:last-child", f"ill{100 * share:.1f}%")


def tab_to(tab, name, key="Tab"):
    """Press Tab until the control with this name has the focus."""
    for _ in range(60):
        tab.keyboard.press(key)
        if tab.evaluate(FOCUSED) == name:
            return
    pytest.fail(f"Tab does not reach {name}")


def enter_row(tab):
    tab.get_by_label("crp").evaluate(PASTE, "Ward\tid\tCRP\tpain\r\n WEST\t7\t55\t0,3\r\n")
    tab.get_by_role("button", name="Read case").click()
    shows_prediction(tab)


def test_the_demo_shows_everything_at_once_at_any_width(visit):
    tab = visit()
    shows(tab, "#demo", "synthetic")
    shows(tab, "#next li:first-child", "Free fluid")
    shows(tab, ".source .cells", "CRP")
    assert tab.locator(".source .map").count() == 3
    assert tab.locator(".concept path").count() == 10
    tab.get_by_role("button", name="An unremarkable case").click()
    shows(tab, ".headline", "No appendicitis")
    for width in (320, 800):
        tab.set_viewport_size({"width": width, "height": 700})
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        tab.get_by_role("button", name="Source of Systemic inflammation").focus()
        assert 0 <= tab.locator(".headline").bounding_box()["y"] < 700


def test_a_whole_visit_by_keyboard(visit):
    tab = visit(subjects.table())
    keys = tab.keyboard
    tab.get_by_label("crp").wait_for()
    tab_to(tab, "crp")
    for text in ("55", "0,3", "w"):
        keys.type(text)
        keys.press("Tab")
    keys.press("Enter")
    shows_prediction(tab)

    tab_to(tab, "no")
    keys.press("ArrowRight")
    shows_prediction(tab, fluid=1)
    shows(tab, "#announcer", "before your corrections")
    tab_to(tab, "Probability that fluid is yes", "Shift+Tab")
    keys.press("PageDown")
    shows_prediction(tab, fluid=0.9)
    tab_to(tab, "Source of fluid")
    keys.press("Enter")
    shows(tab, ".source li:first-child", "crp 55")
    tab_to(tab, "intact")
    keys.press("Space")
    tab_to(tab, "size")
    keys.type("8,5\n")
    shows_prediction(tab, fluid=0.9, wall="intact", size=8.5)
    shows(tab, "#next", "No other concept")
    assert tab.locator(".corrected").count() == 3

    tab_to(tab, "Undo size")
    keys.press("Enter")
    shows_prediction(tab, fluid=0.9, wall="intact")
    shows(tab, "#next li", "size")
    tab_to(tab, "size")
    keys.press("Enter")
    assert tab.evaluate("document.activeElement.placeholder") == "Enter a value"
    tab_to(tab, "Reset corrections", "Shift+Tab")
    keys.press("Enter")
    shows_prediction(tab)
    assert tab.locator(".corrected, #concepts :checked:is(input)").count() == 0


def test_what_is_shown_always_belongs_together(visit):
    tab = visit(subjects.table())
    size, fluid = tab.get_by_label("size", exact=True), tab.get_by_role("radiogroup", name="fluid")
    with tab.expect_response("**/api/cases") as opened:
        enter_row(tab)
    size.fill("wide")
    size.press("Enter")
    shows(tab, "#concept-error", "size must be a number")
    tab.locator("#concepts .corrected").wait_for(state="detached")
    assert size.input_value() == ""

    # The server forgets the case, and the page reads it again.
    Client(tab.server).request("DELETE", f"/api/cases/{opened.value.json()['id']}")
    fluid.get_by_text("no").click()
    shows_prediction(tab, fluid=0)

    tab.get_by_label("crp").press("Enter")  # The case is unchanged, and keeps its correction.
    assert tab.locator(".corrected").count() == 1

    tab.get_by_label("crp").evaluate(PASTE, "CRP (mg/l)\tpain\n55\t0,3")
    shows(tab, "#form-error", "lacks crp, ward")

    tab.get_by_label("crp").fill("high")
    assert not tab.locator("#prediction").is_visible()
    tab.keyboard.press("Enter")
    shows(tab, "#form-error", "crp must be a number")

    enter_row(tab)
    tab.server.close()
    fluid.get_by_text("yes").click()
    shows(tab, "#concept-error", "Is it still running?")
    assert tab.locator(".corrected").count() == 0


def test_uploading_and_removing_a_picture(visit):
    tab = visit(subjects.probed_pictures())
    picker = tab.locator("[type=file]")
    picker.set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"text"})
    shows(tab, "#form-error", "a.png is not an image")
    picture = encoded(subjects.picture())
    picker.set_input_files({"name": MARKUP, "mimeType": "image/png", "buffer": picture})
    tab.get_by_role("button", name="Source of bright").click()
    tab.get_by_label("Heat map", exact=True).uncheck()
    assert not tab.locator(".overlay").is_visible()
    assert tab.locator(".files span").all_text_contents() == [MARKUP]
    with tab.expect_request(lambda sent: sent.method == "DELETE"):
        tab.get_by_role("button", name="Remove").click()
    shows(tab, "#waiting", "Enter a case")


def test_names_stay_text_among_many_concepts_levels_and_views(visit):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({MARKUP: rng.normal(size=80), "kind": rng.choice([MARKUP, "plain"], 80)})
    concepts = {MARKUP: pd.qcut(x[MARKUP], 6, [f"{MARKUP}{i}" for i in range(6)])}
    concepts |= {f"sign {i}": x[MARKUP] > i / 12 for i in range(12)}
    y = np.where(x[MARKUP] > 0, MARKUP, "other")
    data = gw.Data([x.iloc[[i]] for i in range(80)], y=y, concepts=concepts)
    model = gw.fit("concept_bottleneck", data, **subjects.QUICK)
    tab = visit(model, {MARKUP: model.report})
    tab.get_by_role("button", name="Add a view").click()
    tab.keyboard.type("1\n")
    tab.locator("#concepts select").select_option(index=3)
    shows(tab, "#state", "1 correction")
    tab.get_by_role("button", name=f"Source of {MARKUP}").click()
    shows(tab, ".source .cells", MARKUP)
    shows(tab, ".source h4", f"{MARKUP}2")
    tab.get_by_label("Find a concept").fill("SIGN 1")
    assert tab.locator(".concept:visible h3").all_text_contents() == [
        "sign 1",
        "sign 10",
        "sign 11",
    ]

    tab.get_by_role("link", name="Saved results").click()
    shows(tab.frame_locator("iframe"), "td", MARKUP)
    assert tab.locator("#panes h2").all_text_contents() == [MARKUP]
    assert [frame.locator("b, [onerror]").count() for frame in tab.frames] == [0, 0]
    assert tab.title() == "Glasswork"


def test_results_side_by_side_without_a_model(visit):
    model = subjects.table()
    results = {
        name: gw.explain("next_concept", model, FRAME) for name in ("before", "after", "later")
    }
    tab = visit(None, results)
    for position in (0, 1):
        shows(tab.frame_locator("iframe").nth(position), "th", "wall")
    first, second = (frame.bounding_box() for frame in tab.locator("iframe").all())
    assert first["y"] == second["y"]
    assert first["x"] + first["width"] < second["x"]
    tab.get_by_role("checkbox", name="before").uncheck()
    tab.get_by_role("checkbox", name="later").check()
    tab.get_by_role("checkbox", name="before").check()
    assert tab.locator("#panes h2").all_text_contents() == ["before", "after", "later"]
    assert not tab.locator("#case-view").is_visible()
