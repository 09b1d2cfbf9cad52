"""The synthetic tasks of the Dynamask and INVASE papers, and their scores."""

from functools import partial

import numpy as np
import torch
from scipy.signal import lfilter
from torch import nn
from torch.nn import functional as F

from glasswork import kit


class Squares(nn.Module):
    """The white box of the rare tasks: at each time, the sum of the salient entries' squares."""

    def __init__(self, salient):
        super().__init__()
        self.register_buffer("salient", salient.float())

    def forward(self, x):
        return (x.square() * self.salient).sum(-1)


def _autoregressive(rng, shape):
    return torch.tensor(lfilter([1], [1, 0.25, 0.1, 0.05], rng.normal(size=shape), axis=1)).float()


def rare(kind, seed):
    """Give a (1, 50, 50) series and its 125 salient entries: of 5 features, or of 5 times."""
    rng = np.random.default_rng(seed)
    x, salient = _autoregressive(rng, (1, 50, 50)), torch.zeros(1, 50, 50, dtype=torch.bool)
    if kind == "feature":
        salient[:, 12:37, rng.choice(50, 5, replace=False)] = True
    else:
        start = rng.integers(45)
        salient[:, start : start + 5, 12:37] = True
    return x, salient


def leaky(weight, seed):
    """Give the white box in which every other entry counts with a small weight, x and the truth."""
    x, salient = rare(("feature", "time")[seed % 2], seed)
    return Squares(torch.where(salient, 1, weight)), x, salient


def mixed(weight, seed):
    """The same, with a dense random layer as the small term."""
    box, x, salient = leaky(0.0, seed)
    dense = torch.tensor(np.random.default_rng(seed).normal(size=(50, 16)) / 50**0.5).float()
    return lambda x: box(x) + weight * (x @ dense).tanh().sum(-1) / 4, x, salient


def rounded(seed):
    """The white box behind a rotation and its inverse, which leave float32 noise everywhere."""
    box, x, salient = leaky(0.0, seed)
    turn = torch.linalg.qr(x[0]).Q
    return lambda x: box((x + 100) @ turn @ turn.T - 100), x, salient


def scattered(share, length, width, seed):
    """The white box on a random share of the entries of a series of any size."""
    rng = np.random.default_rng(seed)
    x = _autoregressive(rng, (1, length, width))
    salient = torch.tensor(rng.permutation(x.numel()) < share * x.numel()).view_as(x)
    return Squares(salient), x, salient


def learnt(rows, seed):
    """A perceptron, trained on noisy sums of the squares of 5 of 50 features, run at each time."""
    rng = np.random.default_rng(seed)
    x, read = _autoregressive(rng, (1, rows, 50))[0], torch.tensor(rng.permutation(50) < 5)
    with kit.seeded(seed):
        module = nn.Sequential(nn.Linear(50, 32), nn.SiLU(), nn.Linear(32, 1), nn.Flatten(-2))
        y = Squares(read)(x) + 0.5 * torch.randn(rows)
    kit.train(
        module,
        lambda some: F.mse_loss(module(x[some]), y[some]),
        kit.minibatches(rows, 100, x.device),
        epochs=60_000 // rows,
        seed=seed,
        learning_rate=0.01,
        weight_decay=0.1,
    )
    return module.requires_grad_(False), _autoregressive(rng, (1, 50, 50)), read.expand(1, 50, 50)


NEARLY_SPARSE = {
    **{f"Other entries weigh {w}": partial(leaky, w) for w in (0.003, 0.01, 0.03, 0.1)},
    **{f"Plus {w} of a dense layer": partial(mixed, w) for w in (0.3, 1)},
    "Float32 noise": rounded,
    **{f"Trained on {n:,} rows": partial(learnt, n) for n in (10_000, 2000)},
    **{f"{s:.0%} salient": partial(scattered, s, 50, 50) for s in (0.4, 0.6, 0.8)},
    "10% of 20 x 6": partial(scattered, 0.1, 20, 6),
    "1% of 200 x 10": partial(scattered, 0.01, 200, 10),
}


def state(rows, seed, length=200):
    """Give series of a two-state hidden process, their labels, and the entries behind those."""
    rng = np.random.default_rng(seed)
    states, now, since = np.zeros((rows, length), int), rng.random(rows) < 0.5, np.zeros(rows)
    for time in range(length):
        following = rng.random(rows) < np.where(now, 0.95 - since / 500, 0.05)
        since, now = np.where(following == now, since + 1, 0), following
        states[:, time] = now
    x = np.zeros((rows, length, 3))
    for which, mean in enumerate([(0.1, 1.6, 0.5), (-0.1, -0.4, -1.5)]):
        covariance = 0.801 * np.eye(3)
        covariance[0, 1 + which] = covariance[1 + which, 0] = 0.01
        x[states == which] = rng.multivariate_normal(mean, covariance, (states == which).sum())
    salient = np.arange(3) == 1 + states[..., None]
    y = rng.random((rows, length)) < 1 / (1 + np.exp(-2 * (x * salient).sum(-1)))
    return torch.tensor(x).float(), torch.tensor(y).float(), torch.tensor(salient)


class Recurrent(nn.Module):
    """A GRU with a logit at each step."""

    def __init__(self, hidden=200):
        super().__init__()
        self.gru, self.head = nn.GRU(3, hidden, batch_first=True), nn.Linear(hidden, 1)

    def forward(self, x):
        return self.head(self.gru(x)[0])


def trained(seed, hidden=200, epochs=8):
    """Train the state task's model on 800 series."""
    x, y, _ = state(800, seed)
    with kit.seeded(seed):
        module = Recurrent(hidden)
    kit.train(
        module,
        lambda rows: F.binary_cross_entropy_with_logits(module(x[rows])[..., 0], y[rows]),
        kit.minibatches(800, 32, x.device),
        epochs=epochs,
        seed=seed,
        optimizer=torch.optim.Adam(module.parameters(), 2e-3, weight_decay=1e-3),
    )
    return module.requires_grad_(False)


def precision_and_recall(masks, salient):
    """Give AUP and AUR: those of {mask >= threshold}, averaged over thresholds from 0 to 1."""
    chosen = masks.flatten() >= (torch.arange(200)[:, None] + 0.5) / 200
    hits = (chosen & salient.flatten()).sum(1)
    return float((hits / chosen.sum(1)).nanmean()), float(hits.float().mean() / salient.sum())


def _branch(number, x):
    left, right = [(0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2)][number - 1]
    return torch.where(x[:, 10:11] < 0, left, right)


def log_odds(number, x):
    """Give the true log-odds of y = 1 in the data set Syn1 to Syn6."""
    terms = [
        x[:, 0] * x[:, 1],
        x[:, 2:6].square().sum(1) - 4,
        -10 * (0.2 * x[:, 6]).sin() + x[:, 7].abs() + x[:, 8] + (-x[:, 9]).exp() - 2.4,
    ]
    return -torch.stack(terms, 1).gather(1, _branch(number, x))[:, 0]


def syn(number, rows, seed, width=11):
    """Give x, y, the true log-odds and each row's relevant features."""
    rng = np.random.default_rng(seed)
    x = torch.tensor(rng.normal(size=(rows, width))).float()
    odds, relevant = log_odds(number, x), torch.zeros(rows, width, dtype=torch.bool)
    relevant[:, :10] = _branch(number, x) == torch.tensor([0] * 2 + [1] * 4 + [2] * 4)
    relevant[:, 10] = number > 3
    return x, (torch.tensor(rng.random(rows)) < odds.sigmoid()).long(), odds, relevant


def discovery(selected, relevant):
    """Give the true-positive and false-discovery rates, averaged over rows, in percent."""
    found = (selected & relevant).sum(1) / relevant.sum(1)
    false = (selected & ~relevant).sum(1) / selected.sum(1).clamp(min=1)
    return 100 * float(found.mean()), 100 * float(false.mean())
