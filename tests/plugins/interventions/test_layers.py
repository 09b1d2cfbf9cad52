"""Feature maps, token sequences and real checkpoints, against a plain pass with a hook."""

import itertools

import pytest
import torch
from torch import nn

import glasswork as gw
from tests import pretrained


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(6, 6, 3, padding=1), nn.Conv2d(6, 6, 3, padding=1)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.second(self.relu(self.first(x)))
        out += x
        return self.relu(out)


def residual():
    tail = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 2)
    return nn.Sequential(nn.Conv2d(3, 6, 3), Block(), Block(), *tail).eval()


def pictures(rows):
    concepts = (torch.rand(rows, 3) < 0.5).float()
    x = concepts[..., None, None] + torch.randn(rows, 3, 8, 8)
    return gw.Data(x, y=concepts[:, 0], concepts=concepts)


class Reader(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.batch_first, self.embed, self.last = batch_first, nn.Embedding(9, 8), nn.Linear(8, 2)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first) for _ in range(2)
        )

    def forward(self, ids, attention_mask):
        h = self.embed(ids if self.batch_first else ids.T)
        for layer in self.layers:
            h = layer(h, src_key_padding_mask=attention_mask == 0)
        return self.last(h[:, 0] if self.batch_first else h[0])


def test_an_edit_inside_a_residual_block_equals_a_hook():
    module, data = residual(), pictures(200)
    model = gw.edit("concept_probe", module, data, layer="2.first")
    x, values = data.x[:8], 1 - data.concepts[:8]
    shift = model.intervener(x).edit(values).shift
    assert shift.any(1).all()
    output = model.intervene(x, values)
    module[2].first.register_forward_hook(lambda _, __, z: z + shift[..., None, None])
    torch.testing.assert_close(output, module(x))
    assert model.intervene(torch.randn(2, 3, 11, 9), {"c0": 1, "c1": 0}).shape == (2, 2)


def test_candidates_are_whole_blocks_and_a_second_call_can_be_addressed():
    module, data = residual(), pictures(200)
    assert list(gw.edit("concept_probe", module, data).report.layers) == ["0", "1", "4"]
    assert gw.edit("concept_probe", module, data, layer="1.relu#1").report.encoded
    with pytest.raises(gw.LayerError, match="runs 2 times"):
        gw.edit("concept_probe", module, data, layer="1.relu")


@pytest.mark.parametrize("batch_first", [True, False])
def test_padding_changes_no_edit(batch_first):
    mask = (torch.arange(6) < torch.randint(2, 7, (300, 1))).long()
    ids = torch.randint(1, 9, (300, 6)) * mask
    x = {"ids": ids, "attention_mask": mask}
    data = gw.Data(x, y=ids[:, 0] % 2, concepts={"three": (ids == 3).any(1)})
    model = gw.edit(
        "intervenability_finetuning", Reader(batch_first), data, layer="layers.0", epochs=1
    )
    assert model.report.scores["three"]["auroc"] > 0.7
    longer = {key: nn.functional.pad(part, (0, 3)) for key, part in x.items()}
    found = model.inspect(x, {"three": 1})
    assert found.diagnostics["moved"].any()
    torch.testing.assert_close(
        found.after, model.inspect(longer, {"three": 1}).after, rtol=0, atol=1e-4
    )
    torch.testing.assert_close(found.concepts_before, model.output("concepts").predict(longer))


def test_a_model_that_takes_few_rows_and_returns_a_dict(tmp_path):
    class Picky(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = residual()

        def forward(self, x):
            assert len(x) <= 16
            return {"other": x.sum((1, 2)), "score": self.net(x).softmax(1)}

    base, data = gw.wrap(Picky(), outputs=lambda out: out["score"]), pictures(100)
    model = gw.edit("intervenability_finetuning", base, data, batch_size=40, epochs=2)
    assert model.kind == "probabilities"
    gw.save(model, tmp_path / "model.glass")
    loaded = gw.load(tmp_path / "model.glass", base=base)
    torch.testing.assert_close(*(m.intervene(data.x, data.concepts) for m in (model, loaded)))


@pytest.mark.pretrained
def test_a_real_text_model():
    module, tokenizer = pretrained.hugging_face(pretrained.SENTIMENT)
    words = {
        "great": 1,
        "lovely": 1,
        "superb": 1,
        "fine": 1,
        "awful": 0,
        "dull": 0,
        "bad": 0,
        "poor": 0,
    }
    pairs = list(itertools.product(["the plot is", "its cast was really", "music:", "so"], words))
    texts = [f"{start} {word}" for start, word in pairs]
    data = gw.Data(texts, concepts={"praise": [words[word] for _, word in pairs]})
    wrapped = gw.wrap(module, preprocess=tokenizer)
    model = gw.edit("concept_probe", wrapped, data, layer="distilbert.transformer.layer.4")
    text = ["a boring film", "it was not good at all"]
    assert torch.equal(model.predict(text), wrapped.predict(text))
    assert model.predict(text).argmax(1).tolist() == [0, 0]
    assert model.intervene(text, {"praise": 1}).argmax(1).tolist() == [1, 1]
