import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import glasswork as gw
from glasswork import testing
from glasswork_vadesc import metrics
from tests import pretrained
from tests.plugins.vadesc.cohorts import QUICK, clinic, scans

DATA, GROUP = scans()
TEST, TEST_GROUP = scans(60, seed=1)


def fit(data=DATA, **settings):
    return gw.fit("vadesc", data, **{"clusters": 2, **QUICK, **settings})


def accuracy(model, x=TEST.x):
    return (model.output("clusters").predict(x).argmax(1).numpy() == TEST_GROUP).mean()


def shows_the_corners(means):
    means = means.reshape(2, 8, 8)
    difference = means[:, :4, :4].mean((1, 2)) - means[:, 4:, 4:].mean((1, 2))
    return difference[0] > 0.3 and difference[1] < -0.3


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve, self.norm, self.out = (
            nn.Conv2d(1, 4, 3, 2, 1),
            nn.BatchNorm2d(4),
            nn.Linear(64, 6),
        )

    def forward(self, x):
        return self.out(self.norm(self.convolve(x)).relu().flatten(1))


def decoder():
    return nn.Sequential(
        nn.Linear(6, 64), nn.ReLU(), nn.Unflatten(1, (4, 4, 4)), nn.ConvTranspose2d(4, 1, 2, 2)
    )


def test_images_give_prototype_images():
    model = fit()
    result = gw.explain("prototypes", model, TEST, cases=3)
    assert accuracy(model) == 1
    assert shows_the_corners(result.means)
    assert torch.equal(result.cases, torch.tensor(TEST.x[result.nearest["id"]]))
    assert model.sample(0, 5).shape == (5, 1, 8, 8)
    assert len(result.plot().axes) == 2 + 2 * 4
    assert result.to_frame().equals(result.summary)
    assert gw.explain("saliency", model, TEST.x[:2]).values.shape == (2, 1, 8, 8)
    with pytest.raises(gw.DataError, match="rows of shape"):
        model.predict(TEST.x[:, :, :5])


def pillow(x):
    return [Image.fromarray((255 * image[0]).astype(np.uint8)) for image in x]


FORMS = {
    "bytes": lambda x: torch.tensor(255 * x[:, 0]).to(torch.uint8),
    "large, channels last": lambda x: x[:, 0, :, :, None].repeat(10, 1).repeat(10, 2).repeat(3, 3),
    "volumes": lambda x: x[:, :, None].repeat(6, 2).repeat(6, 3).repeat(6, 4),
    "pillow": pillow,
}


@pytest.mark.parametrize("form", FORMS)
def test_images_in_any_form(form, tmp_path):
    data, x = DATA.replace(x=FORMS[form](DATA.x)).take(slice(60)), FORMS[form](TEST.x)
    gw.save(fit(data, latent=3), tmp_path / "model.glass")
    model = gw.load(tmp_path / "model.glass")
    assert accuracy(model, x) == 1
    assert model.sample(1).shape[1:] == np.shape(x[0])
    gw.explain("prototypes", model, TEST.replace(x=x), cases=1).plot()


def test_a_shuffling_loader_gives_the_same_model():
    tensors = (torch.tensor(part) for part in (DATA.x, DATA.time, DATA.event))
    loader = DataLoader(TensorDataset(*tensors), 16, shuffle=True)
    model = fit(gw.Data(loader, fields=("x", "time", "event")))
    assert torch.allclose(model.predict(TEST), fit().predict(TEST), atol=1e-3)


@pytest.mark.parametrize("back", [decoder, lambda: None])
def test_own_encoder_and_decoder(back):
    model = fit(encoder=Encoder(), decoder=back(), epochs=15, learning_rate=0.01, latent=2)
    assert accuracy(model) > 0.95
    assert shows_the_corners(gw.explain("prototypes", model, TEST).means)
    assert model.sample(0, 2).shape == (2, 1, 8, 8)


def test_own_modules_conform():
    testing.check_family(
        "vadesc", DATA.take(slice(50)), encoder=Encoder(), decoder=decoder(), clusters=2, **QUICK
    )


def test_own_modules_get_the_encoded_table():
    data, group = clinic(300)
    model = fit(
        data, encoder=nn.Linear(8, 6), decoder=nn.Linear(6, 8), epochs=12, learning_rate=0.03
    )
    assert metrics.cluster_accuracy(model.output("clusters").predict(data), group) > 0.9
    assert model.sample(1, 200)["age"].mean() > model.sample(0, 200)["age"].mean() + 8
    assert gw.explain("integrated_gradients", model, data.x[:2]).values.shape == (2, 6)
    with pytest.raises(gw.ModelError, match="decoder gives rows of shape"):
        fit(data, encoder=nn.Linear(8, 6), decoder=nn.Linear(6, 5))


def test_a_frozen_backbone_stays_as_it_is():
    backbone = Encoder()
    model = fit(backbone=backbone, latent=3)
    own = model.module.features.backbone.state_dict()
    assert accuracy(model) > 0.95
    assert all(torch.equal(own[name], tensor) for name, tensor in backbone.state_dict().items())
    assert shows_the_corners(gw.explain("prototypes", model, TEST).means)
    assert model.sample(0, 3).shape == (3, 64)


def test_tuning_teaches_a_backbone_what_it_ignored_and_keeps_its_statistics():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 4)).astype(np.float32)
    data = gw.Data(x, time=rng.exponential(np.exp(2 * x[:, 3])), event=np.ones(400))
    backbone = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    backbone[1].weight.data = 0.05 * torch.eye(4)[:3]
    backbone(torch.tensor(x))
    frozen, tuned = (
        fit(data, backbone=backbone, layer="1", tune=t, epochs=8) for t in (False, True)
    )
    assert tuned.evaluate(data)["concordance"] > frozen.evaluate(data)["concordance"] + 0.03
    assert torch.equal(tuned.module.features.backbone[0].running_mean, backbone[0].running_mean)
    assert not backbone[1].weight[:, 3].any()


@pytest.mark.pretrained
def test_a_pretrained_resnet_reads_photographs():
    from torchvision.transforms import v2

    read = v2.Compose(
        [v2.RGB(), v2.Resize(32), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    )
    backbone = gw.wrap(pretrained.resnet18(), preprocess=read)
    model = fit(DATA.replace(x=pillow(DATA.x)), backbone=backbone, layer="layer2", latent=3)
    assert accuracy(model, pillow(TEST.x)) > 0.9
    result = gw.explain("prototypes", model, TEST.replace(x=pillow(TEST.x)), cases=2)
    assert result.cases.shape == (4, 3, 32, 32)


@pytest.mark.parametrize("levels", [("dead", "living"), ("cancer", None)])
def test_a_column_that_spells_out_the_event_is_refused(levels):
    data = clinic(100)[0]
    leaking = data.replace(x=data.x.assign(fate=np.where(data.event, *levels)))
    with pytest.raises(gw.DataError, match=r"'fate' .* the event itself"):
        gw.fit("vadesc", leaking)
