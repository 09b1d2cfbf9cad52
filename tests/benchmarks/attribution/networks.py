"""Integrated gradients on pretrained networks, and four methods on small convolutional ones."""

import functools

import torch
from captum import attr
from torch import nn

import glasswork as gw
from tests import pretrained
from tests.benchmarks.timing import table, timed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def resnets():
    """Yield each name, module, logits function, input, and layer before the last stage."""
    large, processor = pretrained.hugging_face(pretrained.RESNET)
    x = processor(pretrained.photograph(), return_tensors="pt")["pixel_values"].to(DEVICE)
    small = pretrained.resnet18().to(DEVICE)
    yield "ResNet-18", small, small, x, "layer3"
    yield "ResNet-50", large.to(DEVICE), lambda x: large(x).logits, x, "resnet.encoder.stages.2"


def difference(ours, theirs):
    return f"{float((ours - theirs.cpu()).norm() / theirs.norm()):.0e}"


def against_captum(at_layer):
    rows = []
    for name, module, logits, x, layer in resnets():
        target, layer = int(logits(x).argmax()), layer if at_layer else None
        peer = attr.IntegratedGradients(logits)
        if at_layer:
            peer = attr.LayerIntegratedGradients(logits, module.get_submodule(layer))

        def captum(size, peer=peer, x=x, target=target):
            return peer.attribute(x, target=target, n_steps=50, internal_batch_size=size).detach()

        def ours(module=module, x=x, layer=layer):
            return gw.explain("integrated_gradients", module, x, steps=50, layer=layer)

        default, theirs = timed(lambda: captum(None))
        tuned = min(timed(lambda s=s: captum(s), 1, warm=False)[0] for s in (1, 2, 4, 8, 16))
        seconds, result = timed(ours)
        ratios = (f"{default / seconds:.1f}x", f"{tuned / seconds:.1f}x")
        rows.append((name, default, tuned, seconds, *ratios, difference(result.values, theirs)))
    header = ("Captum s", "Captum's best batch s", "Glasswork s", "Gain", "Over best", "Difference")
    table(("Layer before the last stage" if at_layer else "Input", *header), rows)


def images():
    against_captum(at_layer=False)


def layers():
    against_captum(at_layer=True)


def small_network(channels, axes, kernel):
    convolve, norm, pool = (
        getattr(nn, f"{kind}{axes}d") for kind in ("Conv", "BatchNorm", "AdaptiveAvgPool")
    )
    widths, layers = (channels, 24, 48, 96), []
    for before, after, stride in zip(widths, widths[1:], (1, 2, 2), strict=False):
        layers += [convolve(before, after, kernel, stride, kernel // 2), norm(after), nn.ReLU()]
    return nn.Sequential(*layers, pool(1), nn.Flatten(), nn.Linear(96, 2)).eval().to(DEVICE)


def small():
    """Untrained networks of three convolutions. Captum gets all rows in a pass, or a quarter."""
    shapes = {"ECGs": (24, 12, 1000), "Images": (24, 3, 48, 48), "Volumes": (4, 1, 24, 24, 24)}
    rows = []
    for name, shape in shapes.items():
        net = small_network(shape[1], len(shape) - 2, 7 if len(shape) == 3 else 3)
        x, groups = torch.randn(shape, device=DEVICE), torch.arange(shape[-1], device=DEVICE) % 24
        mask, net = groups.expand(1, *shape[1:]), net.requires_grad_(False)
        peers = {
            "saliency": (attr.Saliency, lambda _: {}, {}),
            "deeplift": (attr.DeepLift, lambda _: {}, {}),
            "integrated_gradients": (
                attr.IntegratedGradients,
                lambda some: {"n_steps": 24, "internal_batch_size": len(some)},
                {"steps": 24},
            ),
            "ablation": (
                attr.FeatureAblation,
                lambda _, m=mask: {"feature_mask": m},
                {"groups": groups},
            ),
        }
        gains = []
        for method, (peer, theirs, ours) in peers.items():
            own = timed(functools.partial(gw.explain, method, net, x, target=1, **ours))[0]

            def captum(parts, peer=peer, theirs=theirs, net=net, x=x):
                return [peer(net).attribute(z, target=1, **theirs(z)) for z in x.chunk(parts)]

            best = min(timed(functools.partial(captum, parts), 1)[0] for parts in (1, 4))
            gains.append(f"{best / own:.1f}x")
        rows.append((f"{name}, {' x '.join(map(str, shape))}", *gains))
    table(("Gain on Captum", *(f"`{method}`" for method in peers)), rows)


SENTENCES = [
    "A dreadful film.",
    "The acting was quite simply wonderful, from start to end.",
    "I expected to hate it, but the second half won me over completely.",
    "Not funny, not moving and far too long.",
]


def text():
    """Default settings on both sides, then Captum with enough steps to be as complete."""
    module, tokenizer = pretrained.hugging_face(pretrained.SENTIMENT)
    model = gw.wrap(module.to(DEVICE), preprocess=tokenizer)
    seconds, result = timed(lambda: gw.explain("integrated_gradients", model, SENTENCES), 1)
    change = result.diagnostics["output_change"].abs()
    rows = [
        ("Glasswork", seconds, float((result.diagnostics["completeness_error"] / change).max()))
    ]
    ids, mask = (model.prepare(SENTENCES)[key] for key in ("input_ids", "attention_mask"))
    special = torch.isin(ids, ids.new_tensor(model.hints.special_tokens))
    baseline = torch.where(special, ids, tokenizer.mask_token_id)
    peer = attr.LayerIntegratedGradients(
        lambda ids, mask: module(ids, mask).logits, module.get_input_embeddings()
    )
    for steps in (50, 100, 200):
        seconds, (_, error) = timed(
            lambda steps=steps: peer.attribute(
                ids, baseline, result.target.to(DEVICE), mask, steps, "gausslegendre", 64, True
            ),
            1,
            warm=False,
        )
        rows.append((f"Captum, {steps} steps", seconds, float((error.cpu() / change).abs().max())))
    table(("DistilBERT, 4 sentences", "Seconds", "Worst completeness error"), rows)
