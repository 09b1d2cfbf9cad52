"""Small, untrained models of each library."""

import lightning
import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers
from PIL import Image
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PowerTransformer, SplineTransformer, StandardScaler
from torch import nn
from torch.testing import assert_close
from torchvision import models as zoo
from torchvision import transforms

import glasswork as gw
from glasswork.testing import check_adapter
from tests import models, pretrained

TINY = {
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "vocab_size": 20,
}
SMALL_SWIN = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]}
VISION = {
    "timm vit": (lambda: timm.create_model("test_vit", img_size=64), "blocks.5.norm1", "4 x 4"),
    "timm swin": (
        lambda: timm.create_model("swin_tiny_patch4_window7_224", img_size=64, **SMALL_SWIN),
        "layers.1",
        "8 x 8",
    ),
    "timm convnext": (lambda: timm.create_model("test_convnext"), "stages.3", "2 x 2"),
    "torchvision resnet": (zoo.resnet18, "layer4", "2 x 2"),
    "torchvision vit": (
        lambda: zoo.VisionTransformer(64, 16, 2, 2, 8, 8),
        "encoder.layers.encoder_layer_1.ln_1",
        "4 x 4",
    ),
    "torchvision swin": (
        lambda: zoo.SwinTransformer([4, 4], window_size=[4, 4], **SMALL_SWIN),
        "norm",
        "8 x 8",
    ),
}


@pytest.mark.parametrize("name", VISION)
def test_vision_models_and_their_bare_twins_give_a_feature_map(name):
    make, layer, resolution = VISION[name]
    module, x = make().eval(), torch.randn(2, 3, 64, 64)
    if name == "torchvision vit":
        nn.init.normal_(module.heads.head.weight)
    check_adapter(module, x, module(x))
    assert dict(gw.explain("grad_cam", module, x).diagnostics) == {
        "layer": layer,
        "resolution": resolution,
    }
    assert gw.explain("grad_cam", nn.Sequential(module), x).diagnostics["resolution"] == resolution


def test_arrays_of_bytes_are_read_as_images_of_any_size():
    model, rng = gw.wrap(timm.create_model("resnet10t")), np.random.default_rng(0)
    arrays = [rng.integers(256, size=(side, 50, 3), dtype=np.uint8) for side in (40, 60)]
    assert torch.equal(model.predict(arrays), model.predict(list(map(Image.fromarray, arrays))))
    with pytest.raises(gw.DataError, match=r"one image.*\[image\]"):
        model.predict(arrays[0])


def test_torchvision_weights_give_the_transform_and_the_names():
    module, weights, photo = (
        zoo.resnet18().eval(),
        zoo.ResNet18_Weights.DEFAULT,
        pretrained.photograph(),
    )
    expected = module(weights.transforms()(photo)[None])
    for preprocess in (weights, weights.transforms()):
        model = gw.wrap(module, preprocess=preprocess)
        for x in (photo, np.asarray(photo)[None], weights.transforms()(photo)[None]):
            assert_close(model.predict(x), expected)
        assert model.classes[281] == "tabby"
    with pytest.raises(gw.DataError, match="more than 8 bits"):
        model.predict(photo.convert("I"))


def test_a_transform_of_tensors_acts_inside_the_model():
    module, x = models.Residual().eval(), torch.rand(2, 3, 6, 6)
    model = gw.wrap(module, preprocess=transforms.Normalize(0.5, 0.25))
    assert_close(model.predict(x), module((x - 0.5) / 0.25))


@pytest.mark.parametrize(
    ("options", "kind", "multilabel"),
    [
        ({"num_labels": 3}, "logits", False),
        ({"num_labels": 1}, "values", False),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, "logits", True),
    ],
)
def test_a_classifiers_configuration_is_read(options, kind, multilabel):
    module = transformers.BertForSequenceClassification(transformers.BertConfig(**TINY, **options))
    x = models.tokens()
    check_adapter(module, x, module.eval()(**x).logits)
    assert (gw.wrap(module).kind, gw.wrap(module).spec.multilabel) == (kind, multilabel)
    assert gw.explain("deeplift", module, x).values.shape == (4, 5)


def test_token_classification_defaults_to_the_last_real_token():
    module = transformers.BertForTokenClassification(transformers.BertConfig(**TINY))
    assert gw.explain("saliency", module, models.tokens((5, 3))).target[:, 0].tolist() == [4, 2]


def test_next_token_with_left_padding():
    module = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY)).eval()
    ids = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 4]])
    x = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    check_adapter(
        module, x, torch.cat([module(ids[:1, 2:]).logits[:, -1], module(ids[1:]).logits[:, -1]])
    )


def test_a_decoder_classifier_reads_the_last_real_token_whatever_pads_it():
    config = transformers.LlamaConfig(**TINY, pad_token_id=19)
    module, x = transformers.LlamaForSequenceClassification(config).eval(), models.tokens((5, 3))
    x["input_ids"].clamp_(max=18)
    assert_close(gw.wrap(module).predict(x)[1:], module(x["input_ids"][1:, :3]).logits)


def test_an_embedding_that_only_lends_its_weights():
    config = transformers.T5Config(
        vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2
    )
    module, x = transformers.T5EncoderModel(config), models.tokens()
    embedded, whole = (gw.explain(n, module, x).diagnostics for n in ("deeplift", "kernel_shap"))
    assert_close(embedded["output_change"], whole["output_change"])


def test_a_segmentation_has_its_class_names():
    sizes = {"hidden_sizes": [8, 8, 10, 8], "depths": [1] * 4, "decoder_hidden_size": 8}
    config = transformers.SegformerConfig(**sizes, id2label={0: "skin", 1: "mole"})
    module, x = transformers.SegformerForSemanticSegmentation(config), torch.randn(1, 3, 32, 32)
    assert gw.explain("saliency", module, x, target=("mole", 2, 3)).labels == [["mole at 2, 3"]]


class Trained(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.loss = zoo.resnet18(num_classes=2), nn.CrossEntropyLoss()


class WithForward(Trained):
    def forward(self, x):
        return -self.net(x)


@pytest.mark.parametrize(
    ("cls", "sign", "layer"), [(Trained, 1, "layer4"), (WithForward, -1, "net.layer4")]
)
def test_lightning(cls, sign, layer):
    module, x = cls().eval(), torch.randn(2, 3, 64, 64)
    check_adapter(module, x, sign * module.net(x))
    assert gw.wrap(module).hints.feature_map == layer


def test_distributed_data_parallel(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        module, x = models.mlp(), torch.randn(3, 6)
        parallel = nn.parallel.DistributedDataParallel(module)
        check_adapter(parallel, x, module(x))
        assert gw.wrap(parallel).layers() == ["0", "1", "2"]
    finally:
        torch.distributed.destroy_process_group()


TRAIN = pd.DataFrame({"age": [40.0, 60, 80], "dose": [0.001, 0.002, 0.006], "ward": list("abb")})


def test_a_scaler_gives_explanations_in_the_original_units():
    frame, net = TRAIN[["age", "dose"]], nn.Linear(2, 2)
    scaler = StandardScaler().fit(frame)
    model, terms = (
        gw.wrap(net, preprocess=scaler),
        net.weight[0].detach().numpy() * scaler.transform(frame),
    )
    for name in ("integrated_gradients", "kernel_shap"):
        found = gw.explain(name, model, frame[["dose", "age"]], target=0).to_frame()
        np.testing.assert_allclose(found[["age", "dose"]], terms, atol=1e-5)


def test_an_encoder_of_categories_gives_one_score_for_each_column():
    encoder = make_column_transformer(
        (StandardScaler(), ["age", "dose"]), (OneHotEncoder(), ["ward"])
    )
    net = nn.Linear(4, 2)
    model = gw.wrap(net, preprocess=encoder.fit(TRAIN), reference=TRAIN)
    found = gw.explain("kernel_shap", model, TRAIN, target=0).to_frame()["ward"]
    np.testing.assert_allclose(
        found, [(net.weight[0, 2] - net.weight[0, 3]).item(), 0, 0], atol=1e-5
    )
    with pytest.raises(gw.ModelError, match="ward are categories"):
        gw.explain("saliency", model, TRAIN)


def test_numbers_that_are_encoded_as_categories():
    frame = TRAIN[["age", "dose"]]
    encoder = make_column_transformer(
        (StandardScaler(), ["age"]), (OneHotEncoder(handle_unknown="ignore"), ["dose"])
    )
    net = nn.Linear(4, 2)
    model = gw.wrap(net, preprocess=encoder.fit(frame), reference=TRAIN[["ward", "dose", "age"]])
    assert_close(model.predict(frame), net(torch.tensor(encoder.transform(frame)).float()))
    assert model.hints.baseline.tolist() == pytest.approx([60, 0.002])
    with pytest.raises(gw.ModelError, match="OneHotEncoder takes are categories"):
        gw.explain("integrated_gradients", model, frame)


@pytest.mark.parametrize(
    "step",
    [
        PowerTransformer(),
        PCA(3),
        make_column_transformer((SplineTransformer(), [4, 1]), (StandardScaler(), [0, 4, 3])),
    ],
)
def test_gradients_through_a_pipeline_with_a_missing_cell(step):
    x = np.random.default_rng(0).normal(size=(20, 5))
    x[1, 3] = np.nan
    pipeline = make_pipeline(SimpleImputer(add_indicator=True), step).fit(x)
    net = nn.Linear(pipeline.transform(x).shape[1], 2).double()
    found = gw.explain("saliency", gw.wrap(net, preprocess=pipeline), x, target=0, absolute=False)
    rises = [pipeline.transform(x + h) - pipeline.transform(x - h) for h in 1e-6 * np.eye(5)]
    expected = np.stack(rises, 1) @ net.weight[0].detach().numpy() / 2e-6
    np.testing.assert_allclose(found.values, expected, atol=1e-5)


def test_a_transformer_with_nothing_to_learn():
    class Log(BaseEstimator):
        def fit(self, x):
            return self

        def transform(self, x):
            return np.log1p(x)

    net, x = nn.Linear(2, 2), torch.rand(3, 2)
    assert_close(gw.wrap(net, preprocess=Log().fit(x)).predict(x), net(x.log1p()))


def test_a_transformer_must_be_fitted():
    with pytest.raises(gw.SettingsError, match="Fit the StandardScaler"):
        gw.wrap(nn.Linear(2, 2), preprocess=StandardScaler())
