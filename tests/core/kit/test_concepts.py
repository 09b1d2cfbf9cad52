import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F

import glasswork as gw
from glasswork.kit import Concepts, Histograms, Label

NAN = float("nan")
TABLE = pd.DataFrame(
    {
        "fluid": ["yes", "no", None, "no"],
        "wall": ["thin", "thick", "broken", None],
        "size": [2.5, NAN, 6.5, 4.5],
    }
)
CONCEPTS = Concepts.of(TABLE)


def test_columns():
    assert CONCEPTS.kinds == ("binary", "categorical", "continuous")
    assert CONCEPTS.columns == ("fluid", "wall=broken", "wall=thick", "wall=thin", "size")
    assert Concepts.of(np.eye(2)).names == ("c0", "c1")
    assert Concepts.of(np.eye(2), {"c1": "continuous"}).kinds == ("binary", "continuous")


def test_one_loss_call_equals_a_loss_for_each_concept():
    raw, codes = torch.randn(4, 5, requires_grad=True), CONCEPTS.encode(TABLE)
    size, known = CONCEPTS.labels[2], codes.nan_to_num()
    parts = [
        F.binary_cross_entropy_with_logits(raw[:, 0], known[:, 0], reduction="none"),
        F.cross_entropy(raw[:, 1:4], known[:, 1].long(), reduction="none"),
        (raw[:, 4] - (known[:, 2] - size.mean) / size.scale) ** 2 / 2,
    ]
    values = CONCEPTS.spread(codes)
    loss = CONCEPTS.loss(raw, values)
    torch.testing.assert_close(loss, torch.stack(parts, 1) * ~codes.isnan())
    residual = CONCEPTS.standardise(CONCEPTS.probabilities(raw)) - CONCEPTS.standardise(values)
    torch.testing.assert_close(torch.autograd.grad(loss.sum(), raw)[0], residual.nan_to_num())


def test_every_form_of_an_intervention_agrees():
    wanted = torch.tensor([[0.3, 0, 1, 0, NAN]] * 2)
    for form in (
        {"fluid": 0.3, "wall": "Thick"},
        {"fluid": [0.3, 0.3], "wall": ["thick", "thick"], "size": None},
        pd.Series({"fluid": 0.3, "wall": "thick"}),
        np.array([[0.3, 1, NAN]] * 2),
        [0.3, 1, NAN],
        wanted,
    ):
        torch.testing.assert_close(CONCEPTS.parse(form, 2), wanted, equal_nan=True)
    assert CONCEPTS.parse({}, 2).isnan().all()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"fluids": 1}, "Did you mean 'fluid'"),
        ({"fluid": 2}, "fluid is 2"),
        ({"wall": 0.5}, "wall is 0.5"),
        ({"size": [1, 2, 3]}, "2 rows, but concept 'size' has 3"),
        (np.zeros((2, 4)), "4 columns"),
        (np.zeros((2, 5)), "'wall'"),
    ],
)
def test_bad_interventions_are_named(given, message):
    with pytest.raises(gw.DataError, match=message):
        CONCEPTS.parse(given, 2)


def test_histograms_agree_with_numpy():
    values, y = CONCEPTS.probabilities(torch.randn(90, 5)), torch.randn(90)
    found = Histograms.of(CONCEPTS, values, Label.of(y > 0), (y > 0).float())
    wanted = np.histogram(values[y > 0, 2], found.edges[2])[0]
    assert found.classes == ("False", "True")
    assert found.counts[2, 1].tolist() == wanted.tolist()
    thirds = Histograms.of(CONCEPTS, values, Label.of(y), y)
    assert (thirds.counts.sum(2) == 30).all()
    assert Histograms.of(CONCEPTS, values).classes == ("all",)


def test_the_kit_imports_no_heavy_library():
    code = "import sys, glasswork.kit; print({'pandas', 'scipy', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
