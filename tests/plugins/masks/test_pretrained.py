import pytest
import torch
from sklearn.datasets import load_digits

import glasswork as gw
from tests import pretrained

pytestmark = pytest.mark.pretrained


def test_dynamask_keeps_the_words_that_carry_the_sentiment():
    module, tokenizer = pretrained.hugging_face(pretrained.SENTIMENT)
    texts = ["the film that we saw on monday was dreadful", "a wonderful day"]
    result = gw.explain("dynamask", gw.wrap(module, preprocess=tokenizer), texts, area=0.2, steps=2)
    frame = result.to_frame()
    assert {"dreadful", "wonderful"} <= set(frame.token[frame.value > 0.5])
    assert result.values[1, 5:].eq(0).all()
    assert result.plot().axes


def test_dynamask_on_a_feature_map():
    model, photograph = gw.wrap(pretrained.resnet18()), pretrained.photograph()
    result = gw.explain("dynamask", model, [photograph], layer="layer4")
    assert result.dims == ("row", "height", "width")
    assert result.values.shape == (1, 7, 7)
    assert result.diagnostics["error"] <= 0.04
    assert result.diagnostics["area"] < 0.5
    assert result.plot().axes


@pytest.mark.parametrize("name", ["invase", "senn"])
def test_a_family_on_a_frozen_backbone(name, tmp_path):
    x, y = load_digits(n_class=3, return_X_y=True)
    x = torch.tensor(x / 8 - 1).float().view(-1, 1, 8, 8).repeat(1, 3, 1, 1)
    x = torch.nn.functional.interpolate(x, 24, mode="bilinear")
    backbone = pretrained.resnet18()
    settings = {"backbone": backbone, "layer": "layer1", "epochs": 8, "device": "cpu"}
    model = gw.fit(name, gw.Data(x, y=y), **settings)
    assert model.report.diagnostics["auroc"] > 0.97
    gw.save(model, path := tmp_path / "model.glass")
    result = gw.explain(name, gw.load(path, base=backbone), x[:5])
    assert torch.equal(result.values, gw.explain(name, model, x[:5]).values)
    assert result.values.shape == (5, 64)
