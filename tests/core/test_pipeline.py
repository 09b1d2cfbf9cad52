import re

import attrs
import pytest
import torch
from torch.testing import assert_close

import glasswork as gw
from glasswork.testing import assert_same, example
from tests import models
from tests.core.toy import Negate

pytestmark = pytest.mark.usefixtures("toy_plugin")


@attrs.frozen(kw_only=True)
class Failing(Negate):
    error: type = gw.setting(ValueError, "What to raise.")

    def edit(self, model, data):
        raise self.error("<i>no luck</i>")


def audit():
    steps = gw.Pipeline().explain("before", "scaled").edit("flipped", "negate")
    return steps.explain("after", "scaled", model="flipped")


def test_before_and_after_explain_the_same_class():
    module, data = example()
    results = audit().run(module, fit=data, explain=data)
    assert list(results) == ["before", "flipped", "after"]
    assert_close(results["after"].target, results["before"].target)
    assert_close(results["after"].values, -results["before"].values)
    assert set(audit().graph.successors("input")) == {"before", "flipped"}


def test_a_fitted_model_is_explained_without_an_input_model():
    data = example()[1]
    steps = gw.Pipeline().explain("why", "scaled", model="fitted").fit("fitted", "logistic")
    results = steps.run(fit=data, explain=data)
    assert_close(results["why"].target, results["fitted"].predict(data).argmax(1))


@pytest.mark.parametrize("budget", [2**20, 0])
def test_shared_activations_are_computed_once_within_the_budget(budget):
    module, x = models.mlp(), torch.randn(40, 6)
    seen, steps = models.count_rows(module[0]), gw.Pipeline()
    for name in "abc":
        steps = steps.explain(name, "scaled", layer="1")
    results = steps.run(module, explain=x, cache_bytes=budget)
    assert seen.count(40) == (2 if budget else 9)
    assert_same(results["c"], gw.explain("scaled", module, x, layer="1"))


@pytest.mark.parametrize(
    ("extend", "message"),
    [
        (lambda p: p.explain("x", "scaled", model="fliped"), "Did you mean 'flipped'"),
        (lambda p: p.explain("x", "scaled", model="before"), "Unknown fit or edit"),
        (lambda p: p.edit("x", "negate", model="y").edit("y", "negate", model="x"), "wait for"),
        (lambda p: p.explain("x", "scaled", layer="9"), "Step 'x': Unknown layer"),
        (lambda p: p.fit("x", "logistic"), "Step 'x': logistic needs y"),
        (lambda p: p.explain("before", "scaled"), "is taken"),
        (lambda p: p.explain("x", "negate"), r"gw\.edit"),
    ],
)
def test_is_checked_before_anything_runs(extend, message):
    module, x = models.mlp(), torch.randn(4, 6)
    seen = models.count_rows(module[0])
    with pytest.raises(gw.GlassworkError, match=message):
        extend(audit()).run(module, fit=x, explain=x)
    assert seen == []


def test_finished_steps_survive_a_failure_and_the_report_shows_all(tmp_path):
    module, data = example()
    steps = audit().edit("<script>", Failing()).explain("never", "scaled", model="<script>")
    with pytest.raises(gw.PipelineError, match="no luck") as caught:
        steps.run(module, fit=data, explain=data)
    results = caught.value.results
    assert (list(results), list(results.failed)) == (list(audit().graph)[:3], ["<script>", "never"])
    results.report(tmp_path / "audit.html")
    page = (tmp_path / "audit.html").read_text("utf-8")
    assert page.count("data:image/png") == 3
    assert "&lt;b&gt;negated" in page
    assert not re.search(r"<(script|i|b)>|https?://|could not be shown", page)
    gw.save(results, tmp_path / "audit.glass")
    assert_same(dict(results), dict(gw.load(tmp_path / "audit.glass")))


def test_finished_steps_survive_an_interrupt():
    module, data = example()
    with pytest.raises(KeyboardInterrupt) as caught:
        audit().edit("x", Failing(error=KeyboardInterrupt)).run(module, fit=data, explain=data)
    assert list(caught.value.results) == ["before", "flipped"]
