"""Fitted models of the other plugins, on a table with gaps and categories."""

import pandas as pd
import pytest
import torch

import glasswork as gw

COLUMNS = ["Age", "Sex", "Nausea", "WBC_Count", "CRP", "Peritonitis", "Alvarado_Score"]


@pytest.fixture
def fitted(public_data):
    table = pd.read_csv(public_data / "appendicitis_regensburg.csv.gz")[:300]
    table = table.dropna(subset="Diagnosis")
    data = gw.Data(
        table[COLUMNS], y=table.Diagnosis, concepts=table[["Free_Fluids", "Target_Sign"]]
    )
    return gw.fit("concept_bottleneck", data, epochs=10), data


def test_a_bottleneck_is_explained_by_cases_and_by_plausible_changes(fitted):
    model, data = fitted
    rows, corpus = data.take(slice(12)), data.take(slice(12, None))
    mixture = gw.explain("simplex", model, rows, corpus=corpus, count=2)
    error = (mixture.weights @ model.predict(corpus.x) - model.predict(rows.x)).abs()
    assert mixture.diagnostics["output_error"] == pytest.approx(error, abs=1e-4)

    ways = gw.explain("counterfactual", model, rows, reference=corpus, fixed=["Age", "Sex"])
    new, changes = ways.to_frame()[COLUMNS], ways.changes()
    assert ways.valid.any()
    assert torch.equal(model.predict(new) * model.predict(rows.x) < 0, ways.valid)
    assert new.isna()[["WBC_Count", "CRP"]].equals(rows.x.isna()[["WBC_Count", "CRP"]])
    assert (new.Alvarado_Score.dropna() % 1 == 0).all()
    for name, value in zip(changes.feature, changes["to"], strict=True):
        assert corpus.x[name].dropna().min() <= value <= corpus.x[name].dropna().max()
