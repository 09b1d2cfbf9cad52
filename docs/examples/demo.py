"""Explain two pretrained models as they are, and write one HTML report.

Usage: python docs/examples/demo.py [REPORT.html]
"""

import sys

import torch
import transformers
from matplotlib import cbook
from PIL import Image
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from torch import nn

import glasswork as gw
from glasswork import kit

RESNET = "microsoft/resnet-50"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = [
    "The nurses were wonderful, although the wait was long.",
    "Nobody explained the results, and I left more worried than I came.",
    "It was not bad at all.",
]


def download():
    """Wrap the two checkpoints."""
    resnet = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    processor = transformers.AutoImageProcessor.from_pretrained(RESNET)
    bert = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return (
        gw.wrap(resnet.to(device), preprocess=processor),
        gw.wrap(bert.to(device), preprocess=tokenizer),
    )


def explain_pretrained(resnet, bert):
    """Explain a US Navy portrait of Grace Hopper, which matplotlib ships, and three sentences."""
    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    images = (
        gw.Pipeline()
        .explain("Photo: two classes", "grad_cam", targets=["military uniform", "bow tie"])
        .explain("Photo: pixels", "integrated_gradients", most_steps=96)
        .explain("Photo: before the last stage", "deeplift", layer="resnet.encoder.stages.2")
        .explain("Photo: hidden squares", "occlusion", window=56)
    )
    texts = (
        gw.Pipeline()
        .explain("Text: gradients", "integrated_gradients")
        .explain("Text: Shapley values", "kernel_shap", samples=128)
        .explain(
            "Text: which method to trust",
            "compare",
            explainers=["saliency", "input_x_gradient", "ablation"],
            checks=["deletion", "insertion", "infidelity"],
            steps=8,
        )
    )
    return {**images.run(resnet, explain=photo), **texts.run(bert, explain=SENTENCES)}


def explain_small_model():
    """Train a network on the Wisconsin breast cancer table, and explain it on held-out rows."""
    data = load_breast_cancer(as_frame=True)
    train, test, labels, _ = train_test_split(data.data, data.target, random_state=0)
    scaler = StandardScaler().fit(train)
    x, y = torch.tensor(scaler.transform(train)).float(), torch.tensor(labels.to_numpy())
    with kit.seeded(0):
        net = nn.Sequential(nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 2))

    def loss(rows):
        return nn.functional.cross_entropy(net(x[rows]), y[rows])

    kit.train(net, loss, kit.minibatches(len(x), 32, x.device), epochs=30, seed=0)
    model = gw.wrap(net, preprocess=scaler, classes=data.target_names)
    steps = (
        gw.Pipeline()
        .explain("Shapley values", "kernel_shap", target="malignant")
        .explain("Gradients", "integrated_gradients", target="malignant")
        .explain("Which method to trust", "compare", explainers=["saliency", "lime", "kernel_shap"])
    )
    return dict(steps.run(model, explain=test))


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) > 1 else "demo.html"
    try:
        models = download()
    except OSError:
        print("Cannot download the pretrained models. Using a small model on bundled data instead.")
        results = explain_small_model()
    else:
        results = explain_pretrained(*models)
    gw.Results(results).report(path, title="Glasswork demo")
    print(f"Wrote {path}")
