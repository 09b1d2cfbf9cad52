"""Images and texts: our encoder, and a user's backbone, frozen or tuned."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchvision.transforms.functional import to_tensor

import glasswork as gw
from glasswork import testing
from tests import pretrained

FIELDS = ("x", "y", "concepts")


def pictures(rows):
    """Each concept brightens one colour."""
    c = torch.rand(rows, 2) < 0.5
    images = 0.6 * torch.rand(rows, 3, 8, 8)
    images[:, :2] += 0.3 * c[..., None, None]
    return gw.Data(images, y=c.all(1), concepts=c)


class Counting(nn.Module):
    seen = 0

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.fc = nn.Linear(8, 5)
        self.body(torch.rand(9, 3, 8, 8))

    def forward(self, x):
        Counting.seen += len(x)
        return self.fc(self.body(x).mean((2, 3)))


def fit(data, **settings):
    return gw.fit("concept_bottleneck", data, **{"hidden": 16, "device": "cpu", **settings})


def loader(data, **options):
    rows = TensorDataset(data.x, data.y, data.concepts)
    return gw.Data(DataLoader(rows, 16, **options), fields=FIELDS)


def test_our_encoder_learns_the_same_from_a_loader():
    data = pictures(120)
    model = fit(data, epochs=5)
    assert model.report.target_scores["auroc"] > 0.95
    testing.assert_same(fit(loader(data, shuffle=True), epochs=5).module, model.module, 1e-4)


def test_a_frozen_backbone_sees_each_image_once_and_stays_as_it_is():
    backbone, Counting.seen = Counting(), 0
    model = fit(loader(pictures(200), shuffle=True), backbone=backbone, side=2, training="joint")
    assert Counting.seen == 200 + 1  # One row shows the features' shape.
    testing.assert_same(model.module.stems[0][0].backbone, backbone)
    assert model.report.target_scores["auroc"] > 0.95


def test_a_backbone_sees_only_the_real_views():
    data, Counting.seen = pictures(60), 0
    rows = [image.expand(1 + i % 3, -1, -1, -1) for i, image in enumerate(data.x)]
    model = fit(data.replace(x=rows), backbone=Counting(), epochs=1)
    assert Counting.seen == 120 + 1
    model.intervene(rows, {"c0": 1})
    assert Counting.seen == 240 + 1


def test_tuning_learns_what_the_frozen_features_lack():
    backbone, data = Counting(), pictures(200)
    backbone.body[0].weight.data[:, 1] = 0  # Blind to the second concept.
    frozen = fit(data, backbone=backbone, layer="body")
    with testing.untouched(backbone):
        tuned = fit(data, backbone=backbone, layer="body", tune=True, backbone_rate=3e-3, epochs=60)
    scores = [model.report.concept_scores["c1"]["auroc"] for model in (frozen, tuned)]
    assert scores[0] < 0.8 < 0.95 < scores[1]
    testing.assert_same(tuned.module.stems[0][0].backbone.body[1], backbone.body[1])
    found = tuned.output("concepts").predict(data.x)[:, 1]
    assert ((found > 0.5) == data.concepts[:, 1]).float().mean() > 0.9


def test_a_loader_that_can_only_be_read_through():
    class Once(IterableDataset):
        def __iter__(self):
            return zip(data.x, data.y, data.concepts, strict=True)

    data, held = pictures(100), pictures(40)
    stream = gw.Data(DataLoader(Once(), 16), fields=FIELDS)
    with pytest.raises(gw.DataError, match="validation="):
        fit(stream, backbone=Counting())
    with pytest.raises(gw.DataError, match="freeze the backbone"):
        fit(stream, validation=held)
    assert fit(stream, backbone=Counting(), validation=held).report.target_scores["auroc"] > 0.95


def test_lists_of_pictures_beside_a_table_save_and_load(tmp_path):
    data = pictures(60)
    images = [Image.fromarray((255 * i).byte().permute(1, 2, 0).numpy()) for i in data.x]
    x = {
        "scans": [[i] * (n % 3) for n, i in enumerate(images)],
        "labs": np.random.default_rng(0).random((60, 2)),
    }
    backbone = gw.wrap(Counting(), preprocess=to_tensor)
    model = fit(data.replace(x=x), backbone={"scans": backbone}, tune=True, epochs=2)
    gw.save(model, tmp_path / "model.glass")
    loaded = gw.load(tmp_path / "model.glass", base=backbone)
    testing.assert_same(loaded.intervene(x, {"c0": 1}), model.intervene(x, {"c0": 1}), 1e-6)


@pytest.mark.parametrize("settings", [{}, {"tune": True}, {"backbone": None}])
def test_image_models_conform(settings):
    settings = {"backbone": Counting(), "hidden": 4, "epochs": 1, "side": 1, **settings}
    testing.check_family("concept_bottleneck", pictures(24), **settings)


@pytest.mark.pretrained
def test_texts_through_a_pretrained_encoder():
    module, tokenizer = pretrained.hugging_face(pretrained.ENCODER)
    c = np.arange(48)[:, None] // [1, 2] % 2
    texts = [
        f"Day {i}: {'fever' * a or 'calm'}{' and a bad cough' * b}." for i, (a, b) in enumerate(c)
    ]
    data = gw.Data(texts, y=c.all(1), concepts={"fever": c[:, 0], "cough": c[:, 1]})
    model = fit(data, backbone=gw.wrap(module, preprocess=tokenizer), layer="encoder.layer.1")
    new = ["Day 99: fever.", "Day 70: calm and a bad cough."]
    found = model.output("concepts").predict(new)
    assert (found > 0.5).tolist() == [[True, False], [False, True]]
    testing.assert_same(model.output("concepts").predict(new[:1]), found[:1], 1e-4)
