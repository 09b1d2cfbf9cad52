import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import glasswork as gw
from tests.plugins.vadesc.cohorts import clinic, fitted

TEST, GROUP = clinic(200, seed=1)


@pytest.fixture(scope="module")
def result():
    return gw.explain("prototypes", fitted(), TEST)


def test_decoded_means_are_the_planted_patients(result):
    assert result.means["age"].tolist() == pytest.approx([50, 70], abs=3)
    assert result.means["smoker"].tolist() == [0, 1]


@pytest.mark.parametrize("site", ["north", "south", "west"])
def test_a_mean_has_the_commonest_level_of_its_members(site):
    sites = np.where(np.arange(len(TEST)) % 4, site, TEST.x["site"])
    found = gw.explain("prototypes", fitted(), TEST.replace(x=TEST.x.assign(site=sites)))
    assert found.means["site"].tolist() == [site, site]


def test_a_mean_keeps_its_decoded_level_where_no_member_has_one():
    found = gw.explain("prototypes", fitted(), TEST.replace(x=TEST.x.assign(site=None)).take([0]))
    assert found.means["site"].notna().all()


def test_a_covariate_that_the_model_has_is_compared_once(result):
    found = gw.explain("prototypes", fitted(), TEST, covariates=TEST.x[["age", "site"]])
    pd.testing.assert_frame_equal(found.differences, result.differences)


def test_nearest_cases_are_real_members(result):
    ids = result.nearest["id"].to_numpy()
    assert result.nearest["cluster"].tolist() == GROUP[ids - 1000].tolist() == [0] * 5 + [1] * 5
    assert result.nearest["time"].tolist() == TEST.time[ids - 1000].tolist()
    assert result.cases["age"].tolist() == TEST.x.loc[ids, "age"].tolist()


def test_curves_are_the_product_limit(result):
    rows = result.clusters.numpy() == 1
    time, event = TEST.time[rows], TEST.event[rows]
    order = time.argsort()
    expected = np.cumprod(1 - event[order] / np.arange(len(time), 0, -1))
    curve = result.curves["cluster 1"]
    assert curve.asof(time[order]).to_numpy() == pytest.approx(expected)
    assert curve[curve.index > time.max()].isna().all()
    assert result.summary.loc[1].tolist() == [
        rows.sum(),
        event.sum(),
        time[order][expected <= 0.5][0],
    ]
    assert result.diagnostics["log_rank_p"] < 1e-10


def test_differences_rank_the_planted_variables_first(result):
    table, clusters = result.to_frame(), result.clusters.numpy()
    assert set(table.index[:3]) == {"age", "marker", "smoker"}
    groups = [TEST.x["marker"][clusters == c].dropna() for c in (0, 1)]
    assert table.loc["marker", "p"] == pytest.approx(stats.kruskal(*groups).pvalue)
    assert table.loc["marker", "cluster 1"] == groups[1].median()
    north = TEST.x["site"][clusters == 0].dropna() == "north"
    assert table.loc["site = north", "cluster 0"] == pytest.approx(100 * north.mean())
    assert (table["adjusted p"] >= table["p"]).all()


def test_the_map_separates_the_clusters(result):
    assert abs(np.corrcoef(result.map[:, 0], GROUP)[0, 1]) > 0.8
    assert gw.explain(
        "prototypes", fitted(), TEST.take(slice(20)), projection="tsne"
    ).map.shape == (20, 2)


def test_assignments_ignore_the_outcome(result):
    shuffled = TEST.replace(
        time=np.random.default_rng(0).permutation(TEST.time), event=np.ones(200)
    )
    other = gw.explain("prototypes", fitted().survival_at(9), shuffled)
    assert torch.equal(other.clusters, result.clusters)
    assert other.diagnostics["log_rank_p"] > 0.01


def test_covariates_align_by_index_and_stay_text():
    name = "<b>$stage_$</b>"
    extra = pd.DataFrame({name: np.where(GROUP, "late", "early")}, TEST.x.index)[::-1]
    found = gw.explain("prototypes", fitted(), TEST, covariates=extra)
    assert found.differences.loc[f"{name} = late", "cluster 1"] > 90
    page = found._repr_html_()
    assert name not in page
    assert "could not be shown" not in page


def test_one_patient_gives_no_tests():
    alone = gw.explain("prototypes", fitted(), TEST.take([0]))
    assert np.isnan(alone.diagnostics["log_rank_p"])
    assert alone.diagnostics["empty_clusters"] == 1
    assert alone.differences["p"].isna().all()
    alone.plot().canvas.draw()


def test_bad_requests_are_named():
    with pytest.raises(gw.ModelError, match="vadesc"):
        gw.explain("prototypes", torch.nn.Linear(6, 1), TEST)
    with pytest.raises(gw.DataError, match="covariates has 3 rows"):
        gw.explain("prototypes", fitted(), TEST, covariates={"a": [1, 2, 3]})
