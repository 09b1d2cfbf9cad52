"""Rows with several views, and several modalities."""

import functools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import glasswork as gw
from glasswork import testing
from glasswork_bottleneck import collate_views
from glasswork_bottleneck.kinds import Specialists
from glasswork_bottleneck.views import Packed
from tests.plugins.bottleneck.cases import cohort

FUSIONS = ["mean", "attention", "lstm"]


def scans(rows, seed=0):
    """One to four views a row. Each concept shows in just one of them."""
    rng = np.random.default_rng(seed)
    c = rng.random((rows, 2)) < 0.5
    views = [torch.from_numpy(rng.normal(size=(n, 5))).float() for n in rng.integers(1, 5, rows)]
    for row, k in zip(*c.nonzero(), strict=True):
        views[row][rng.integers(len(views[row])), k] += 5
    return gw.Data(views, y=c.all(1), concepts=c)


def fit(data, **settings):
    return gw.fit("concept_bottleneck", data, **{"hidden": 16, "device": "cpu", **settings})


@functools.cache
def fitted(fusion):
    return fit(scans(400), fusion=fusion)


def close(one, other):
    torch.testing.assert_close(one, other, atol=1e-4, rtol=1e-4)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=9), st.integers(1, 4), st.integers(1, 3))
def test_batches_found_at_once_hold_each_rows_own_views(counts, size, kinds):
    mask = torch.arange(3) < torch.tensor(counts)[:, None]
    views = torch.stack([torch.randn(mask.shape), torch.randint(kinds, mask.shape)], 2)
    whole, layer = Packed.of({"views": views, "mask": mask}), Specialists(kinds, 1, 2)
    rows = torch.randperm(len(counts))
    for part, batch in zip(rows.split(size), whole.batches(rows, size, kinds), strict=True):
        close(batch.padded(), whole.padded()[part])
        if len(batch.values):
            close(layer(batch.values, batch.kinds), layer(batch.values))


@pytest.mark.parametrize("fusion", FUSIONS)
def test_all_views_beat_the_first(fusion):
    data = scans(400)
    single = fit(data.replace(x=torch.stack([row[0] for row in data.x])))
    assert (
        fitted(fusion).report.target_scores["auroc"] > 0.93 > single.report.target_scores["auroc"]
    )


@given(st.sampled_from(FUSIONS), st.integers(0, 99), st.integers(0, 4), st.floats(width=32))
def test_padding_changes_nothing_wherever_it_is(fusion, seed, extra, filler):
    rows, rng = scans(5, seed).x, np.random.default_rng(seed)
    views, mask = torch.full((5, 4 + extra, 5), filler), torch.zeros(5, 4 + extra, dtype=torch.bool)
    for i, row in enumerate(rows):
        mask[i, rng.permutation(4 + extra)[: len(row)]] = True
        views[i, mask[i]] = row
    model = fitted(fusion)
    wanted = torch.cat([model.predict([row]) for row in rows])
    close(model.predict({"views": views, "mask": mask}), wanted)
    close(model.module({"views": views, "mask": mask})["target"], wanted)
    close(model.predict(views.masked_fill(~mask[..., None], torch.nan).numpy()), wanted)


def test_padding_does_not_change_a_fit():
    data = scans(400)
    padded = pad_sequence([*data.x, torch.zeros(9, 5)], True, torch.nan)[:-1]
    testing.assert_same(fit(data.replace(x=padded), fusion="lstm").module, fitted("lstm").module)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_only_the_lstm_sees_the_order(fusion):
    rows, model = scans(20, 1).x, fitted(fusion)
    flipped = model.predict([row.flip(0) for row in rows])
    assert torch.allclose(model.predict(rows), flipped, atol=1e-4) == (fusion != "lstm")


def test_a_loader_of_ragged_rows_gives_the_same_fit():
    data = scans(400)
    items = list(zip(data.x, data.y, data.concepts, strict=True))
    loader = DataLoader(items, 7, shuffle=True, collate_fn=collate_views)
    model = fit(gw.Data(loader, fields=("x", "y", "concepts")), fusion="mean")
    testing.assert_same(model.module, fitted("mean").module, 1e-4)


def test_views_may_be_the_rows_of_frames():
    data = scans(200)
    visits = [pd.DataFrame(row.numpy(), columns=[*"abcde"]).assign(site="left") for row in data.x]
    model = fit(data.replace(x=visits))
    close(model.predict([frame.iloc[:, ::-1] for frame in visits[:9]]), model.predict(visits[:9]))
    assert model.report.target_scores["auroc"] > 0.9


def test_kinds_of_view_get_their_own_layer_and_stay_free_of_order():
    views = torch.randn(600, 2, 6) + torch.eye(2, 6) * 6
    c = torch.stack([views[:, 0, 3] > views[:, 1, 3], views[:, 0, 4] > 0], 1)
    data = gw.Data({"views": views}, y=c[:, 0], concepts=c)
    model, shared = fit(data), fit(data, specialise=False)
    assert "concept_branch.encoders.0.0.layers.1" in set(model.layers()) - set(shared.layers())
    assert model.report.target_scores["auroc"] > 0.98
    close(model.predict(views.flip(1)), model.predict(views))
    assert model.predict(views[:3, :1]).isfinite().all()
    alike = fit(data.replace(x={"views": torch.randn(600, 2, 6)}), epochs=1)
    assert alike.layers() == shared.layers()
    testing.check_family("concept_bottleneck", data.take(slice(300)), hidden=4, epochs=1)


def modalities(rows):
    table, images = cohort(rows), scans(rows)
    views = [row if i % 4 else row[:0] for i, row in enumerate(images.x)]
    concepts = {"fluid": table.concepts.fluid, "sign": images.concepts[:, 0]}
    return gw.Data({"labs": table.x, "scans": views}, y=table.y, concepts=concepts)


def test_each_modality_has_its_own_encoder_and_may_be_absent():
    data = modalities(600)
    model = fit(data)
    assert min(scores["auroc"] for scores in model.report.concept_scores.values()) > 0.85
    close(model.predict(data.take([0])), model.predict(data)[:1])
    with pytest.raises(gw.DataError, match="modality 'scans'"):
        model.predict({"labs": data.x["labs"]})
    with pytest.raises(gw.SettingsError, match="Did you mean 'scans'"):
        fit(data, backbone={"scan": torch.nn.Linear(5, 2)})


@pytest.mark.parametrize("fusion", FUSIONS)
def test_views_and_modalities_conform(fusion):
    testing.check_family("concept_bottleneck", modalities(40), fusion=fusion, hidden=4, epochs=1)


def test_bad_views_are_refused_by_name():
    data = scans(40)
    with pytest.raises(gw.DataError, match="Row p7 has no views"):
        fit(data.replace(x=[*data.x[:7], [], *data.x[8:]], ids=[f"p{i}" for i in range(40)]))
    with pytest.raises(gw.DataError, match=r"Row 1 .*has no views"):
        fitted("mean").predict([data.x[0], torch.zeros(0, 5)])
    with pytest.raises(gw.DataError, match="same shape"):
        fit(data.replace(x=[torch.zeros(2, 3), *data.x[1:]]))
    with pytest.raises(gw.DataError, match="mask has shape"):
        fitted("mean").predict({"views": torch.zeros(2, 3, 5), "mask": torch.ones(2, 4)})
