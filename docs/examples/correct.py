"""Probe a pretrained image model for concepts, and correct it in the page.

ResNet-18 gets a new last layer for noisy digits (Alpaydin and Kaynak, UCI, as in scikit-learn). The
concepts are computed from each digit's class. The script saves a misread digit to upload.

Usage: python docs/examples/correct.py
"""

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torchvision.transforms import v2

import glasswork as gw
from glasswork_workbench import page

SHAPES = {
    "loop at the top": (8, 9),
    "loop at the bottom": (6, 8),
    "bar at the top": (5, 7),
    "curved": (0, 2, 3, 5, 6, 8, 9),
    "open to the left": (2, 3, 7),
}

digits = load_digits()
noisy = digits.images * 16 + np.random.default_rng(0).normal(0, 30, digits.images.shape)
images = [Image.fromarray(pixels).convert("RGB") for pixels in noisy.clip(0, 255).astype(np.uint8)]
concepts = pd.DataFrame({name: np.isin(digits.target, own) for name, own in SHAPES.items()})
rest, test = gw.Data(images, y=digits.target, concepts=concepts).hold_out(0.15)
train, annotated = rest.hold_out(0.5)

steps = v2.Resize((64, 64)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)
transform = v2.Compose([*steps, v2.Normalize([0.45] * 3, [0.225] * 3)])
resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
features = gw.wrap(resnet, preprocess=transform).split("global_pool")[0].predict(train.x)
last = LogisticRegression(C=0.1, max_iter=1000).fit(features, train.y)
resnet.fc.load_state_dict(
    {"weight": torch.tensor(last.coef_), "bias": torch.tensor(last.intercept_)}
)

model = gw.wrap(resnet, preprocess=transform, classes=list("0123456789"))
probed = gw.edit("concept_probe", model, annotated, layer="global_pool")
curve = gw.explain("intervenability", probed, test)

before = probed.predict(test.x).argmax(1).numpy()
after = probed.intervene(test.x, test.concepts).argmax(1).numpy()
print(f"Accuracy {np.mean(before == test.y):.2f}, and {np.mean(after == test.y):.2f} if corrected.")
row = np.flatnonzero((before != test.y) & (after == test.y))[0]
test.x[row].save("misread.png")
print(f"misread.png is a {test.y[row]}, taken for a {before[row]}. Upload it, and set:")
print(test.concepts.iloc[row].to_string())

if __name__ == "__main__":
    page.serve(probed, {"How far corrections help": curve})
