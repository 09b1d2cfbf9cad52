import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import glasswork as gw
from glasswork.testing import assert_same, example, untouched
from tests import models

pytestmark = pytest.mark.usefixtures("toy_plugin")


class Pickling:
    """Sends everything through pickle, as a cluster would."""

    def __init__(self):
        self.pieces = 0

    def map(self, function, items):
        for item in items:
            self.pieces += 1
            remote, piece = pickle.loads(pickle.dumps((function, item)))
            yield pickle.loads(pickle.dumps(remote(piece)))


def test_names_and_ids_reach_the_result():
    frame = pd.DataFrame(np.ones((2, 6)), columns=list("abcdef"), index=["ann", "bo"])
    model = gw.wrap(models.mlp(), classes=["x", "y", "z"])
    result = gw.explain("scaled", model, frame, target="z")
    assert result.dims == ("row", "feature")
    assert (result.target.tolist(), result.labels) == ([2, 2], [["z"], ["z"]])
    assert result.to_frame().loc["bo", "f"] == result.values[1, 5]


def test_per_row_targets_follow_their_rows_across_batches():
    net, x, target = models.mlp(), torch.randn(2500, 6), torch.randint(3, (2500,))
    result = gw.explain("scaled", net, x, target=target)
    assert_close(result.values, net(x).gather(1, target[:, None]) * x)
    assert result.ids.tolist() == list(range(2500))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("shape", [(), (1,), (3,), (4, 3)])
def test_the_resolved_target_is_recorded(shape, rows):
    net, x = nn.Linear(6, int(np.prod(shape))), torch.randn(rows, 6)
    result = gw.explain("scaled", models.Calls(net, lambda f, x: f(x).view(-1, *shape)), x)
    out = net(x).view(-1, *shape)
    if len(shape) == 2:
        assert result.target.tolist() == [[3, c] for c in out[:, 3].argmax(1).tolist()]
    else:
        assert_close(result.target, out.argmax(1) if shape == (3,) else (out.flatten() > 0).long())


def test_one_logit_has_two_classes_but_a_regression_does_not():
    net, x = nn.Linear(6, 1), torch.randn(8, 6)
    both = gw.explain("scaled", net, x, targets="all")
    assert_close(both.values[:, 0], -both.values[:, 1])
    assert "kind='values'" in both.diagnostics["note"]
    assert_close(gw.explain("scaled", gw.wrap(net, kind="values"), x).values, both.values[:, 1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": 3}, "0 to 2"),
        ({"target": "cta"}, "Did you mean 'cat'"),
        ({"target": [0, 1]}, "targets="),
        ({"target": 0, "targets": [1]}, "not both"),
        ({"targets": []}, "1 to 1000"),
        ({"powr": 2}, "Did you mean 'power'"),
        ({"power": 0}, "at least 1"),
        ({"power": "2"}, "power must be int"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    model = gw.wrap(models.mlp(), classes=["cat", "dog", "fox"])
    with pytest.raises(gw.GlassworkError, match=message):
        gw.explain("scaled", model, torch.randn(4, 6), **settings)


def test_provenance_and_its_deferred_fingerprint():
    net, x = models.mlp(), torch.randn(2, 6)
    first, second = (gw.explain("scaled", net, x, target=torch.tensor([0, 1])) for _ in range(2))
    assert first.provenance.settings["target"] == "Tensor(2,)"
    assert first.provenance.versions["glasswork"] == gw.__version__
    assert first.provenance.fingerprint == gw.wrap(net).fingerprint()
    nn.init.zeros_(net[0].bias)
    assert first.provenance.fingerprint != gw.wrap(net).fingerprint()
    assert second.provenance.fingerprint is None


def test_results_are_frozen():
    result = gw.explain("scaled", *example())
    with pytest.raises(AttributeError):
        result.values = None
    with pytest.raises(TypeError):
        result.diagnostics["new"] = 1


def test_an_edit_of_a_tied_weight_changes_one_use_of_a_copy():
    module, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), torch.randn(3, 4)
    module[2].weight = module[0].weight
    with untouched(module):
        edited = gw.edit("negate", module, x)
    assert_close(edited.module(x), -module(x))
    assert edited.report.provenance.method == "negate"
    with untouched(edited.module):
        edited(x.requires_grad_()).sum().backward()


def test_fit_names_missing_fields_and_works_without_gradients():
    data = example()[1]
    with pytest.raises(gw.DataError, match="logistic needs y"):
        gw.fit("logistic", data.x)
    with torch.inference_mode():
        assert gw.fit("logistic", data).predict(data).shape == (48, 3)


def test_an_executor_gives_the_same_results():
    (module, data), executor = example(), Pickling()
    x = torch.randn(2100, 6)
    assert_same(gw.explain("scaled", module, x), gw.explain("scaled", module, x, executor=executor))
    assert_same(gw.fit("logistic", data), gw.fit("logistic", data, executor=executor))
    pipeline = gw.Pipeline().edit("a", "negate").explain("b", "scaled", layer="0")
    runs = (pipeline.run(module, fit=data, explain=data, executor=e) for e in (None, executor))
    assert_same(*map(dict, runs))
    assert executor.pieces == 3 + 1 + 2


@pytest.mark.parametrize("classes", [[1, 2, 3], [1.0, 2.0, 3.0], [1, 2, "other"], [0, -1, 1]])
def test_a_number_that_names_one_class_and_places_another_is_refused(classes):
    model, x = gw.wrap(models.mlp(), classes=classes), torch.randn(2, 6)
    for settings in ({"target": 1}, {"targets": [1]}, {"target": np.array([1, 1])}):
        with pytest.raises(gw.SettingsError, match=r"both the name .* 'class 1"):
            gw.explain("scaled", model, x, **settings)
    for position, name in enumerate(model.classes):
        for target in (name, f"class {name}", np.array([name, name])):
            assert gw.explain("scaled", model, x, target=target).target.tolist() == [position] * 2
    assert gw.explain("scaled", model, x, targets="all").labels[0] == list(model.classes)


@pytest.mark.parametrize(
    ("classes", "target", "label"),
    [
        ([0, 1, 2], 1, "1"),
        ([0, 1, 2], -1, "2"),
        ([1, 2, 3], 3, "3"),
        ([10, 20, 30], 1, "20"),
        ([10, 20, 30], 10, "10"),
        (["1", "the", "cat"], 1, "the"),
    ],
)
def test_a_number_with_one_reading_is_taken(classes, target, label):
    model = gw.wrap(models.mlp(), classes=classes)
    assert gw.explain("scaled", model, torch.randn(1, 6), target=target).labels == [[label]]


def test_only_the_class_axis_has_names():
    model, data = gw.wrap(nn.Identity(), classes=[1, 2, 3]), gw.Data(torch.randn(1, 4, 3))
    assert gw.Target.resolve(model, data, (1, 3)).labels() == [["3 at 1"]]
