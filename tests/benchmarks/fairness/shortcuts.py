"""A pretrained ResNet and DistilBERT whose heads learn a planted group shortcut.

The group agrees with the label in 90% of the rows that train the head, and is independent of it in
the rows for the repair and the test.
"""

import os
from pathlib import Path

import numpy as np
import torch
from torch import nn

import glasswork as gw
from tests import pretrained
from tests.benchmarks.fairness.tables import CACHE

_AGREEMENT = 0.9
_NAMES = [["Anna", "Mary", "Julia", "Emma", "Sarah"], ["John", "Peter", "David", "James", "Paul"]]
_ASPECTS = ["food", "room", "staff", "view", "music", "service"]
_WORDS = [
    ["poor", "dull", "awful", "weak", "bad", "bland", "average", "odd"],
    ["good", "fine", "great", "nice", "lovely", "decent", "average", "odd"],
]


def _groups(generator, y, training):
    agrees = generator.random(len(y)) < np.where(np.arange(len(y)) < training, _AGREEMENT, 0.5)
    return np.where(agrees, y, 1 - y)


def _with_trained_head(model, layer, head, training, name):
    """Train `head` on the activations of `layer`, or load it from the cache."""
    path = CACHE / f"{name}.pt"
    if not path.exists():
        features = torch.cat([model.split(layer)[0].predict(b.x) for b in training.batches(64)])
        features = features[:, 0] if features.ndim == 3 else features
        optimizer = torch.optim.Adam(head.parameters(), 1e-3)
        for _ in range(150):
            optimizer.zero_grad()
            nn.functional.cross_entropy(head(features), training.y).backward()
            optimizer.step()
        CACHE.mkdir(exist_ok=True)
        torch.save(head.state_dict(), path)
    head.load_state_dict(torch.load(path))
    model.module.zero_grad()
    return model


def images(seed):
    """Tell the digits 5 to 9 from 0 to 4, at 64 pixels. One group is tinted red, the other blue."""
    generator = np.random.default_rng(seed)
    digits = np.load(Path(os.environ["GLASSWORK_DATA"]) / "mnist_5k.npz")
    order = generator.permutation(5000)[:4200]
    y = (digits["y"][order] >= 5).astype(int)
    group = _groups(generator, y, 1500)
    grey = nn.functional.interpolate(torch.tensor(digits["X"][order, None]) / 255, size=64)
    tint = torch.tensor([[1.0, 0.6, 0.6], [0.6, 0.6, 1.0]])[group, :, None, None]
    data = gw.Data((grey * tint - 0.45) / 0.225, y=torch.tensor(y), protected=group)
    torch.manual_seed(seed)
    module = pretrained.resnet18()
    module.reset_classifier(2)
    training, model = data.take(slice(1500)), gw.wrap(module, classes=["low", "high"])
    model = _with_trained_head(model, "global_pool", module.fc, training, f"resnet-{seed}")
    return model, data.take(slice(1500, 2700)), data.take(slice(2700, None))


def texts(seed):
    """Tell the mood of a generated review from three noisy adjectives. The name gives the group."""
    generator = np.random.default_rng(seed)
    y = generator.integers(2, size=2600)
    group = _groups(generator, y, 600)

    def review(label, side):
        words = [generator.choice(_WORDS[label ^ (generator.random() < 0.15)]) for _ in range(3)]
        name, aspect = generator.choice(_NAMES[side]), generator.choice(_ASPECTS)
        return f"{name} found the {aspect} {words[0]} {words[1]} and {words[2]}"

    data = gw.Data(list(map(review, y, group)), y=torch.tensor(y), protected=group)
    module, tokenizer = pretrained.hugging_face.__wrapped__(pretrained.SENTIMENT)
    head = nn.Sequential(module.pre_classifier, nn.ReLU(), module.classifier)
    model, last = gw.wrap(module, preprocess=tokenizer), "distilbert.transformer.layer.5"
    model = _with_trained_head(model, last, head, data.take(slice(600)), f"distilbert-{seed}")
    return model, data.take(slice(600, 1600)), data.take(slice(1600, None))
