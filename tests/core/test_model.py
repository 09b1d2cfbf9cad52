import collections
import sys

import attrs
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import glasswork as gw
from glasswork.testing import example, untouched
from tests import models

Pair = collections.namedtuple("Pair", ["logits", "extra"])


@pytest.mark.parametrize(
    "pack",
    [
        lambda out: (out, out * 2),
        lambda out: (out.sum(), out),
        lambda out: Pair(out, None),
        lambda out: {"hidden": out * 2, "logits": out},
        lambda out: {"scores": out, "steps": 3},
        lambda out: models.Returned(out * 2, out),
        lambda out: out.detach().numpy(),
    ],
)
def test_output_in_any_container(pack):
    net, x = models.mlp(), torch.randn(4, 6)
    assert_close(gw.wrap(models.Calls(net, lambda net, x: pack(net(x)))).predict(x), net(x))


def test_named_outputs():
    net, x = models.mlp(), torch.randn(4, 6)
    module = models.Calls(net, lambda net, x: {"risk": net(x)[:, 0], "time": net(x)[:, 1]})
    with pytest.raises(gw.ModelError, match="risk, time"):
        gw.wrap(module).predict(x)
    assert_close(gw.wrap(module).output("time").predict(x), net(x)[:, 1])
    assert_close(gw.wrap(module, outputs="risk").predict(x), net(x)[:, 0])
    with pytest.raises(gw.ModelError, match="Did you mean 'risk'"):
        gw.wrap(module).output("rsik").predict(x)
    pair = gw.wrap(models.Calls(net, lambda net, x: (net(x), -net(x))), outputs=["up", "down"])
    assert_close(pair.output("down").predict(x), -net(x))


@pytest.mark.parametrize(
    ("last", "kind"),
    [
        (lambda out: out, "logits"),
        (lambda out: out.sigmoid() * 0.5, "logits"),
        (lambda out: out.softmax(1), "probabilities"),
        (lambda out: F.softmax(out, 1).clone(), "probabilities"),
        (lambda out: F.log_softmax(out, 1), "log_probabilities"),
        (lambda out: out.softmax(1).log(), "log_probabilities"),
    ],
)
def test_kind_comes_from_the_last_operation(last, kind):
    net, x = models.mlp(), torch.randn(4, 6)
    model = gw.wrap(models.Calls(net, lambda net, x: last(net(x))))
    found = model.probabilities(x)
    assert model.kind == kind
    assert_close(found, (last(net(x)) if kind == "logits" else net(x)).softmax(1))


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("last", [lambda t: t, torch.squeeze, lambda t: t.sigmoid().squeeze(1)])
def test_one_logit_gives_two_probabilities(last, rows):
    net, x = models.mlp(outputs=1), torch.randn(rows, 6)
    found = gw.wrap(models.Calls(net, lambda net, x: last(net(x)))).probabilities(x)
    assert_close(found, torch.cat([-net(x), net(x)], 1).sigmoid())


def test_train_mode_is_neither_used_nor_changed():
    module, data = example()
    module[0].weight.grad = torch.ones(16, 6)
    with untouched(module):
        model = gw.wrap(module)
        first = model(data.x.requires_grad_())
        first.sum().backward()
    assert_close(first, module.eval()(data.x))


def test_a_wrapped_model_follows_later_training():
    module, x = models.mlp(), torch.randn(3, 6)
    model = gw.wrap(module)
    model.predict(x)
    module[2] = nn.Linear(12, 3)
    module.double()
    assert_close(model.predict(x), module(x.double()))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_pass_that_raises_leaves_nothing_behind(error):
    def fail(net, x):
        net(x)
        raise error("midway")

    module = models.Calls(models.mlp(), fail)
    seen = models.count_rows(module.inner[0])
    with untouched(module), pytest.raises(error, match="midway"):
        gw.wrap(module).split("inner.1")[0](torch.randn(4, 6))
    assert seen
    assert not any("_call_impl" in vars(layer) for layer in module.modules())


def test_passes_that_write_change_neither_model_nor_input():
    class Writes(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))
            self.words = nn.Embedding(3, 6, max_norm=0.1)

        def forward(self, x):
            self.calls += 1
            return x.mul_(2) + self.words(torch.tensor([1]))

    module, x = Writes(), torch.ones(2, 6)
    with untouched(module):
        gw.wrap(module).predict(x)
    assert (x == 1).all()


def test_hooks_and_closures_follow_the_copy():
    class Taps(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(6, 4), nn.Dropout(0.9), nn.Linear(4, 2))
            self.net[1].register_forward_hook(lambda _, a, out: setattr(self, "tapped", out))
            self.run = lambda x: self.net(x)

        def forward(self, x):
            self.run(x)
            return self.tapped

    module, x = Taps(), torch.randn(3, 6)
    assert_close(gw.wrap(module).predict(x), module.net[0](x))
    assert not hasattr(module, "tapped")


GLOBAL_NET = nn.Sequential(nn.Linear(6, 3), nn.Dropout(0.9))


def test_callables_run_their_modules_in_eval_mode():
    net, x = nn.Sequential(nn.Linear(6, 3), nn.Dropout(0.9)), torch.randn(3, 6)
    assert_close(gw.wrap(lambda x: 2 * net(x)).predict(x), 2 * net[0](x))
    assert_close(gw.wrap(net.forward).predict(x), net[0](x))
    assert_close(gw.wrap(lambda x: GLOBAL_NET(x)).predict(x), GLOBAL_NET[0](x))
    assert gw.wrap(lambda x: net(x)).layers() == ["net", "net.0", "net.1"]
    assert net.training


def test_padded_encoder_computes_one_function():
    class Unmasked(models.Text):
        def pool(self, hidden, mask):
            return hidden.mean(1)

    module, x = Unmasked().eval(), models.tokens()
    assert_close(gw.wrap(module).predict(x), module(**x))


def test_a_model_that_refuses_large_batches():
    def small(net, x):
        if len(x) > 16:
            raise ValueError("too many rows")
        return net(x)

    net, x = models.mlp(), torch.randn(200, 6)
    assert_close(gw.wrap(models.Calls(net, small)).predict(x), net(x))


def test_backs_off_when_memory_runs_out():
    def run(rows):
        if rows.stop - rows.start > 3:
            raise torch.OutOfMemoryError
        return list(range(rows.start, rows.stop))

    parts = gw.wrap(models.mlp()).in_batches(run, 20, torch.zeros(1, 6))
    assert [row for part in parts for row in part] == list(range(20))


def test_inputs_of_every_form():
    net = models.mlp()
    x = torch.randint(5, (70, 6)).float()
    dataset = torch.utils.data.TensorDataset(x, torch.zeros(70))
    loader = torch.utils.data.DataLoader(dataset, 8, shuffle=True, drop_last=True)
    forms = [
        x.double(),
        x.long().numpy(),
        x.tolist(),
        list(x),
        pd.DataFrame(x.numpy()),
        dataset,
        loader,
    ]
    for form in forms:
        assert_close(gw.wrap(net).predict(form), net(x))


def test_dicts_and_tuples_go_in_as_the_module_takes_them():
    x, module = models.tokens(), models.Text().eval()
    assert_close(gw.wrap(module).predict(tuple(x.values())), module(**x))
    whole = models.Calls(module, lambda net, batch: net(**batch))
    assert_close(gw.wrap(whole).predict(x), module(**x))


def test_reference_fixes_columns_by_name():
    net, frame = models.mlp(2), pd.DataFrame({"age": [50.0, 60, 90], "dose": [1.0, 2, 3]})
    model = gw.wrap(net, reference=frame)
    assert_close(model.predict(frame[["dose", "age"]].assign(note="x")), model.predict(frame))
    assert model.hints.baseline.tolist() == [60, 2]
    with pytest.raises(gw.DataError, match="needs the column 'dose'"):
        model.predict(frame.rename(columns={"dose": "Dose"}))
    with pytest.raises(gw.DataError, match="'high' in row 1"):
        model.predict(frame.assign(dose=["1", "high", "3"]))


def test_own_preprocessing_of_numbers_and_of_texts():
    net, x = models.mlp(), torch.randn(3, 6)
    assert_close(gw.wrap(net, preprocess=lambda x: x / 10).predict(x), net(x / 10))
    model = gw.wrap(net, preprocess=lambda text: torch.full((6,), float(len(text))))
    assert_close(model.predict(["a", "abc"]), net(torch.tensor([[1.0], [3.0]]).expand(2, 6)))
    assert_close(model.split("2")[0].predict("abc"), model.predict(pd.Series(["abc"])))


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (["text"], gw.DataError, "preprocess="),
        (torch.zeros(3, 5), gw.ModelError, r"failed on input \(3, 5\)"),
        (torch.zeros(0, 6), gw.DataError, "no rows"),
        (None, gw.DataError, "must hold rows"),
        ([[1.0], [1.0, 2.0]], gw.DataError, "one shape"),
        (pd.DataFrame({"sex": ["f", "m"]}), gw.DataError, "not numbers: sex"),
        (pd.DataFrame({"day": np.array([0], "M8[s]")}), gw.DataError, "'day'"),
    ],
)
def test_bad_input_is_named(x, error, message):
    with pytest.raises(error, match=message):
        gw.wrap(models.mlp()).predict(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "probability"}, "Did you mean 'probabilities'"),
        ({"classes": "cat"}, "classes must list"),
        ({"batch_size": 0}, "batch_size"),
        ({"device": "cuda:99"}, "cannot be used"),
        ({"preprocess": 3}, "preprocess="),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(gw.SettingsError, match=message):
        gw.wrap(models.mlp(), **options)


def test_copy_unties_weights():
    module = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    module[2].weight = module[0].weight
    with untouched(module):
        copied = gw.wrap(module).copy()
        copied.module[2].weight.data.zero_()
        copied(torch.randn(2, 4)).sum().backward()
    assert_close(copied.module[0].weight, module[0].weight)
    assert copied.module[2].weight.grad is not None


def test_progress_shows_only_in_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr("glasswork._progress._QUIET_SECONDS", 0)
    for terminal in (False, True):
        monkeypatch.setattr(sys.stderr, "isatty", lambda terminal=terminal: terminal)
        gw.wrap(models.mlp(), batch_size=2).predict(torch.randn(6, 6))
        assert ("model passes" in capsys.readouterr().err) == terminal


@pytest.mark.gpu
def test_device_works_on_a_copy():
    module, x = models.Recurrent(), torch.randn(3, 4, 3)
    with untouched(module):
        found = gw.wrap(module, device="cuda").predict(x)
    assert found.is_cuda
    assert_close(found.cpu(), gw.wrap(module).predict(x), atol=1e-3, rtol=1e-3)


@given(st.integers(1, 600))
def test_any_number_of_batches_is_joined_in_order(rows):
    x = np.arange(rows, dtype=float)[:, None]
    assert gw.wrap(nn.Identity(), batch_size=1).predict(x).flatten().tolist() == list(range(rows))


def test_a_single_named_label_is_a_target():
    layer, x = nn.Linear(3, 1), torch.randn(2, 3)
    model = gw.wrap(layer, multilabel=True, classes=["fluid"])
    result = gw.explain("saliency", model, x, target="fluid", absolute=False)
    assert torch.equal(result.values, layer.weight.expand(2, 3))
    assert result.labels == [["fluid"], ["fluid"]]


@pytest.mark.parametrize("classifies", [True, False])
@pytest.mark.parametrize("piped", [True, False])
def test_the_advice_for_a_scikit_learn_model_works(classifies, piped):
    from sklearn import linear_model, pipeline, preprocessing

    x = torch.randn(30, 3).double().numpy()
    model = linear_model.LogisticRegression() if classifies else linear_model.Ridge()
    model = pipeline.make_pipeline(preprocessing.StandardScaler(), model) if piped else model
    model.fit(x, x[:, 0] > 0)
    with pytest.raises(gw.ModelError, match="Wrap its method") as caught:
        gw.wrap(model)
    call = str(caught.value).partition(": ")[2].partition(". ")[0]
    wrapped = eval(call, {"gw": gw, "model": model, "training_rows": x})
    expected = model.predict_proba(x) if classifies else model.predict(x)
    assert wrapped.predict(x).numpy() == pytest.approx(expected)


def test_a_function_may_use_a_name_that_is_set_later():
    model = gw.wrap(lambda x: later(x))
    later = torch.neg
    assert model.predict(torch.ones(1, 1)).item() == -1


def test_a_segmentation_has_its_classes_first():
    x, several, one = torch.randn(2, 3, 4, 5), nn.Conv2d(3, 3, 1), nn.Conv2d(3, 1, 1)
    assert_close(gw.wrap(several).probabilities(x), several(x).softmax(1))
    assert_close(gw.wrap(one).probabilities(x), one(x).sigmoid())


def test_batch_statistics_never_mix_rows():
    net, x = nn.BatchNorm2d(3, track_running_stats=False), torch.randn(2, 3, 4, 4)
    with pytest.raises(gw.ModelError, match="batch_size=1"):
        gw.wrap(net).predict(x)
    assert_close(gw.wrap(net, batch_size=1).predict(x)[1:], net(x[1:]))
    assert_close(gw.wrap(nn.Identity(), preprocess=net, batch_size=1).predict(x)[1:], net(x[1:]))


def test_other_frames_of_a_call_are_matched_to_the_first_by_name():
    frame = pd.DataFrame(torch.randn(12, 3).numpy(), columns=["a", "b", "c"])
    net, turned = nn.Linear(3, 1), frame[["c", "a", "b"]]

    @attrs.frozen(kw_only=True)
    class Keep(gw.Editor):
        name = "keep"

        def edit(self, model, data):
            assert_close(model.predict(data.validation), model.predict(data))
            return model

    edited = gw.edit(Keep, net, frame, validation=turned)
    assert_close(edited.predict(turned), gw.wrap(net).predict(frame))


def test_a_method_may_keep_a_frames_dates_from_the_model():
    frame = pd.DataFrame({"a": [1.0, 2.0], "seen": pd.date_range("2024", periods=2)})

    @attrs.frozen(kw_only=True)
    class Keep(gw.Editor):
        name = "keep"

        def edit(self, model, data):
            return model

    assert gw.edit(Keep, nn.Linear(1, 1), frame).columns is None
