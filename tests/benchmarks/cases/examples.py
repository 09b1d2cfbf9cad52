"""SimplEx, neighbours, prototypes and influence beside the published procedures and peers."""

import subprocess
import sys
import warnings

import numpy as np
import torch
from scipy.optimize import nnls
from scipy.stats import spearmanr
from sklearn.neighbors import NearestNeighbors
from torch import nn
from torch.utils.data import TensorDataset

import glasswork as gw
from glasswork import kit
from tests.benchmarks.cases import problems
from tests.benchmarks.timing import table, timed

SEED = 1
LARGE = """
import sys, torch, glasswork as gw
from torch import nn
from tests.benchmarks.timing import peak_megabytes, timed
torch.manual_seed(1)
net = nn.Sequential(nn.Linear(30, 50), nn.ReLU(), nn.Linear(50, 2))
name, rows, corpus = sys.argv[1], torch.randn(int(sys.argv[2]), 30), torch.randn(100_000, 30)
def run(rows, corpus):
    if name == "mmd_critic":
        return gw.explain(name, net, corpus)
    return gw.explain(name, net, rows, corpus=corpus)
run(rows[:2], corpus[:100])
before = peak_megabytes()
print(timed(lambda: run(rows, corpus), 1, False)[0], peak_megabytes() - before)
"""


def published(points, corpus, kept, steps=10_000):
    """Fit softmax weights by Adam, with a rising penalty on all but the `kept` largest."""
    logits = points.new_zeros(len(points), len(corpus), requires_grad=True)
    optimizer = torch.optim.Adam([logits])
    for penalty in np.geomspace(0.1, 100, steps):
        optimizer.zero_grad()
        weights = logits.softmax(1)
        rest = weights.sort().values[:, :-kept].sum()
        ((weights @ corpus - points).square().sum() + penalty * rest).backward()
        optimizer.step()
    return logits.detach().softmax(1)


def simplex():
    net, train, test = problems.digits(SEED)
    x, corpus, lines = test.x[:100], train.x[:1000], []

    @torch.no_grad()
    def embed():
        return net[:-1](x), net[:-1](corpus)

    def whole_corpus():
        points, latents = (part.double().numpy() for part in embed())
        wanted = np.append(np.zeros(points.shape[1]), 1)
        found = np.array(
            [nnls(np.vstack([(latents - p).T, np.ones(1000)]), wanted)[0] for p in points]
        )
        return torch.tensor(found / found.sum(1, keepdims=True)).float()

    runs = {
        "Published, 5 members": (lambda: published(*embed(), 5), 1),
        "One SciPy solve a row, on the whole corpus": (whole_corpus, 3),
        "Glasswork": (lambda: gw.explain("simplex", net, x, corpus=corpus).weights, 5),
        "Glasswork, `count=5`": (
            lambda: gw.explain("simplex", net, x, corpus=corpus, count=5).weights,
            5,
        ),
    }
    points, latents = embed()
    for name, (run, repeats) in runs.items():
        seconds, weights = timed(run, repeats, warm=repeats > 1)
        residual = float((weights @ latents - points).norm(dim=1).mean())
        lines.append(
            [
                name,
                seconds,
                f"{lines[0][1] / seconds if lines else 1:.0f}x",
                f"{residual:.3f}",
                float((weights > 1e-3).sum(1).float().mean()),
            ]
        )
    table(["By", "Seconds", "Gain", "Mean residual", "Weights above 0.001"], lines)


def quality():
    net, train, test = problems.digits(SEED)
    x, corpus = test.x[:100], train.take(slice(1000))
    sums = gw.explain("simplex", net, x[:20], corpus=corpus, projections=True).diagnostics[
        "projection_sum"
    ]
    print(f"Projections add up to between {sums.min():.4f} and {sums.max():.4f}.")
    mixed = torch.cat([x, test.x[100:200].flip(2).transpose(2, 3)])
    residual = gw.explain("simplex", net, mixed, corpus=corpus).diagnostics["residual"]
    auroc = kit.ranking(residual, (torch.arange(200) >= 100).float())[0]
    print(f"Residual, turned digits among plain ones: AUROC {auroc:.3f}.\n")
    torch.manual_seed(SEED)
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 8))
    coder = nn.Sequential(
        encoder, nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 784), nn.Unflatten(1, (1, 28, 28))
    )
    problems.trained(f"coder-{SEED}", coder, train.x, train.x, 15, nn.functional.mse_loss)
    lines = []
    for name in ("nearest_neighbours", "simplex", "tracin", "influence"):
        members = gw.explain(name, coder, x, corpus=corpus.x, layer="0", count=5).members[:, :5]
        same = (corpus.y[members] == test.y[:100, None])[members >= 0]
        lines.append([name, float(same.float().mean())])
    table(["Without labels", "Top 5 with the row's digit"], lines)


def neighbours():
    torch.manual_seed(SEED)
    net, lines = (
        nn.Sequential(nn.Linear(30, 256), nn.ReLU(), nn.Linear(256, 2)).requires_grad_(False),
        [],
    )
    for rows, size in [(100, 1000), (1000, 50_000)]:
        x, corpus = torch.randn(rows, 30), torch.randn(size, 30)

        def peer(x=x, corpus=corpus):
            return (
                NearestNeighbors(n_neighbors=5)
                .fit(net[:2](corpus).numpy())
                .kneighbors(net[:2](x).numpy())[1]
            )

        theirs, expected = timed(peer)
        ours, result = timed(lambda: gw.explain("nearest_neighbours", net, x, corpus=corpus))  # noqa: B023
        lines.append(
            [
                rows,
                size,
                theirs,
                ours,
                f"{theirs / ours:.1f}x",
                float((result.members.numpy() == expected).mean()),
            ]
        )
    table(["Rows", "Corpus", "scikit-learn, s", "Glasswork, s", "Gain", "Same members"], lines)


def captum_peers(net, dataset, last):
    """Give makers of Captum's TracIn, its TracIn on the layer `last`, and its influence there."""
    from captum.influence import NaiveInfluenceFunction, TracInCP, TracInCPFast

    shared = {"checkpoints_load_func": lambda *_: 1.0, "batch_size": 250}
    summed = {"loss_fn": nn.CrossEntropyLoss(reduction="sum"), **shared}
    batched = {"sample_wise_grads_per_batch": True, **summed}
    exact = {"layers": [last], "hessian_reg": 10.0, "projection_dim": None, **batched}
    return (
        lambda: TracInCP(net, dataset, ["final"], **batched),
        lambda: TracInCPFast(net, last, dataset, ["final"], **summed),
        lambda: NaiveInfluenceFunction(net, dataset, "final", **exact),
    )


def influence():
    net, train, test = problems.digits(SEED)
    rows, corpus = test.take(slice(100)), train.take(slice(1000))
    batch = rows.x, rows.y
    whole, fast, exact = captum_peers(net, TensorDataset(corpus.x, corpus.y), "7")
    last = {"parameters": "7"}
    cases = {
        "TracIn, all 22,000 parameters; `TracInCP`": (whole, ("tracin", {})),
        "TracIn, last layer; `TracInCPFast`": (fast, ("tracin", last)),
        "Influence, last layer; `NaiveInfluenceFunction`": (
            exact,
            ("influence", {**last, "damping": 0.01}),
        ),
    }
    lines = []

    def ours(name, count=500, **settings):
        return gw.explain(name, net, rows, corpus=corpus, count=count, **settings).weights

    for label, (peer, (name, settings)) in cases.items():
        with warnings.catch_warnings(action="ignore"):
            theirs = timed(lambda: peer().influence(batch, k=5))[0]  # noqa: B023
            expected = peer().influence(batch)
        seconds, found = timed(lambda: ours(name, 5, **settings))[0], ours(name, **settings)  # noqa: B023
        agreement = np.corrcoef(found.flatten(), expected.detach().flatten())[0, 1]
        lines.append([label, theirs, seconds, f"{theirs / seconds:.1f}x", f"{agreement:.4f}"])
    table(["Method; Captum's class", "Captum, s", "Glasswork, s", "Gain", "Correlation"], lines)
    corpus, layers = train.take(slice(500)), ["5", "7"]
    exact, sampled = (
        ours("influence", parameters=layers, samples=5000),
        ours("influence", parameters=layers),
    )
    ranks = np.mean(
        [spearmanr(a, b)[0] for a, b in zip(exact.numpy(), sampled.numpy(), strict=True)]
    )
    print(f"Sampled against exact curvature, 16,560 parameters: rank correlation {ranks:.3f}.\n")


def large():
    lines = []
    for name, rows in [
        ("simplex", 100),
        ("simplex", 1000),
        ("nearest_miss", 1000),
        ("tracin", 1000),
        ("influence", 1000),
        ("mmd_critic", 2),
    ]:
        done = subprocess.run(
            [sys.executable, "-c", LARGE, name, str(rows)], capture_output=True, check=True
        )
        seconds, megabytes = map(float, done.stdout.split())
        lines.append([name, rows if rows > 2 else "", seconds, round(megabytes)])
    table(["Method", "Rows", "Seconds", "Added peak memory, MB"], lines)
