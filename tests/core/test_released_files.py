"""Files of every released format open whole. These fixtures are never rewritten."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import glasswork as gw
from tests import models

SAVED = Path(__file__).parent / "saved"


def test_format_1_results_hold_a_model_and_its_explanations():
    results = gw.load(SAVED / "results-1.glass")
    model, shapley = results["model"], results["shapley"]
    frame = shapley.columns.decode(shapley.inputs)
    assert frame["ward"].tolist() == ["a", "b", "a"]
    assert_close(gw.explain("kernel_shap", model, frame).values, shapley.values)
    assert shapley.provenance.fingerprint == model.fingerprint()
    assert shapley.to_frame().index.tolist() == ["p", "q", "r"]
    assert results["compare"].to_frame().index.tolist() == ["deeplift", "random"]


def test_format_1_weights_go_into_a_base():
    saved = gw.load(SAVED / "weights-1.glass", base=models.Recurrent())
    assert_close(saved["model"].predict(torch.ones(1, 2, 3)), saved["output"])


def test_format_1_table_columns_read_a_new_level_as_missing():
    model = gw.load(SAVED / "table-1.glass")
    rows = pd.DataFrame({"ward": ["south", None, "intensive"], "age": [60, 50, 50]})
    with pytest.warns(UserWarning, match="no 'intensive' in column 'ward'"):
        assert model.predict(rows).tolist() == [[1, -0.5, 0.5], [0, 0, 0], [0, 0, 0]]


def test_shards_and_their_summary():
    shards = gw.Shards(SAVED / "shards-1")
    assert shards.take([2, 0]).values.tolist() == [[6, -6], [2, -3]]
    for summary in (shards.summary(), gw.load(SAVED / "summary-1.glass")):
        assert summary.table["mean"].to_dict() == {"age": 4, "crp": -3}
        assert summary.diagnostics["rows"] == 3
