"""The peers, and the thesis's two procedures in plain PyTorch as its settings describe them."""

import copy
import time

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import balanced_accuracy_score
from torch import nn

THRESHOLDS = np.linspace(0, 1, 101)


def measure(decisions, data, metric):
    """Give the balanced accuracy and gap of (..., N) decisions, and the gap's standard error."""
    y, a = data.y.numpy() == 1, data.protected == 1
    counted = y if metric == "eod" else np.ones_like(y)
    sides = [decisions[..., counted & side] for side in (~a, a)]
    error = np.sqrt(sum(side.var(-1) / side.shape[-1] for side in sides))
    accuracy = (decisions[..., y].mean(-1) + 1 - decisions[..., ~y].mean(-1)) / 2
    return accuracy, sides[0].mean(-1) - sides[1].mean(-1), error


@torch.no_grad()
def probabilities(module, x):
    return module(x)[:, 0].cpu().numpy()


def standard(module, validation, test, metric, seed):
    """Decide with the original network, at its most accurate threshold."""
    decisions = probabilities(module, validation.x) > THRESHOLDS[:, None]
    best = measure(decisions, validation, metric)[0].argmax()
    return probabilities(module, test.x) > THRESHOLDS[best]


def random_perturbation(module, validation, test, metric, seed):
    """Savani et al.: the most accurate of 101 noisy copies and all thresholds with a gap < 0.04."""
    torch.manual_seed(seed)
    found = []
    for _ in range(101):
        noisy = copy.deepcopy(module)
        for weights in noisy.parameters():
            weights.data *= 1 + 0.1 * torch.randn_like(weights)
        decisions = probabilities(noisy, validation.x) > THRESHOLDS[:, None]
        accuracy, gap, _ = measure(decisions, validation, metric)
        merit = accuracy * (abs(gap) < 0.04)
        found.append((merit.max(), THRESHOLDS[merit.argmax()], noisy))
    _, threshold, best = max(found, key=lambda entry: entry[0])
    return probabilities(best, test.x) > threshold


class _Scores(ClassifierMixin, BaseEstimator):
    """An estimator whose input is already its probability."""

    def __sklearn_is_fitted__(self):
        return True

    def fit(self, x, y):
        return self

    def predict_proba(self, x):
        return np.c_[1 - x, x]


def threshold_optimizer(module, validation, test, metric, seed):
    """Fairlearn's thresholds for each group, which need the attribute at prediction time."""
    from fairlearn.postprocessing import ThresholdOptimizer

    optimizer = ThresholdOptimizer(
        estimator=_Scores(),
        constraints={"spd": "demographic_parity", "eod": "true_positive_rate_parity"}[metric],
        objective="balanced_accuracy_score",
        prefit=True,
        predict_method="predict_proba",
    )
    ours, theirs = (probabilities(module, d.x)[:, None].astype(float) for d in (validation, test))
    optimizer.fit(ours, validation.y.numpy(), sensitive_features=validation.protected)
    return optimizer.predict(theirs, sensitive_features=test.protected, random_state=seed)


class Published:
    """Algorithms 4 and 5 for statistical parity. `searching` is the threshold search's time."""

    def __init__(self, module, data, floor):
        self.module, self.data, self.floor = copy.deepcopy(module), data, floor
        self.first, self.searching, self.checks = torch.tensor(data.protected == 0), 0.0, 0
        self.best, self.least = None, np.inf
        self.sign = np.sign(self.check()[1])

    def check(self):
        scores, y = probabilities(self.module, self.data.x), self.data.y.numpy()
        started = time.process_time()
        accuracies = [balanced_accuracy_score(y, scores > t) for t in THRESHOLDS]
        self.searching += time.process_time() - started
        self.checks += 1
        threshold = THRESHOLDS[np.argmax(accuracies)]
        accuracy, gap, _ = measure(scores > threshold, self.data, "spd")
        if accuracy >= self.floor and abs(gap) < self.least:
            self.best, self.least = (copy.deepcopy(self.module), threshold), abs(gap)
        return accuracy, gap

    def backward(self, rows):
        scores, first = self.module(self.data.x[rows]), self.first[rows]
        self.module.zero_grad()
        if first.any() and not first.all():
            (self.sign * (scores[first].mean() - scores[~first].mean())).backward()

    def prune(self):
        """Prune a unit a step, until accuracy is below 0.52 or no unit is left to prune."""
        layers = [layer for layer in self.module if isinstance(layer, nn.Linear)][:-1]
        while True:
            self.backward(slice(None))
            influence = torch.stack([layer.bias.grad for layer in layers])
            if influence.max() <= 0:
                return
            layer, unit = divmod(int(influence.argmax()), influence.shape[1])
            layers[layer].weight.data[unit], layers[layer].bias.data[unit] = 0, 0
            if self.check()[0] < 0.52:
                return

    def finetune(self, epochs, checks):
        """Take Adam steps on batches of 256, with so many checks an epoch."""
        optimizer = torch.optim.Adam(self.module.parameters(), 1e-5)
        for _ in range(epochs):
            batches = torch.randperm(len(self.data)).split(256)
            for part in np.array_split(np.arange(len(batches)), checks):
                for number in part:
                    self.backward(batches[number])
                    optimizer.step()
                self.check()
