"""Concepts as users bring them, on the models that they bring."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import glasswork as gw
from tests import models, pretrained
from tests.plugins.concepts.cases import planted, rows

METHODS = pytest.mark.parametrize("method", ["tcav", "car"])


def test_every_kind_of_column_becomes_concepts():
    data = rows()
    table = pd.DataFrame(
        {
            "up": np.where(data.concepts.up, " Yes", "NO"),
            "site": np.array(["a", "B ", "b", "c"] * 50),
            "size": np.linspace(0, 1.99, 200),
            "gaps": data.concepts.down.astype(object).mask(np.arange(200) < 150),
            "rare": np.arange(200) < 2,
        }
    )
    result = gw.explain("tcav", planted(), data.replace(concepts=table))
    assert result.concepts == ("up", "site=a", "site=B", "site=c", "size>0.99", "gaps")
    assert result.examples.sum(1).tolist() == [200] * 5 + [50]
    assert result.diagnostics["too_few_examples"] == "rare (2 with, 198 without)"
    assert_close(result.vectors[0], gw.explain("tcav", planted(), data).vectors[0])


class Streamed(IterableDataset):
    def __init__(self, x):
        self.x = x

    def __iter__(self):
        return iter(self.x)


@METHODS
def test_tables_sets_and_loaders_agree(method):
    data, x = rows(), torch.randn(40, 4)
    up = torch.tensor(data.concepts.up.to_numpy())
    loader = DataLoader(TensorDataset(data.x, up), 7, shuffle=True)
    first, *others = (
        gw.explain(method, planted(), x, **given)
        for given in (
            {"examples": gw.Data(data.x, concepts={"up": up})},
            {"examples": gw.Data(loader, fields=("x", "concepts"))},
            {"examples": {"up": data.x[up].numpy()}, "negatives": data.x[~up]},
            {"examples": {"up": Streamed(data.x[up])}, "negatives": Streamed(data.x[~up])},
        )
    )
    for other in others:
        assert_close(other.values, first.values, atol=1e-4, rtol=0)


@METHODS
def test_many_rows_stream_in_small_batches_with_the_same_result(method):
    data, sizes = rows(1100), []
    small = gw.wrap(planted(), batch_size=50)
    small.module[1].register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    labels = (data.x[:, 3] > 1).long()
    one, other = (
        gw.explain(method, m, data, samples=30, target=labels) for m in (planted(), small)
    )
    assert max(sizes) <= 50
    assert one.examples.unique().tolist() == [30]
    assert one.rows.tolist() == labels.bincount().tolist()
    assert_close(one.values, other.values, atol=1e-4, rtol=0)


def test_a_subject_is_one_subject_in_all_sets():
    """Only telling the patients apart could separate two sets that share them."""
    patient = np.arange(60) % 6
    x = torch.randn(6, 4)[patient] + 0.01 * torch.randn(60, 4)
    sets = {str(k): gw.Data(x[patient % 2 == k], subject=patient[patient % 2 == k]) for k in (0, 1)}
    assert not gw.explain("car", planted(), x, examples=sets).significant.any()
    bare = {name: part.x for name, part in sets.items()}
    assert gw.explain("car", planted(), x, examples=bare).significant.all()


@METHODS
def test_a_frames_columns_are_matched_by_name(method):
    data = rows()
    frame = pd.DataFrame(data.x.numpy(), columns=[*"abcd"], index=np.arange(200) + 500)
    one, other = (
        gw.explain(method, planted(), frame, examples=data.replace(x=x))
        for x in (frame.to_numpy(), frame[[*"dcba"]].reset_index(drop=True))
    )
    assert_close(one.values, other.values)
    assert one.ids[0] == 500


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
        self.a, self.b = (nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)) for _ in "ab")

    def forward(self, x):
        shared = self.trunk(x)
        return self.a(shared), self.b(shared)


def test_the_default_layer_lies_on_every_path_to_the_output():
    model = gw.wrap(Heads(), outputs=["a", "b"], kind="values")
    a, b = model.output("a"), model.output("b")
    other = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    notes = [gw.explain("car", m, rows()).diagnostics for m in (a, a - b, a - gw.wrap(other))]
    assert [n["layer"] for n in notes] == ["a.1", "trunk.1", "right.1"]
    assert ["bypassed" in n for n in notes] == [False, False, True]
    with pytest.raises(gw.LayerError, match="No hidden layer lies on every path"):
        gw.explain("tcav", a - gw.wrap(other), rows())


class Averaged(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix, self.last = nn.Embedding(99, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, input_ids, attention_mask):
        return self.last((self.mix(self.words(input_ids)) * attention_mask[..., None]).sum(1))


def test_a_mask_is_no_path_around_a_layer():
    ids = torch.randint(99, (20, 3))
    x = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    result = gw.explain("tcav", Averaged(), gw.Data(x, concepts={"a": torch.arange(20) % 2}))
    assert result.diagnostics["layer"] == "mix"


def test_an_encoder_is_not_read_in_one_of_its_branches():
    parts = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 3), nn.Linear(4, 3)])
    net = models.Calls(parts, lambda p, x: p[1](shared := p[0](x)) + p[2](shared))
    notes = gw.explain("car", gw.wrap(net, kind="embedding"), rows()).diagnostics
    assert notes["layer"].endswith(".0")


@pytest.mark.parametrize("method", ["tcav", "car", "activation_map"])
def test_a_layer_before_all_weights_and_an_undeclared_logit_are_pointed_out(method):
    notes = gw.explain(method, nn.Sequential(nn.Tanh(), nn.Linear(4, 1)), rows()).diagnostics
    assert "shows the inputs" in notes["unlearned"]
    assert "kind='values'" in notes["note"]
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    declared = gw.explain(method, gw.wrap(net, kind="values"), rows()).diagnostics
    assert not {"unlearned", "note"} & set(declared)


class TimeMajor(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.last = nn.GRU(2, 5), nn.Linear(5, 2)

    def forward(self, x):
        return self.last(self.rnn(x.transpose(0, 1))[0][-1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_time_major_layer_in_any_precision(dtype):
    x, net = torch.randn(60, 7, 2), TimeMajor().to(dtype)
    data = gw.Data(x, concepts={"high": x[..., 0].mean(1) > 0})
    assert gw.explain("tcav", net, data).vectors.shape == (1, 5)
    assert gw.explain("activation_map", net, data).trace["rnn"].shape == (5,)
    regions = gw.explain("car", net, x.clone(), examples=data)
    assert_close(regions.classifier(net).predict(x), regions.values, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "No concepts were given"),
        ({"examples": {"a": rows().x}}, "needs rows that lack it"),
        ({"examples": {"a": rows(3).x}, "negatives": rows().x}, "The set 'a' has 3 rows"),
        ({"examples": {"a": 3, "b": 4}}, "In the set 'a'"),
        ({"examples": rows(6)}, "needs 5 examples"),
        ({"examples": rows(), "negatives": rows().x}, "goes with sets"),
        ({"examples": rows().replace(x=rows().x.log())}, "activations of rows .* are not finite"),
        ({"examples": rows().replace(x=torch.ones(200, 4))}, "the same for all examples"),
        ({"examples": rows(), "layer": "7"}, "Unknown layer"),
        ({"examples": rows(), "target": "il"}, "Did you mean 'ill'"),
        ({"examples": rows(), "permutations": 19, "confidence": 0.99}, "Raise permutations"),
    ],
)
def test_bad_input_is_named(settings, message):
    with pytest.raises(gw.GlassworkError, match=message):
        gw.explain("tcav", planted(), rows().x, **settings)


def test_a_model_without_a_hidden_layer_is_refused():
    with pytest.raises(gw.LayerError, match="no hidden layer"):
        gw.explain("car", nn.Sequential(nn.Linear(4, 2)), rows())


@METHODS
def test_a_plot_keeps_names_as_text_and_says_what_it_leaves_out(method):
    data = rows()
    data = data.replace(concepts=data.concepts.rename(columns={"up": r"$\oops$", "down": "$_$"}))
    figure = gw.explain(method, planted(), data).plot(top=2)
    figure.canvas.draw()
    assert "4 of 6 shown" in figure.axes[0].get_xlabel()


@pytest.mark.pretrained
def test_a_sentiment_model_uses_praise():
    module, tokenizer = pretrained.hugging_face(pretrained.SENTIMENT)
    model = gw.wrap(module, preprocess=tokenizer)
    praise = ["superb", "kind", "lovely", "truly great", "fine", "brilliant", "warm", "excellent"]
    plain = ["late", "on a Monday", "long", "indoors", "dull", "cold", "elsewhere", "brief"]
    sets = {
        "examples": {"praise": [f"It was {w}." for w in praise]},
        "negatives": [f"It was {w}." for w in plain],
    }
    texts = ["The care was superb.", "A long wait, and then nothing happened at all."]
    layer = "distilbert.transformer.layer.3"
    result = gw.explain("tcav", model, texts, layer=layer, target="POSITIVE", **sets)
    assert (result.scores.item(), result.significant.item()) == (1, True)
    regions = gw.explain("car", model, texts, layer=layer, **sets)
    assert (regions.values[:, 0] > 0).tolist() == [True, False]
    density = regions.density(model)
    assert_close(density.predict(texts)[:1], density.predict(texts[:1]))  # Padding is ignored.
    words = gw.explain("ablation", density, texts[0])
    assert words.tokens[0][words.values.argmax()] == "superb"
    assert gw.explain("integrated_gradients", density, texts[0], steps=2).values.any()
    drawn = gw.explain("activation_map", model, sets["examples"]["praise"] + sets["negatives"])
    assert (drawn.label, drawn.diagnostics["surrogate_of"]) == ("POSITIVE", "map")


@pytest.mark.pretrained
def test_an_image_model_sees_zebras_by_their_stripes():
    model, waves = gw.wrap(pretrained.resnet18()), torch.arange(64.0)
    stripes = torch.stack(
        [(waves * (0.6 + k / 20)).sin().sign().expand(3, 64, 64) for k in range(12)]
    )
    blobs = nn.functional.interpolate(torch.randn(24, 3, 4, 4), 64, mode="bilinear")
    sets = {"examples": {"striped": 2 * stripes}, "negatives": blobs[:12], "layer": "layer4"}
    result = gw.explain("tcav", model, blobs[12:], target="zebra", **sets)
    assert (result.scores.item(), result.significant.item()) == (1, True)
    regions = gw.explain("car", model, blobs[12:], **sets)
    assert not regions.scores.any()
    half = torch.where(waves < 32, 2 * stripes[:1], blobs[-1:])
    cam = gw.explain("grad_cam", regions.density(model), half, layer="layer3").values
    assert cam[..., :32].sum() > cam[..., 32:].sum()
    assert len(gw.explain("activation_map", model, blobs).trace) > 4


@pytest.mark.parametrize("layer", ["0", "1", "3"])
def test_large_sets_of_images_are_read_exactly(layer):
    """Enough pixels go in for BatchNorm to be folded, unless the examples are the rows."""
    first = nn.Conv2d(3, 4, 5, 5), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3)
    net = nn.Sequential(*first, nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    x = torch.randn(60, 3, 80, 80) + 3 * torch.randn(60, 3, 1, 1)
    net(x)  # Moves the running statistics.
    data = gw.Data(x, concepts={"red": x[:, 0].mean((1, 2)) > 0})
    folded, plain = (gw.explain("car", net, d, examples=data, layer=layer) for d in (x[:2], data))
    assert_close(folded.kernels.points, plain.kernels.points, atol=1e-4, rtol=0)
