"""A bottleneck on drawn scans and invented lab values, for a first look at the page.

`python -m glasswork_workbench.page.demo` fits it again.
"""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageFilter

import glasswork as gw

_FILE = Path(__file__).with_name("demo.glass")
_SIDE, _PIXELS_A_MM = 64, 1.15
_WALLS = ("intact", "thick", "broken")
# A name, the seed of the case, and the position of the concept whose source is shown.
_SAMPLES = (("A borderline case", 1, 3), ("A clear case", 12, 1), ("An unremarkable case", 9, 4))


def _patient(rng: np.random.Generator) -> dict[str, Any]:
    """Draw one patient's findings, scans, lab values and diagnosis."""
    ill = rng.normal()
    findings: dict[str, Any] = {
        "Free fluid": ill + 0.9 * rng.normal() > 0.4,
        "Appendicolith": ill + 1.5 * rng.normal() > 1,
        "Appendix wall": _WALLS[np.digitize(ill + 0.9 * rng.normal(), [0, 1])],
        "Diameter (mm)": float(np.clip(7 + ill + 1.1 * rng.normal(), 4, 11)),
        "Systemic inflammation": (inflamed := ill + 0.8 * rng.normal()) > 0,
    }
    labs = {
        "Age (years)": int(rng.integers(5, 18)),
        "Temperature (°C)": round(37.6 + 0.4 * inflamed + 0.5 * rng.normal(), 1),
        "CRP (mg/l)": round(max(28 + 13 * inflamed + 13 * rng.normal(), 1)),
        "Leukocytes (/nl)": round(max(11.5 + 2 * inflamed + 2.5 * rng.normal(), 3), 1),
        "Nausea": "yes" if inflamed + 2 * rng.normal() > 0 else "no",
    }
    fluid, stone, wall, diameter, systemic = findings.values()
    risk = 2.6 * fluid + 1.6 * stone + 1.2 * _WALLS.index(wall) + 1.8 * systemic
    risk += 0.7 * (diameter - 7) - 3.6 + rng.logistic()
    scans = [_scan(rng, fluid, stone, wall, diameter) for _ in range(rng.integers(1, 4))]
    diagnosis = "Appendicitis" if risk > 0 else "No appendicitis"
    return {"scans": scans, "labs": labs, "findings": findings, "diagnosis": diagnosis}


def _scan(rng: np.random.Generator, fluid: bool, stone: bool, wall: str, diameter: float) -> Any:
    """Draw a fan of speckle with a ring, and perhaps a dark pocket and a stone with its shadow."""
    down, across = np.mgrid[:_SIDE, :_SIDE] + 0.5

    def patch(distance: Any) -> Any:
        return np.clip(0.5 - distance, 0, 1)

    depth, side = np.hypot(down + 14, across - 32), rng.choice([-1, 1])
    echo = 0.42 + 0.07 * np.sin(depth / 2.2 + rng.uniform(0, 6)) * np.exp(-down / 14)
    y, x, radius = rng.uniform(25, 34), 32 + side * rng.uniform(3, 9), diameter * _PIXELS_A_MM
    centre = np.hypot(down - y, across - x)
    ring = patch(abs(centre - radius) - (1.5 if wall == "thick" else 0.7))
    if wall == "broken":
        ring *= np.sin(3 * np.arctan2(down - y, across - x) + rng.uniform(0, 6)) < 0.2
    echo = echo * (1 - 0.55 * patch(centre - radius)) + 0.45 * ring
    if fluid:
        pocket = np.hypot(
            1.5 * (down - rng.uniform(44, 52)), across - 32 + side * rng.uniform(9, 15)
        )
        echo *= 1 - rng.uniform(0.05, 0.95) * patch((pocket - rng.uniform(5, 10)) / 2)
    if stone:
        strength = rng.uniform(0.25, 1)
        echo *= 1 - 0.9 * strength * patch(abs(across - x) - 3) * (down > y + 2)
        echo += 0.9 * strength * patch(centre - 3)
    fan = patch(depth - 76) * patch(17 - depth) * patch(abs(across - 32) - 0.56 * (down + 14))
    grey = np.clip(echo * rng.gamma(14, 1 / 14, echo.shape), 0, 1) * fan
    return Image.fromarray((255 * grey).astype(np.uint8)).filter(ImageFilter.GaussianBlur(0.5))


def model() -> gw.Model:
    """Load the fitted model."""
    if not any(method.name == "concept_bottleneck" for method in gw.methods()):
        raise gw.PluginError("The demo needs the bottleneck plugin. Install it, or give a model.")
    loaded: gw.Model = gw.load(_FILE)
    return loaded


def samples() -> list[dict[str, Any]]:
    """Give cases that the model was not fitted on, in the form in which a browser sends them."""
    found = []
    for name, seed, concept in _SAMPLES:
        patient, files = _patient(np.random.default_rng(seed)), []
        for number, scan in enumerate(patient["scans"], 1):
            scan.save(file := io.BytesIO(), "png")
            data = base64.b64encode(file.getvalue()).decode()
            files.append({"name": f"scan-{number}.png", "data": data})
        cells = [str({"no": 0, "yes": 1}.get(cell, cell)) for cell in patient["labs"].values()]
        found.append({"name": name, "inputs": [files, [cells]], "concept": concept})
    return found


def fit(rows: int = 3000, epochs: int = 30) -> gw.Model:
    """Fit the model on new patients."""
    rng = np.random.default_rng(0)
    patients = pd.DataFrame([_patient(rng) for _ in range(rows)])
    scans = [torch.from_numpy(np.stack(own))[:, None] / 255 for own in patients["scans"]]
    x = {"Scans": {"views": scans}, "Lab values": pd.DataFrame(list(patients["labs"]))}
    findings = pd.DataFrame(list(patients["findings"]))
    findings["Appendix wall"] = pd.Categorical(findings["Appendix wall"], _WALLS)
    data = gw.Data(x, y=patients["diagnosis"], concepts=findings)
    return gw.fit(
        "concept_bottleneck",
        data,
        device="cpu",
        training="independent",
        hidden=32,
        target_hidden=0,
        dropout=0,
        weight_decay=0.1,
        batch_size=32,
        epochs=epochs,
        patience=epochs,
    )


if __name__ == "__main__":
    gw.save(fit(), _FILE)
