"""Integrated gradients on pretrained networks."""

import torch
from captum import attr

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
