"""Real checkpoints, wrapped with no code of the user's."""

import pytest
import torch
from torch.testing import assert_close

import glasswork as gw
from glasswork.testing import check_adapter
from tests import pretrained
from tests.models import count_rows

pytestmark = pytest.mark.pretrained
REVIEWS = ["A dreadful film.", "The acting was quite simply wonderful, from start to end."]


def wrapped(name):
    module, preprocess = pretrained.hugging_face(name)
    return gw.wrap(module, preprocess=preprocess)


@pytest.mark.parametrize("name", [pretrained.RESNET, pretrained.VIT])
def test_image_classifiers(name):
    module, processor = pretrained.hugging_face(name)
    photo = pretrained.photograph()
    model, pixels = wrapped(name), processor(photo, return_tensors="pt")
    with torch.no_grad():
        logits = module(**pixels).logits
    assert_close(model.predict(photo), logits)
    result = gw.explain("grad_cam", model, photo, targets=["military uniform", "mortarboard"])
    assert result.values.shape == (1, 2, 3, 224, 224)
    assert -0.01 < result.inputs.min() < result.inputs.max() < 1.01
    layer = result.diagnostics["layer"]
    assert layer in ("resnet.encoder.stages.3", "vit.layers.11.layernorm_before")
    assert not torch.allclose(result.values[0, 0], result.values[0, 1])


def test_timm_reads_images_and_names_classes_by_itself():
    module, photo = pretrained.resnet18(), pretrained.photograph()
    check_adapter(module, [photo, photo.rotate(90).convert("L")])
    result = gw.explain("integrated_gradients", module, photo, layer="layer3")
    assert result.labels == [["bow tie, bow-tie, bowtie"]]
    assert result.diagnostics["completeness_error"] < 0.011 * result.diagnostics["output_change"]


@pytest.mark.parametrize("name", ["integrated_gradients", "ablation"])
def test_sentiment_rests_on_the_telling_word(name):
    result = gw.explain(name, wrapped(pretrained.SENTIMENT), REVIEWS)
    frame = result.to_frame()
    assert result.labels == [["NEGATIVE"], ["POSITIVE"]]
    assert frame.loc[frame.groupby("row")["value"].idxmax(), "token"].tolist() == [
        "dreadful",
        "wonderful",
    ]
    assert (frame[frame["token"].isin(["[CLS]", "[SEP]"])]["value"] == 0).all()
    assert (result.values[0, 6:] == 0).all()
    assert "dreadful" in [text.get_text() for text in result.plot().axes[0].texts]


def test_texts_of_mixed_length_keep_their_rows_and_targets():
    model, texts, target = (
        wrapped(pretrained.SENTIMENT),
        [REVIEWS[1], "Fine.", REVIEWS[1]],
        [0, 1, 1],
    )
    together = gw.explain("input_x_gradient", model, texts, target=target)
    for row, text in enumerate(texts):
        alone = gw.explain("input_x_gradient", model, text, target=target[row])
        assert_close(
            together.values[row, : len(alone.tokens[0])], alone.values[0], atol=1e-4, rtol=1e-3
        )
        assert (together.tokens[row], together.labels[row]) == (alone.tokens[0], alone.labels[0])


def test_text_classifier_conforms_and_splits_late():
    module, tokenizer = pretrained.hugging_face(pretrained.SENTIMENT)
    with torch.no_grad():
        logits = module(**tokenizer(REVIEWS, padding=True, return_tensors="pt")).logits
    check_adapter(module, REVIEWS, logits, preprocess=tokenizer)
    model = wrapped(pretrained.SENTIMENT).copy()
    seen = count_rows(model.module.distilbert.transformer.layer[3])
    body, head = model.split("distilbert.transformer.layer.4.ffn.lin1")
    state = body(REVIEWS)
    seen.clear()
    assert_close(head(state[[1, 0, 1]]), logits[[1, 0, 1]], atol=1e-4, rtol=1e-4)
    assert seen == []
    with pytest.raises(gw.DataError, match="602 tokens"):
        model.predict("word " * 600)


def test_next_token_ignores_padding():
    module, tokenizer = pretrained.hugging_face(pretrained.GPT)
    prompts = ["The Eiffel Tower is in the city of", "one, two,"]
    with torch.no_grad():
        alone = [module(**tokenizer(p, return_tensors="pt")).logits[0, -1] for p in prompts]
    model = wrapped(pretrained.GPT)
    assert_close(model.predict(prompts), torch.stack(alone), atol=1e-3, rtol=1e-4)
    body, head = model.split("transformer.h.3")
    state = body(prompts)
    assert state.plan.steps is not None
    assert_close(head(state[[1, 0]]), torch.stack(alone[::-1]), atol=1e-3, rtol=1e-4)
    result = gw.explain("integrated_gradients", model, prompts[1])
    assert result.labels == [[tokenizer.decode(alone[1].argmax())]]
    assert (
        result.diagnostics["completeness_error"] < 0.02 * result.diagnostics["output_change"].abs()
    )


def test_an_encoder_is_explained_without_a_label():
    model = wrapped(pretrained.ENCODER)
    result = gw.explain("kernel_shap", model, "the cat sleeps")
    embedding, blank = model.predict(["the cat sleeps", "[MASK] [MASK] [MASK]"])
    assert_close(result.values.sum(), embedding @ (embedding - blank), atol=1e-3, rtol=1e-3)
