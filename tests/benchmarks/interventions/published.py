"""The published procedure in plain PyTorch, with the settings of the authors' code."""

import torch
from torch import nn
from torch.nn import functional as F

WEIGHT = 0.8


def objective(probe, z, edited, concepts, mask):
    """Eq. 6.2 for each row, with the distance divided by twice the width, as in their code."""
    losses = F.binary_cross_entropy_with_logits(probe(edited), concepts, reduction="none")
    return (edited - z).norm(dim=1) / (2 * z.shape[1]) + WEIGHT * (losses * mask).mean(1)


def edit(probe, z, concepts, mask, tolerance=1e-6, most=100_000):
    """Run Adam on the activations. A row has a gradient while its objective still falls."""
    edited = z.clone().requires_grad_()
    optimizer = torch.optim.Adam([edited], 0.01)
    last = z.new_full((len(z),), torch.inf)
    for _ in range(most):
        optimizer.zero_grad()
        losses = objective(probe, z, edited, concepts, mask)
        falling = last - losses.detach() > tolerance * WEIGHT
        if not falling.any():
            break
        (losses * falling).sum().backward()
        optimizer.step()
        last = losses.detach()
    return edited.detach()


def masks(rows, concepts, count, device="cpu"):
    return (torch.rand(rows, concepts, device=device).argsort(1) < count).float()


def fit_probe(z, concepts, epochs=100):
    """Train a linear probe by SGD. The authors run the body again in each epoch; this does not."""
    probe = nn.Linear(z.shape[1], concepts.shape[1]).to(z.device)
    optimizer = torch.optim.SGD(probe.parameters(), 0.01)
    for _ in range(epochs):
        for some, labels in zip(z.split(64), concepts.split(64), strict=True):
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(probe(some), labels).backward()
            optimizer.step()
    return probe.requires_grad_(False)


def finetuning_epoch(module, probe, rows, optimizer):
    """One of the 100 epochs of Algorithm 3."""
    body, head = module
    for x, y, concepts in zip(*(t.split(64) for t in (rows.x, rows.y, rows.concepts)), strict=True):
        with torch.no_grad():
            z = body(x)
        mask = masks(*concepts.shape, concepts.shape[1] // 2, x.device)
        edited = edit(probe, z, concepts, mask, 1e-4, 10_000)
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(head(edited)[:, 0], y).backward()
        optimizer.step()


def intervene(module, probe, x, concepts, mask):
    body, head = module
    with torch.no_grad():
        z = body(x)
    edited = edit(probe, z, concepts, mask)
    with torch.no_grad():
        return head(edited)
