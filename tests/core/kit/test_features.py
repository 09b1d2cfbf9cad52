import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_tensor

import glasswork as gw
from glasswork.kit import Features
from glasswork.testing import untouched


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.act, self.head = nn.Embedding(9, 4), nn.Tanh(), nn.Linear(4, 2)

    def forward(self, ids, attention_mask):
        return self.head(self.act(self.act(self.embed(ids)))[:, 0])


def network():
    layers = nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU(inplace=True), nn.Flatten()
    module = nn.Sequential(*layers, nn.Linear(125, 2))
    module(torch.randn(8, 3, 7, 7))
    return module.eval()


def test_feature_maps_are_averaged_and_later_layers_do_not_run():
    module, x = network(), torch.randn(4, 3, 7, 7)
    features = Features.of(module, x, layer="1")
    features.backbone[4].register_forward_pre_hook(lambda *_: pytest.fail("the head ran"))
    assert features.width == 5
    torch.testing.assert_close(features.model().predict(x), module[:2](x).mean((2, 3)))


def test_by_default_a_classifier_loses_its_head():
    module, x = network(), torch.randn(4, 3, 7, 7)
    torch.testing.assert_close(Features.of(module, x)(x), module[:4](x))
    assert Features.of(gw.wrap(module, kind="embedding"), x).width == 2


def test_padding_tokens_do_not_count():
    module, ids = Tokens(), torch.tensor([[1, 2, 0, 0]])
    x = {"ids": ids, "attention_mask": ids > 0}
    wanted = module.embed(ids[:, :2]).tanh().tanh().mean(1)
    torch.testing.assert_close(Features.of(module, x, layer="act#1").model().predict(x), wanted)
    with pytest.raises(gw.LayerError, match="act#0"):
        Features.of(module, x, layer="act")


def test_tuning_reaches_only_the_copy_and_spares_trained_statistics():
    module, x = network(), torch.randn(4, 3, 7, 7)
    with untouched(module):
        features = Features.of(module, x, layer="2", tune=True)
        features(x).sum().backward()
    assert features.backbone[0].weight.grad.any()
    assert not features.backbone[1].weight.requires_grad


def test_it_saves_with_a_users_class_and_preprocessing(tmp_path):
    module = type("Own", (nn.Sequential,), {})(*network())
    images = [Image.new("RGB", (7, 7), color) for color in ("red", "blue")]
    model = Features.of(gw.wrap(module, preprocess=to_tensor), images, layer="2").model()
    gw.save(model, tmp_path / "features.glass")
    loaded = gw.load(tmp_path / "features.glass", base=gw.wrap(module, preprocess=to_tensor))
    torch.testing.assert_close(loaded.predict(images), model.predict(images))


@pytest.mark.parametrize("layer", ["backbone.0", "backbone.2"])
def test_it_can_be_split_inside_the_backbone(layer):
    x = torch.randn(4, 3, 7, 7)
    model = Features.of(network(), x, layer="2").model()
    body, head = model.split(layer)
    state = body(x)
    torch.testing.assert_close(head(state), model.predict(x))
    assert not torch.allclose(head(state.replace(state.value + 1)), model.predict(x))
