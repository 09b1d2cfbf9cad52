import functools

import numpy as np
import pytest
import torch
from torch import nn

import glasswork as gw
from glasswork.testing._observe import assert_same
from glasswork_fairness.units import Network
from tests import pretrained
from tests.plugins.fairness.cases import classifier, fitted, rows

both = pytest.mark.parametrize("method", ["bias_pruning", "bias_finetuning"])


def confounded(count, seed, agreement):
    generator = np.random.default_rng(seed)
    y = generator.integers(2, size=count)
    return generator, y, np.where(generator.random(count) < agreement, y, 1 - y)


def images(count, seed, agreement=0.5):
    """The label brightens the centre, and the group marks a corner."""
    generator, y, group = confounded(count, seed, agreement)
    x = generator.normal(size=(count, 1, 6, 6))
    x[:, :, 2:4, 2:4] += 1.1 * y[:, None, None, None]
    x[:, :, :2, :2] = 3 * group[:, None, None, None]
    return gw.Data(torch.tensor(x).float(), y=torch.tensor(y), protected=group)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block = nn.Conv2d(1, 12, 2, 2), nn.Conv2d(12, 12, 1, bias=False)
        self.norm, self.relu = nn.BatchNorm2d(12), nn.ReLU(inplace=True)
        self.last = nn.Linear(12 * 9, 2)

    def forward(self, x):
        x = self.relu(self.stem(x))
        out = self.norm(self.block(x))
        out += x
        return self.last(self.relu(out).flatten(1))


@functools.cache
def convolutional():
    training = images(800, 9, 0.9)
    return fitted(Residual, training.x, training.y, steps=30)


@pytest.mark.parametrize(
    ("method", "options"),
    [("bias_pruning", {}), ("bias_pruning", {"units": "positions"}), ("bias_finetuning", {})],
)
def test_a_shortcut_in_images_is_removed(method, options):
    fair, test = gw.edit(method, convolutional(), images(3000, 0), **options), images(6000, 1)
    before, after = (gw.explain("fairness", model, test) for model in (convolutional(), fair))
    assert abs(after.gap.value) < 0.06 < 0.4 < abs(before.gap.value)
    assert after.accuracy.value > before.accuracy.value


def test_pruned_positions_are_masks_that_the_module_and_its_file_keep(tmp_path):
    data = images(600, 0)
    fair = gw.edit("bias_pruning", convolutional(), data, units="positions", layer="stem", steps=4)
    assert (type(fair.module), fair.report.masked) == (Residual, ("stem",))
    silent = (fair.module.stem(data.x) == 0).all(0).nonzero()
    np.testing.assert_array_equal(silent, fair.report.pruned["stem"])
    gw.save(fair, tmp_path / "fair.glass")
    assert_same(
        fair.predict(data), gw.load(tmp_path / "fair.glass", base=Residual()).module(data.x)
    )
    with pytest.raises(gw.DataError, match="one size"):
        fair.module(torch.zeros(1, 1, 8, 8))


def test_a_reparametrised_layer_is_masked():
    module = classifier()
    nn.utils.parametrizations.weight_norm(module.second)
    fair = gw.edit("bias_pruning", module, rows(1000), layer="second", steps=4)
    assert fair.report.masked == ("second",)
    assert (fair.module.second(torch.randn(3, 24))[:, fair.report.pruned["second"]] == 0).all()


def texts(count, seed, agreement=0.5):
    """Tokens 1 to 4 speak for the label, tokens 9 and 10 name the group, and 0 pads."""
    generator, y, group = confounded(count, seed, agreement)
    ids = generator.integers(1, 5, (count, 5)) + 4 * (
        generator.random((count, 5)) < 0.25 + y[:, None] / 2
    )
    ids[:, 1], ids[::2, -1] = 9 + group, 0
    return gw.Data(torch.tensor(ids), y=torch.tensor(y), protected=group)


class Transformer(nn.Module):
    """Its encoder has the tokens on the first axis."""

    def __init__(self):
        super().__init__()
        self.embedding, self.last = nn.Embedding(11, 16), nn.Linear(48, 2)
        self.pooler = nn.Linear(16, 48)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 96, 0.0)

    def forward(self, ids):
        tokens = self.encoder(self.embedding(ids.T), src_key_padding_mask=ids == 0)
        return self.last(self.pooler(tokens[:4].mean(0)).relu())


@functools.cache
def transformer():
    training = texts(500, 9, 0.85)
    return fitted(Transformer, training.x, training.y, steps=25, rate=0.01)


@both
def test_a_shortcut_in_text_is_removed(method):
    fair, test = gw.edit(method, transformer(), texts(2000, 0)), texts(4000, 1)
    before, after = (gw.explain("fairness", model, test) for model in (transformer(), fair))
    assert abs(after.gap.value) < 0.08 < 0.25 < abs(before.gap.value)
    assert after.accuracy.value > before.accuracy.value - 0.03
    assert set(fair.report.pruned) <= {"encoder.linear1", "pooler"}


def test_an_encoder_with_a_fast_path_for_padding_is_fine_tuned():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.last = nn.Embedding(11, 8), nn.Linear(8, 2)
            layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1)

        def forward(self, ids):
            tokens = self.encoder(self.embedding(ids), src_key_padding_mask=ids == 0)
            return self.last(tokens[:, :4].mean(1))

    training = texts(300, 9, 0.85)
    module = fitted(Encoder, training.x, training.y, steps=25)
    report = gw.edit("bias_finetuning", module, texts(800, 0), steps=48).report
    assert abs(report.after.gap.value) < abs(report.before.gap.value) / 2


def test_the_tokens_that_name_the_group_carry_the_gap():
    result = gw.explain("bias_influence", transformer(), texts(500, 0))
    assert result.features["input"][0] == "0"
    assert result.input_removal["input"][0] == 0
    assert result.input_removal["input"][9:].sum() > -0.6 * result.proxy > 0
    assert list(result.units) == ["encoder.linear1", "pooler"]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("DistilBert", ["distilbert.transformer.layer.0.ffn.lin1", "pre_classifier"]),
        ("Bert", ["bert.encoder.layer.0.intermediate.dense", "bert.pooler.dense"]),
        ("GPT2", ["transformer.h.0.mlp.c_fc"]),
    ],
)
def test_a_transformers_units_are_its_feed_forward_ones(family, expected):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(
        vocab_size=11, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, pad_token_id=0
    )
    config.update({"hidden_dim": 32, "intermediate_size": 32, "initializer_range": 0.5})
    module, data = (
        getattr(transformers, f"{family}ForSequenceClassification")(config),
        texts(300, 0),
    )
    data = data.replace(x={"input_ids": data.x, "attention_mask": (data.x > 0).long()})
    assert list(gw.explain("bias_influence", module, data).units) == expected
    site = Network.of(gw.wrap(module).isolated(), data).prunable(None)[0]
    assert site.prune(module, torch.arange(32) == 3)
    silent = gw.wrap(module).split(site.name)[0].predict(data).abs().sum((0, 1)) == 0
    assert silent.nonzero().tolist() == [[3]]


@pytest.mark.pretrained
def test_distilbert_reads_text_and_names_tokens():
    module, tokenizer = pretrained.hugging_face(pretrained.SENTIMENT)
    sentences = ["she was good", "she was very bad indeed", "he was good", "he was great"] * 3
    data = gw.Data(sentences, y=[1, 0, 1, 1] * 3, protected=["f", "f", "m", "m"] * 3)
    result = gw.explain("bias_influence", gw.wrap(module, preprocess=tokenizer), data)
    assert len(result.units) == 7
    assert {"she", "he", "bad"} <= set(result.features["input"])
    assert result.proxy == pytest.approx(-0.5, abs=0.02)
