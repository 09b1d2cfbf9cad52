"""One step of the published training on the synthetic data, in plain PyTorch.

It leaves out the reference's metrics and checks on each batch, so it errs on the fast side.
"""

import itertools

import torch
from torch import nn
from torch.nn import functional as F

EPOCHS, BATCH = 1000, 256
STEPS = 42_000 // BATCH * EPOCHS


def network(*widths):
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def stepper(data, clusters=3, latent=16, device="cpu"):
    x = torch.tensor((data.x - data.x.mean(0)) / data.x.std(0), device=device)
    time = torch.tensor(data.time / data.time.max() + 0.001, device=device).float()[:, None]
    event = torch.tensor(data.event, device=device).float()[:, None]
    encoder = network(x.shape[1], 500, 500, 2000, 2 * latent)
    decoder = network(latent, 2000, 500, 500, x.shape[1])
    means, log_variances = map(nn.Parameter, 0.3 * torch.randn(2, clusters, latent, device=device))
    slopes = nn.Linear(latent, clusters)
    modules = nn.ModuleList([encoder, decoder, slopes]).to(device)
    optimizer = torch.optim.Adam([*modules.parameters(), means, log_variances], 1e-3, fused=True)

    def step():
        rows = torch.randint(len(x), (BATCH,), device=device)
        mean, log_variance = encoder(x[rows]).chunk(2, 1)
        z = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        prior = -((z[:, None] - means).square() / log_variances.exp() + log_variances).sum(2) / 2
        scale = F.softplus(slopes(z))
        joint = prior - event[rows] * scale.log() - time[rows] / scale
        error = (decoder(z) - x[rows]).square().sum(1)
        optimizer.zero_grad()
        (error - joint.logsumexp(1) - log_variance.sum(1) / 2).mean().backward()
        optimizer.step()

    return step
