import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import NearestNeighbors
from torch import nn

import glasswork as gw
from glasswork import kit
from tests import models

PLAIN = gw.wrap(nn.Identity(), kind="embedding")


@given(st.integers(1, 80), st.integers(1, 100), st.integers(0, 99))
def test_neighbours_are_scikit_learns(size, count, seed):
    with kit.seeded(seed):
        corpus, x = 1000 + torch.randn(size, 7), 1000 + torch.randn(4, 7)
    result = gw.explain("nearest_neighbours", PLAIN, x, corpus=corpus, count=count)
    search = NearestNeighbors(n_neighbors=min(count, size), algorithm="kd_tree").fit(corpus)
    distances, members = search.kneighbors(x)
    assert result.members.tolist() == members.tolist()
    assert result.distances.numpy() == pytest.approx(distances, abs=1e-4)
    importance = distances**-2
    assert result.scores.numpy() == pytest.approx(importance / importance.sum(1)[:, None], abs=1e-4)


def test_copies_share_the_weight_and_a_rotation_changes_nothing():
    corpus = torch.randn(30, 5)
    corpus[9] = corpus[4]
    result = gw.explain("nearest_neighbours", PLAIN, corpus[4:6], corpus=corpus, count=3)
    assert result.members[0, :2].tolist() == [4, 9]
    assert result.scores[0].tolist() == [0.5, 0.5, 0]
    turned = corpus @ torch.linalg.qr(torch.randn(5, 5)).Q + 3
    again = gw.explain("nearest_neighbours", PLAIN, turned[4:6], corpus=turned, count=3)
    assert again.distances == pytest.approx(result.distances, abs=1e-5)


def test_an_input_that_the_encoder_ignores_has_no_label_free_importance():
    net, corpus, x = nn.Linear(5, 3, bias=False), torch.randn(30, 5), torch.randn(4, 5)
    net.weight.data[:, 2] = 0
    encoder = gw.wrap(net, kind="embedding")
    one, other = (
        gw.explain("nearest_neighbours", encoder, rows, corpus=corpus).weights
        for rows in (x, x.index_fill(1, torch.tensor(2), 99))
    )
    assert torch.equal(one, other)
    assert not gw.explain("label_free", encoder, x).values[:, 2].any()


def test_a_linear_model_compares_its_inputs():
    corpus, x = torch.randn(30, 5), torch.randn(4, 5)
    result = gw.explain("nearest_neighbours", nn.Linear(5, 1), x, corpus=corpus, count=1)
    assert torch.equal(result.members[:, 0], torch.cdist(x, corpus).argmin(1))


def test_padding_does_not_move_a_text():
    net, x = models.Text(), models.tokens((3, 5))
    short = {key: value[:1, :3] for key, value in x.items()}
    result = gw.explain("nearest_neighbours", net, short, corpus=x, layer="encoder")
    assert result.distances[0, 0] < 1e-5


@pytest.mark.parametrize("labelled", [True, False])
def test_the_nearest_miss_is_the_nearest_of_another_class(labelled):
    net, corpus, x = models.mlp(), 3 * torch.randn(200, 6), 3 * torch.randn(9, 6)
    names = np.array(["mild", "moderate", "severe"])
    classes = torch.randint(3, (200,)) if labelled else net(corpus).argmax(1)
    known = gw.Data(corpus, y=np.char.upper(names[classes]) if labelled else None)
    result = gw.explain("nearest_miss", gw.wrap(net, classes=names), x, corpus=known, count=1)
    distances = torch.cdist(net[:2](x), net[:2](corpus)).detach()
    same = net(x).argmax(1)[:, None] == classes
    miss, hit = distances.where(~same, torch.inf).min(1), distances.where(same, torch.inf).amin(1)
    assert result.members[:, 0].tolist() == miss.indices.tolist()
    assert result.diagnostics["miss_over_hit"] == pytest.approx(miss.values / hit, rel=1e-3)


def test_too_few_misses_leave_empty_places_and_unlabelled_members_are_skipped():
    corpus = gw.Data(torch.randn(5, 6), y=[1, 0, None, 1, 1], ids=list("abcde"))
    result = gw.explain(
        "nearest_miss", models.mlp(6, 1), torch.randn(1, 6), corpus=corpus, target=1
    )
    assert result.members.tolist() == [[1, -1, -1, -1, -1]]
    assert result.weights.tolist() == [[0, 1, 0, 0, 0]]
    assert result.to_frame().member.tolist() == ["b"]
    none = gw.explain("nearest_miss", models.mlp(6, 1), corpus.x, corpus=corpus.take([0]), target=1)
    assert none.weights.sum() == 0
    assert none.plot().axes


def test_a_regression_has_no_miss():
    with pytest.raises(gw.ModelError, match="nearest_neighbours"):
        gw.explain("nearest_miss", PLAIN, torch.randn(2, 3), corpus=torch.randn(9, 3))


def clusters():
    centres = torch.tensor([[0.0, 0], [8, 0], [0, 8], [20, 20]])
    owner = torch.arange(4).repeat_interleave(torch.tensor([120, 60, 60, 6]))
    return centres[owner] + 0.7 * torch.randn(246, 2), owner


def test_prototypes_follow_the_clusters_and_a_criticism_finds_the_rare_one():
    x, owner = clusters()
    result = gw.explain("mmd_critic", PLAIN, x, prototypes=4, criticisms=4)
    assert owner[result.prototypes].bincount().tolist() == [2, 1, 1]
    assert 3 in owner[result.criticisms]
    assert result.diagnostics["discrepancy"] < result.diagnostics["discrepancy_of_random_rows"] / 2
    assert result.to_frame().share.sum() == pytest.approx(1)


def test_each_choice_is_the_greedy_one_for_its_objective():
    x = torch.randn(40, 3, dtype=torch.float64)
    result = gw.explain("mmd_critic", PLAIN, x, prototypes=5, criticisms=4)
    kernel = (torch.cdist(x, x).square() / -2 / result.diagnostics["deviation"] ** 2).exp()

    def discrepancy(rows):
        return float(kernel[rows][:, rows].mean() - 2 * kernel[rows].mean() + kernel.mean()) ** 0.5

    def greedy(score, count, taken):
        rows = []
        for _ in range(count):
            rows = max(([*rows, i] for i in range(40) if i not in rows + taken), key=score)
        return rows

    prototypes = greedy(lambda rows: -discrepancy(rows), 5, [])
    witness = kernel.mean(1) - kernel[prototypes].mean(0)
    criticisms = greedy(lambda r: witness[r].sum() + kernel[r][:, r].logdet(), 4, prototypes)
    assert (result.prototypes.tolist(), result.criticisms.tolist()) == (prototypes, criticisms)
    assert float(result.discrepancy[-1]) == pytest.approx(discrepancy(prototypes))
    assert result.witness == pytest.approx(witness[criticisms])


def test_few_rows_equal_rows_and_no_criticisms():
    with pytest.raises(gw.DataError, match="too few"):
        gw.explain("mmd_critic", PLAIN, torch.randn(9, 2))
    result = gw.explain("mmd_critic", PLAIN, torch.ones(9, 2), prototypes=2, criticisms=0)
    assert result.discrepancy.tolist() == [0, 0]
    assert len(result.to_frame()) == 2
    assert result.plot().axes


@pytest.mark.parametrize(("name", "size"), [("nearest_neighbours", 9001), ("nearest_miss", 2021)])
def test_a_large_corpus_gives_what_brute_force_does(name, size):
    x, corpus = torch.randn(130, 64), torch.randn(size, 64)
    corpus[-9:] = x[:9] + 0.01  # Past the last whole group.
    net = torch.nn.Linear(64, 2)
    apart = torch.cdist(x.double(), corpus.double())
    if name == "nearest_miss":
        apart[net(x).argmax(1)[:, None] == net(corpus).argmax(1)] = torch.inf
    found = gw.explain(name, net, x, corpus=corpus).distances
    assert found == pytest.approx(apart.topk(5, largest=False).values, abs=1e-4)
