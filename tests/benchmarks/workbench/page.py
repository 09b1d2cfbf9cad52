"""How soon the page answers, measured in Chromium."""

import os
import statistics
import time
import warnings

import numpy as np
import timm

import glasswork as gw
from glasswork_workbench import page
from tests import pretrained
from tests.benchmarks.timing import clock, table, timed
from tests.plugins.workbench.page.visiting import Client, chromium, encoded

CHANGES, PAUSE_MS, ROWS = 30, 200, 24
# From the time stamp of a click to the first task after the frame that has the prediction.
WATCH = """() => {
  window.times = [];
  let changed = null;
  const clicked = (event) => event.target.closest(".choice") && (changed ??= event.timeStamp);
  addEventListener("click", clicked, true);
  new MutationObserver(() => {
    const [started, channel] = [changed, new MessageChannel()];
    changed = null;
    channel.port1.onmessage = () => times.push(performance.now() - started);
    if (started !== null) requestAnimationFrame(() => channel.port2.postMessage(0));
  }).observe(document.getElementById("prediction"), { childList: true });
}"""
PLACE = """(label) => {
  label.scrollIntoView({ block: "nearest" });
  const { x, y } = label.getBoundingClientRect();
  return [x + 10, y + 10];
}"""


def photographs(count):
    """Give turned copies of one photograph, with concepts that follow from the angle."""
    photo, angles = pretrained.photograph(), np.linspace(0, 360, ROWS, endpoint=False)
    concepts = {f"sign {k}": (angles + 360 * k / count) % 360 < 180 for k in range(count)}
    return [photo.rotate(angle) for angle in angles], concepts


def subjects():
    """Yield a name, a model, and a case as one row of its input."""
    resnet = timm.create_model("resnet50.a1_in1k", pretrained=True)
    photos, concepts = photographs(112)
    data = gw.Data([[photo] for photo in photos], y=concepts["sign 0"], concepts=concepts)
    model = gw.fit("concept_bottleneck", data, backbone=resnet)
    yield "Bottleneck on ResNet-50, 4 views, 112 concepts", model, photos[:4]

    photos, concepts = photographs(16)
    data = gw.Data(photos, concepts=concepts)
    for layer in ("layer4", "layer3"):
        model = gw.edit("concept_probe", resnet, data, layer=layer)
        yield f"ResNet-50 probed at `{layer}`, 16 concepts", model, photos[0]

    module, tokenizer = pretrained.hugging_face(pretrained.SENTIMENT)
    words = ["kind", "superb", "quick", "rude", "awful", "slow"]
    texts = [
        f"The {who} was {word}." for word in words for who in ("nurse", "ward", "meal", "porter")
    ]
    data = gw.Data(texts, concepts={word: [word in text for text in texts] for word in words})
    wrapped = gw.wrap(module, preprocess=tokenizer)
    model = gw.edit("concept_probe", wrapped, data, layer="distilbert.transformer.layer.4")
    yield "DistilBERT probed before its last block, 62 tokens", model, " ".join(texts[::2])


def enter(tab, case):
    if isinstance(case, str):
        tab.get_by_role("textbox").fill(case)
        tab.get_by_role("button", name="Read case").click()
        return
    views = case if isinstance(case, list) else [case]
    files = [
        {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": encoded(v, "jpeg")} for v in views
    ]
    tab.locator("[type=file]").set_input_files(files)


def change(tab, number):
    """Click the other answer of one of four concepts. Give the milliseconds until it is painted."""
    tab.evaluate("times = []")
    label = tab.locator(".choice").nth(number % 4).locator("label").nth(number // 4 % 2)
    tab.mouse.click(*label.evaluate(PLACE))
    while True:  # The pause is long enough for a ranking to start, which the next click meets.
        tab.wait_for_timeout(PAUSE_MS)
        if times := tab.evaluate("times"):
            return times[0]


def spent(browser):
    """Give the processor seconds of all of the browser's processes."""
    found = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")
    return sum(process["cpuTime"] for process in found["processInfo"])


def until(tab, selector, action):
    """Give the server's seconds until something shows."""
    started = clock()
    action()
    tab.locator(selector).first.wait_for()
    return clock() - started


def measure(browser, model, case):
    with page.start(model) as server, browser.new_page() as tab:
        tab.set_default_timeout(300_000)
        tab.goto(server.url)
        with tab.expect_response("**/api/cases") as response:
            reading = until(tab, ".headline", lambda: enter(tab, case))
        tab.evaluate(WATCH)
        before = spent(browser)
        times = [change(tab, number) for number in range(CHANGES)]
        drawing = (spent(browser) - before) / CHANGES
        tab.locator("#next[aria-busy=false]").wait_for()
        sources, beside = tab.get_by_text("Source", exact=True), []
        source = until(tab, ".source figure", sources.first.click)
        for k in (1, 2):
            sources.nth(k).click()
            beside.append(change(tab, CHANGES + k - 1))
            tab.locator(".source figure").nth(k).wait_for()
        opened, client = response.value.json(), Client(server)
        request = timed(lambda: client.predict(opened, {0: 0, 1: 1}), 9)[0]
        method = tab.locator(".source figcaption small").first.text_content()
    whole = timed(lambda: model.intervene([case], {model.concepts.names[0]: 0}))[0]
    painted = statistics.median(times), float(np.quantile(times, 0.9)), max(times), max(beside)
    milliseconds = (
        f"{value:.0f}" for value in (*painted, *(1000 * s for s in (request, drawing, whole)))
    )
    return *milliseconds, f"{reading:.2f}", f"{source:.2f} ({method})"


def main():
    warnings.simplefilter("ignore")
    started = time.process_time()
    page.start().close()
    print(f"The demo starts in {time.process_time() - started:.2f} s after the imports.\n")
    header = ["Model", "Change to paint, ms: median", "90th percentile", "Most"]
    header += ["Most while a source is traced"]
    header += [
        "Processor ms: server",
        "Browser",
        "`intervene`, ms",
        "Reading a case, s",
        "A source, s",
    ]
    with chromium() as browser:
        table(header, [(name, *measure(browser, *rest)) for name, *rest in subjects()])
    print(f"Load average: {os.getloadavg()[0]:.1f}")
