"""The published procedures, in plain PyTorch."""

import attrs
import torch
from torch import nn
from torch.nn import functional as F


@attrs.frozen
class Recipe:
    """The settings of one experiment of the Dynamask paper."""

    areas: tuple[float, ...]
    sigma: float
    momentum: float
    first_weight: float
    growth: float
    smoothness: float
    classifies: bool
    steps: int = 1000
    rate: float = 1


RARE = Recipe(tuple(i / 1000 for i in range(1, 51)), 2, 0.9, 1, 1000, 0, False)
STATE = Recipe(tuple(i / 100 for i in range(25, 35)), 1, 1.0, 0.1, 100, 1, True)


def dense_blur(x, masks, sigma):
    """Blur (N, T, d) series under (A, N, T, d) masks with the whole T x T kernel."""
    times = torch.arange(x.shape[1], device=x.device)
    squares = (times[:, None] - times).square()[:, :, None]
    kernel = (-squares / (2 * (sigma * (1 + 1e-7 - masks[:, :, None])).square())).exp()
    return (kernel * x[:, :, None]).sum(2) / kernel.sum(2)


def local_blur(read):
    """Make a quicker blur with the same effect on a model that reads only the entries `read`."""
    row, time, feature = read.nonzero().T

    def blur(x, masks, sigma):
        offsets = torch.arange(-6 * sigma, 6 * sigma + 1, device=x.device)
        near = time[:, None] + offsets
        inside = (near >= 0) & (near < x.shape[1])
        widths = sigma * (1 + 1e-7 - masks[:, row, time, feature, None])
        kernel = (-offsets.square() / (2 * widths.square())).clamp(min=-50).exp() * inside
        values = x[row[:, None], near.clamp(0, x.shape[1] - 1), feature[:, None]]
        blurred = x.expand_as(masks).clone()
        blurred[:, row, time, feature] = (kernel * values).sum(-1) / kernel.sum(-1)
        return blurred

    return blur


def dynamask(module, x, recipe, blur=dense_blur, stacked=True):
    """Fit each series' masks at all areas by SGD, and choose one. Gives (N, T, d).

    The authors call the model once for each area; `stacked` calls it once for all.
    """
    size, output = x[0].numel(), module(x)
    masks = torch.full((len(recipe.areas), *x.shape), 0.5, device=x.device, requires_grad=True)
    wanted = torch.stack([torch.arange(size) >= int((1 - a) * size) for a in recipe.areas]).to(x)
    optimizer = torch.optim.SGD([masks], recipe.rate, recipe.momentum)

    def error(found):
        if recipe.classifies:
            return F.softplus(-found * output.sign()).flatten(-2).mean(-1)
        return (found - output).square().mean(-1)

    def errors():
        blurred = blur(x, masks, recipe.sigma)
        if stacked:
            return error(module(blurred.flatten(0, 1)).unflatten(0, masks.shape[:2]))
        return error(torch.stack([module(series) for series in blurred]))

    for step in range(recipe.steps):
        weight = recipe.first_weight * recipe.growth ** (step / recipe.steps)
        loss = errors() + weight * (masks.flatten(2).sort()[0] - wanted[:, None]).square().mean(-1)
        if recipe.smoothness:
            loss = loss + recipe.smoothness * masks.diff(dim=2).abs().mean((2, 3))
        optimizer.zero_grad()
        loss.mean(0).sum().backward()
        optimizer.step()
        masks.data.clamp_(0, 1)
    with torch.no_grad():
        final = errors()
        enough = (final < error(output)) & recipe.classifies
        chosen = torch.where(enough.any(0), enough.int().argmax(0), final.argmin(0))
        return masks[chosen, torch.arange(len(x), device=x.device)]


def invase(x, y, steps):
    """Train the selector, critic and baseline together. The published run has 10,000 steps."""

    def network(hidden, outputs, norm):
        first, second = ([nn.Linear(n, hidden), nn.ReLU(), norm(hidden)] for n in (width, hidden))
        return nn.Sequential(*first, *second, nn.Linear(hidden, outputs))

    width = x.shape[1]
    selector = network(100, width, nn.Identity)
    critic, baseline = (network(200, 2, nn.BatchNorm1d) for _ in range(2))
    parameters = nn.ModuleList([selector, critic, baseline]).to(x.device).parameters()
    optimizer = torch.optim.Adam(parameters, 1e-4, weight_decay=2e-3, fused=True)
    for _ in range(steps):
        rows = torch.randint(len(x), (1000,), device=x.device)
        choice = torch.distributions.Bernoulli(logits=selector(x[rows]), validate_args=False)
        mask = choice.sample()
        partial = F.cross_entropy(critic(x[rows] * mask), y[rows], reduction="none")
        whole = F.cross_entropy(baseline(x[rows]), y[rows], reduction="none")
        policy = (partial - whole).detach() * choice.log_prob(mask).sum(1)
        optimizer.zero_grad()
        (partial + whole + policy + 0.1 * choice.probs.mean(1)).mean().backward()
        optimizer.step()
    return selector, critic
