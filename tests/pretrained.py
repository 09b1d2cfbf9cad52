"""Real checkpoints for tests marked `pretrained`."""

import functools

import pytest

RESNET = "microsoft/resnet-50"
VIT = "google/vit-base-patch16-224"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GPT = "distilbert/distilgpt2"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

_CLASSES = {
    RESNET: "AutoModelForImageClassification",
    VIT: "AutoModelForImageClassification",
    SENTIMENT: "AutoModelForSequenceClassification",
    GPT: "AutoModelForCausalLM",
    ENCODER: "AutoModel",
}


@functools.cache
def hugging_face(name):
    """Give the model and its tokenizer or processor, or skip the test if they cannot be had."""
    import transformers

    try:
        module = getattr(transformers, _CLASSES[name]).from_pretrained(name)
        return module, transformers.AutoProcessor.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


@functools.cache
def resnet18():
    import timm

    try:
        return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except OSError as error:
        pytest.skip(f"cannot download resnet18: {error}")


def photograph():
    """A portrait of Grace Hopper (US Navy, public domain) that matplotlib ships."""
    from matplotlib import cbook
    from PIL import Image

    with Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as image:
        return image.convert("RGB")
