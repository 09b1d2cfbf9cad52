"""What the speed is measured against."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

bce = F.binary_cross_entropy_with_logits


def pytorch_concepts(
    train, rate, decay, head_rate, batch=256, patience=3, bfloat16=False, hidden=256
):
    """Fit its CBM on the same encoder, in a bare loop with fused AdamW and early stopping.

    Gives a function from inputs to the logits of the concepts and the target.
    """
    from torch_concepts import Annotations
    from torch_concepts.nn import ConceptBottleneckModel

    mean, scale = train.x.mean(0), train.x.std(0)
    x, c, y = (train.x - mean) / scale, torch.as_tensor(train.concepts), torch.as_tensor(train.y)
    labels = torch.cat([c, y[:, None]], 1).to(x)
    names = [*(f"c{k}" for k in range(c.shape[1])), "y"]
    model = ConceptBottleneckModel(
        input_size=x.shape[1],
        annotations=Annotations(names, cardinalities=[1] * len(names)),
        task_names=["y"],
        backbone=nn.Sequential(nn.Linear(x.shape[1], hidden), nn.ReLU(), nn.Dropout(0.3)),
        latent_size=hidden,
    ).to(x.device)

    def logits(rows):
        return model(query=["concepts", "tasks"], input=rows).logits.tensor

    def loss(rows):
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            output = logits(x[rows])
        return bce(output.float(), labels[rows])

    head = [p for name, p in model.named_parameters() if ".tasks." in name]
    rest = [p for name, p in model.named_parameters() if ".tasks." not in name]
    groups = [{"params": rest}, {"params": head, "lr": head_rate, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, rate, weight_decay=decay, fused=True)
    assert head
    cut, best = int(0.8 * len(x)), (torch.inf, 0, None)
    for epoch in range(200):
        model.train()
        for rows in torch.randperm(cut, device=x.device).split(batch):
            optimizer.zero_grad()
            loss(rows).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            if (held := loss(slice(cut, None))) < best[0]:
                best = held, epoch, copy.deepcopy(model.state_dict())
        if epoch - best[1] >= patience:
            break
    model.load_state_dict(best[2])
    return torch.no_grad()(lambda rows: logits((rows - mean) / scale))


class _Branch(nn.Module):
    """Table C.2a."""

    def __init__(self, outputs):
        super().__init__()
        blocks = [
            (nn.Linear(width, 256), nn.ReLU(), nn.Dropout(0.05), nn.BatchNorm1d(256))
            for width in (500, 256, 256)
        ]
        self.encode = nn.Sequential(*(layer for b in blocks for layer in b), nn.Linear(256, 128))
        widths = nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU()
        self.head = nn.Sequential(*widths, nn.Linear(64, outputs))

    def forward(self, views):
        return self.head(self.encode(views.flatten(0, 1)).unflatten(0, views.shape[:2]).mean(1))


def published(train, share=1.0, cached=False):
    """Follow Algorithm 2 with the published settings, and give a function to the target's logits.

    As published, each step runs both branches and takes a loss for each concept. In its favour,
    the data are sliced tensors, and the classes are balanced so that no weights are built.
    `share` runs that part of each phase's steps. `cached` computes frozen outputs once, which gives
    the same model sooner.
    """
    x, c, y = train.x["views"], *(torch.as_tensor(t).float() for t in (train.concepts, train.y))
    count = c.shape[1]
    concept, side = _Branch(count), _Branch(30)
    head = nn.Sequential(nn.Linear(count + 30, 100), nn.ReLU(), nn.Linear(100, 1))
    widths = nn.Linear(30, 8), nn.ReLU(), nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 8), nn.ReLU()
    adversary = nn.Sequential(*widths, nn.Linear(8, count))
    everything = nn.ModuleList([concept, side, head, adversary])

    def predict(logits, z):
        return head(torch.cat([logits.sigmoid(), z.tanh()], 1))[:, 0]

    def phase(parts, epochs, objective):
        everything.requires_grad_(False).eval()
        parts = nn.ModuleList(parts).requires_grad_(True).train()
        optimizer = torch.optim.Adam(parts.parameters(), 1e-3)
        kept = {b: b(x) for b in (concept, side) if cached and not b.training}
        orders = [torch.randperm(len(x))[: len(x) // 64 * 64] for _ in range(epochs)]
        batches = torch.cat(orders).view(-1, 64)
        for rows in batches[: round(share * len(batches))]:
            logits, z = (kept[b][rows] if b in kept else b(x[rows]) for b in (concept, side))
            guess, soft = adversary(z.tanh()), logits.detach().sigmoid()
            losses = (
                sum(bce(logits[:, k], c[rows, k]) for k in range(count)),
                bce(predict(logits, z), y[rows]),
                sum(bce(guess[:, k], soft[:, k]) for k in range(count)),
            )
            optimizer.zero_grad()
            objective(*losses).backward()
            optimizer.step()

    phase([concept], 100, lambda concepts, target, guess: concepts)
    for _ in range(7):
        phase([side, head], 30, lambda concepts, target, guess: target - 0.01 * guess)
        phase([adversary], 30, lambda concepts, target, guess: guess)
    for layer in head[::2]:
        layer.reset_parameters()
    phase([head], 50, lambda concepts, target, guess: target)
    everything.eval()
    return torch.no_grad()(lambda views: predict(concept(views), side(views)))
