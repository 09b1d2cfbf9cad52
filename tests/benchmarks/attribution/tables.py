"""A 30-64-64-2 network trained on scikit-learn's breast cancer data."""

import functools

import numpy as np
import torch
from captum import attr
from captum._utils.models.linear_model import SkLearnLinearRegression
from sklearn.datasets import load_breast_cancer
from torch import nn

import glasswork as gw
from glasswork import kit
from tests.benchmarks.timing import table, timed

ROWS, SAMPLES = 50, 512


@functools.cache
def trained():
    x, y = map(torch.tensor, load_breast_cancer(return_X_y=True))
    x = ((x - x.mean(0)) / x.std(0)).float()
    with kit.seeded(0):
        layers = nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    net = nn.Sequential(*layers)

    def loss(rows):
        return nn.functional.cross_entropy(net(x[rows]), y[rows])

    kit.train(net, loss, kit.minibatches(len(x), 64, x.device), epochs=30, seed=0)
    return net, x


def by_row(peer, x, **options):
    return torch.cat([peer.attribute(row[None], target=1, **options) for row in x])


def by_shap(net, x, samples):
    import shap

    @torch.no_grad()
    def logit(rows):
        return net(torch.as_tensor(rows, dtype=torch.float32))[:, 1].numpy()

    sampler = shap.KernelExplainer(logit, np.zeros((1, x.shape[1])))
    return sampler.shap_values(x.numpy(), nsamples=samples, l1_reg=False, silent=True)


def error(found, reference):
    return float((torch.as_tensor(found) - reference).norm() / reference.norm())


def captum_peers(net, x):
    """Give each method's Captum call on the rows `x`, and our settings for as many evaluations."""

    def kernel(_, __, present, **___):
        return torch.exp(-((1 - present.float().mean().sqrt()) ** 2) / (2 * 0.25**2))

    def whole(peer, **options):
        return functools.partial(peer.attribute, x, target=1, **options)

    def each(peer):
        return functools.partial(by_row, peer, x, n_samples=SAMPLES, perturbations_per_eval=SAMPLES)

    many, zero = {"perturbations_per_eval": x.shape[1]}, torch.zeros_like(x[:1])
    tunnel = attr.NoiseTunnel(attr.Saliency(net))
    return {
        "saliency": (whole(attr.Saliency(net)), {}),
        "integrated_gradients": (whole(attr.IntegratedGradients(net)), {"steps": 50}),
        "deeplift": (whole(attr.DeepLift(net)), {}),
        "gradient_shap": (whole(attr.GradientShap(net), baselines=zero, n_samples=64), {}),
        "smoothgrad": (whole(tunnel, nt_samples=32, stdevs=0.1), {"deviation": 0.1}),
        "ablation": (whole(attr.FeatureAblation(net), **many), {}),
        "occlusion": (whole(attr.Occlusion(net), sliding_window_shapes=(1,), **many), {}),
        "shapley_sampling": (whole(attr.ShapleyValueSampling(net), n_samples=24, **many), {}),
        "kernel_shap": (each(attr.KernelShap(net)), {"samples": SAMPLES}),
        "lime": (each(attr.Lime(net, SkLearnLinearRegression(), kernel)), {"samples": SAMPLES}),
    }


def surrogates():
    """Errors are relative, against Captum's Shapley sampling with 4,000 orders, or LIME's limit."""
    net, x = trained()
    x = x[:ROWS]
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002
    shapley = attr.ShapleyValueSampling(net).attribute(
        x, target=1, n_samples=4000, perturbations_per_eval=30
    )
    limit = gw.explain("lime", net, x, target=1, samples=200_000, seed=1).values

    def ours(name):
        return gw.explain(name, net, x, target=1, samples=SAMPLES).values

    captum = captum_peers(net, x)
    groups = {
        "Kernel SHAP": (shapley, lambda: ours("kernel_shap"), {
            "Captum": captum["kernel_shap"][0],
            "shap": lambda: by_shap(net, x, SAMPLES),
        }),
        "LIME": (limit, lambda: ours("lime"), {
            "Captum, same kernel and regression": captum["lime"][0],
        }),
    }  # fmt: skip
    rows = []
    for method, (reference, run, peers) in groups.items():
        own, values = timed(run, 31)
        rows.append((method, "Glasswork", own, "", error(values, reference)))
        for name, peer in peers.items():
            seconds, values = timed(peer)
            rows.append((method, name, seconds, f"{seconds / own:.0f}x", error(values, reference)))
    table(("50 rows, 512 samples", "By", "Seconds", "Gain", "Error"), rows)


def sparse():
    """Rows with about 12 of 400 codes, on an untrained network. Errors are against shap's limit."""
    with kit.seeded(7):
        net = nn.Sequential(nn.Linear(400, 128), nn.ReLU(), nn.Linear(128, 2))
        x = (torch.rand(20, 400) < 0.03).float()
    limit, rows = torch.tensor(by_shap(net, x, 2**15)), []
    for samples in (512, 2048):
        run = functools.partial(gw.explain, "kernel_shap", net, x, target=1, samples=samples)
        own, ours = timed(run, 5)
        other, theirs = timed(functools.partial(by_shap, net, x, samples))
        errors = error(ours.values, limit), error(theirs, limit)
        rows.append((samples, own, other, f"{other / own:.1f}x", *errors))
    table(("Samples", "Glasswork, s", "shap, s", "Gain", "Our error", "shap's"), rows)


def others():
    """The other methods, with as many model evaluations on each side."""
    net, everything = trained()
    cells = {}
    for x in (everything[:ROWS], everything[:500]):
        for name, (peer, ours) in captum_peers(net, x).items():
            if name not in ("kernel_shap", "lime"):
                own = timed(functools.partial(gw.explain, name, net, x, target=1, **ours), 9)[0]
                cells.setdefault(name, []).extend([1000 * own, f"{timed(peer)[0] / own:.1f}x"])
    rows = [(f"`{name}`", *found) for name, found in cells.items()]
    table(("Method", "50 rows, ms", "Gain on Captum", "500 rows, ms", "Gain on Captum"), rows)
