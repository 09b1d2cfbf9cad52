"""The difference of two Models, against the two taken separately."""

import pickle
from pathlib import Path

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import glasswork as gw
from glasswork import kit, testing
from tests import pretrained

X = torch.linspace(-3, 3, 28).cos().view(7, 4)


def net(outputs=1, *last):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, outputs), *last)


def values(outputs=1, **options):
    return gw.wrap(net(outputs), kind="values", **options)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.a, self.b = net(5), nn.Linear(5, 1), nn.Linear(5, 1)

    def forward(self, x):
        shared = self.trunk(x)
        return {"a": self.a(shared), "b": self.b(shared)[:, 0]}


class Words(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.places, self.words = nn.Embedding(30, width), nn.Embedding(9, width)
        self.last = nn.Linear(width, 1)

    def forward(self, ids):
        places = self.places(torch.arange(ids.shape[1]).expand_as(ids))
        return self.last((places + self.words(ids)).tanh().mean(1))


def assert_linear(method, a, b, x, **settings):
    whole, left, right = (gw.explain(method, m, x, **settings).values for m in (a - b, a, b))
    assert whole.abs().max() > 0
    assert_close(whole, left - right, atol=1e-4, rtol=1e-3)


@given(st.integers(1, 4), st.integers(1, 7))
def test_it_predicts_the_difference(outputs, rows):
    a, b, x = values(outputs), values(outputs), X[:rows]
    assert_close((a - b).predict(x), a.predict(x) - b.predict(x))
    assert_close(((a - b) - (b - a)).predict(x), 2 * (a - b).predict(x))
    assert not (a - a).predict(x).any()


def test_two_outputs_take_one_pass_and_are_not_broadcast():
    model, calls = gw.wrap(TwoHeads(), outputs=["a", "b"], kind="values"), []
    expected = model.predict(X) - model.output("b").predict(X)[:, None]
    model.module.register_forward_hook(lambda *_: calls.append(1))
    effect = model.output("a") - model.output("b")
    assert_close(effect.predict(X), expected)
    assert (len(calls), effect.layers()) == (1, model.layers())
    body, head = effect.split("trunk")
    assert_close(head(body(X)), expected)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("saliency", {"absolute": False}),
        ("integrated_gradients", {"steps": 8}),
        *((name, {}) for name in ("deeplift", "gradient_shap", "ablation", "kernel_shap", "lime")),
    ],
)
def test_its_attribution_is_the_difference_of_theirs(method, settings):
    assert_linear(method, values(), values(), X, **settings)


def test_it_conforms_and_travels():
    effect = values() - values()
    testing.check_adapter(
        effect.replace(hints=gw.Hints()), X, pickle.loads(pickle.dumps(effect)).predict(X)
    )
    testing.check_explainer("integrated_gradients", effect, X, steps=4)


def test_a_split_changes_one_side():
    a, b = values(), values()
    body, head = (a - b).split("right.1")
    state = body(X)
    assert_close(head(state.replace(0 * state.value)), a.predict(X) - b.module[3].bias.detach())


def test_token_ids_are_explained_through_both_embeddings():
    a, b = (gw.wrap(Words(width), kind="values") for width in (3, 5))
    a, b = (m.replace(hints=gw.Hints(embedding="words")) for m in (a, b))
    ids = torch.randint(1, 9, (3, 6))
    assert_linear("integrated_gradients", a, b, ids, steps=8)
    bare = gw.difference(a.module, b.module).output("difference")
    assert_close(*(gw.explain("saliency", m, ids).values for m in (bare, a - b)))


def test_categories_are_explained_through_both_encoders():
    table = pd.DataFrame({"age": [30.0, 41, 52, 67], "site": ["u", "v", "w", "u"]})

    def fitted():
        encoder = kit.TableEncoder.fit(table)
        model = gw.wrap(nn.Sequential(encoder, net()), kind="values")
        return model.replace(columns=encoder.columns, hints=encoder.hints("0"))

    assert_linear("integrated_gradients", fitted(), fitted(), table, steps=8)
    with pytest.raises(gw.ModelError, match="different levels of the column 'site'"):
        fitted() - values()


def test_grad_cam_sees_both_feature_maps():
    def cnn(width):
        layers = nn.Conv2d(1, width, 3, padding=1), nn.Tanh(), nn.Flatten()
        return gw.wrap(nn.Sequential(*layers, nn.Linear(36 * width, 1)), kind="values")

    a, b, x = cnn(2), cnn(3), torch.randn(2, 1, 6, 6)
    both = gw.explain("grad_cam", a - b, x, signed=True).values
    left, right = (gw.explain("grad_cam", m, x, signed=True, layer="0").values for m in (a, b))
    assert_close(both, left - right)
    with pytest.raises(gw.LayerError, match="has no feature_map"):
        (values() - values()).split("feature_map")[0](X)


def test_logits_stay_logits_unless_probabilities_are_asked_for():
    a, b = (gw.wrap(net(), classes=["well", "ill"]) for _ in range(2))
    assert_close((a - b).predict(X), a.predict(X) - b.predict(X))
    assert gw.explain("saliency", a - b, X).labels[0] == ["ill"]
    squashed = gw.wrap(nn.Sequential(b.module, nn.Sigmoid()))
    risk = gw.difference(a, squashed, probabilities=True)
    assert_close(risk.predict(X), a.predict(X).sigmoid() - b.predict(X).sigmoid())
    with pytest.raises(gw.ModelError, match="Cannot subtract probabilities from logits"):
        (a - squashed).predict(X)


def test_several_classes_are_converted_once():
    a, b = gw.wrap(net(3)), gw.wrap(net(3, nn.LogSoftmax(1)))
    found = gw.difference(a, b, probabilities=True).predict(X)
    assert_close(found, a.probabilities(X) - b.probabilities(X))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: values(3), "differ in shape"),
        (lambda: gw.wrap(net(2), kind="logits"), "Cannot subtract logits from values"),
        (lambda: values(2, classes=["b", "a"]), "classes differ"),
        (lambda: gw.wrap(net(2).double()), "torch.float64"),
        (lambda: values(2, reference=pd.DataFrame(X, columns=[*"wxzy"])), "same columns"),
        (lambda: gw.wrap(nn.Linear(5, 2)), "failed on input"),
        (lambda: 3, "Cannot wrap 3"),
    ],
)
def test_mismatches_are_named(other, message):
    model = values(2, classes=["a", "b"], reference=pd.DataFrame(X, columns=[*"wxyz"]))
    with pytest.raises(gw.ModelError, match=message):
        (model - other()).predict(X)


def test_values_have_no_probabilities():
    with pytest.raises(gw.ModelError, match="no probabilities"):
        gw.difference(values(), values(), probabilities=True)


def test_a_side_that_changes_its_input_does_not_disturb_the_other():
    a, b = gw.wrap(nn.Sequential(nn.ReLU(inplace=True), net())), gw.wrap(net())
    assert_close((a - b).predict(X), a.predict(X) - b.predict(X))


def test_each_side_keeps_its_preprocessing_also_in_a_file(tmp_path):
    module = net()
    a, b = (gw.wrap(module, preprocess=f) for f in (lambda x: x.mul_(2), lambda x: x + 1))
    expected = a.predict(X) - b.predict(X)
    assert_close((a - b).predict(X), expected)
    gw.save(a - b, path := tmp_path / "effect.glass")
    assert_close(gw.load(path, base=a - b).predict(X), expected)
    with pytest.raises(gw.ModelError, match="base=a - b"):
        gw.load(path, base=[a, b]).predict(X)


def test_users_modules_and_functions_come_from_the_base(tmp_path):
    a, b = (gw.wrap(TwoHeads(), outputs="a") for _ in range(2))
    gw.save(a - b, path := tmp_path / "effect.glass")
    assert_close(gw.load(path, base=[TwoHeads(), TwoHeads()]).predict(X), (a - b).predict(X))
    a, b = (gw.wrap(a.module, outputs=f) for f in (lambda r: r["a"], lambda r: r["b"]))
    gw.save(a - b, path)
    assert_close(gw.load(path, base=a - b).predict(X), (a - b).predict(X))
    with pytest.raises(gw.FileError, match="treated - control"):
        gw.load(path, base=[a, b])


def test_a_saved_difference_opens():
    effect = gw.load(Path(__file__).parent / "saved" / "difference-1.glass")
    assert effect.predict(X[:2])[:, 0].tolist() == pytest.approx([0.0417, -0.0168], abs=1e-4)


def test_readers_must_agree():
    def reading(scale):
        return values().replace(reader=lambda texts: scale * X[: len(texts)])

    assert (reading(1) - reading(1)).predict(["a", "b"]).shape == (2, 1)
    with pytest.raises(gw.ModelError, match="read this input differently"):
        (reading(1) - reading(2)).predict(["a", "b"])


@pytest.mark.pretrained
def test_what_tuning_changed_in_a_text_model():
    module, tokenizer = pretrained.hugging_face(pretrained.SENTIMENT)
    before = gw.wrap(module, preprocess=tokenizer)
    after = gw.wrap(before.copy().module, preprocess=tokenizer)
    after.module.pre_classifier.weight.data *= 1.5
    texts = ["A fine film.", "Dull."]
    assert_linear("integrated_gradients", after, before, texts, steps=2, target="POSITIVE")
    assert gw.explain("saliency", after - before, texts, target=1).tokens[0][2] == "fine"


@pytest.mark.gpu
def test_on_a_gpu():
    effect = values() - values(preprocess=nn.Linear(4, 4))
    assert_close(effect.to("cuda").predict(X).cpu(), effect.predict(X), atol=1e-4, rtol=1e-3)


def test_a_difference_of_single_logits_is_named_for_the_second_class():
    a, b = (gw.wrap(net(), classes=["well", "ill"]) for _ in range(2))
    (effect := a - b).predict(X)
    assert effect.classes == ("ill",)
    assert gw.explain("saliency", a - b, X[:1], layer="left.1").labels == [["ill"]]
