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


def error(found, reference):
    return float((torch.as_tensor(found) - reference).norm() / reference.norm())


def surrogates():
    """Errors are relative, against Captum's Shapley sampling with 4,000 orders, or LIME's limit."""
    import shap

    net, x = trained()
    x, once = x[:ROWS], {"n_samples": SAMPLES, "perturbations_per_eval": SAMPLES}
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002
    shapley = attr.ShapleyValueSampling(net).attribute(
        x, target=1, n_samples=4000, perturbations_per_eval=30
    )
    limit = gw.explain("lime", net, x, target=1, samples=200_000, seed=1).values

    @torch.no_grad()
    def logit(rows):
        return net(torch.as_tensor(rows, dtype=torch.float32))[:, 1].numpy()

    def kernel(_, __, present, **___):
        return torch.exp(-((1 - present.float().mean().sqrt()) ** 2) / (2 * 0.25**2))

    def ours(name):
        return gw.explain(name, net, x, target=1, samples=SAMPLES).values

    sampler = shap.KernelExplainer(logit, np.zeros((1, 30)))
    plain = {"nsamples": SAMPLES, "l1_reg": False, "silent": True}
    same = attr.Lime(net, SkLearnLinearRegression(), kernel)
    groups = {
        "Kernel SHAP": (shapley, lambda: ours("kernel_shap"), {
            "Captum": lambda: by_row(attr.KernelShap(net), x, **once),
            "shap": lambda: sampler.shap_values(x.numpy(), **plain),
        }),
        "LIME": (limit, lambda: ours("lime"), {
            "Captum, same kernel and regression": lambda: by_row(same, x, **once),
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


def others():
    """The other methods, with as many model evaluations on each side."""
    net, everything = trained()
    many, zero = {"perturbations_per_eval": 30}, torch.zeros(1, 30)
    tunnel = attr.NoiseTunnel(attr.Saliency(net))
    peers = {
        "saliency": (attr.Saliency(net), {}, {}),
        "integrated_gradients": (attr.IntegratedGradients(net), {}, {"steps": 50}),
        "deeplift": (attr.DeepLift(net), {}, {}),
        "gradient_shap": (attr.GradientShap(net), {"baselines": zero, "n_samples": 64}, {}),
        "smoothgrad": (tunnel, {"nt_samples": 32, "stdevs": 0.1}, {"deviation": 0.1}),
        "ablation": (attr.FeatureAblation(net), many, {}),
        "occlusion": (attr.Occlusion(net), {"sliding_window_shapes": (1,), **many}, {}),
        "shapley_sampling": (attr.ShapleyValueSampling(net), {"n_samples": 24, **many}, {}),
    }
    rows = []
    for name, (peer, theirs, ours) in peers.items():
        cells = []
        for x in (everything[:ROWS], everything[:500]):
            run = functools.partial(gw.explain, name, net, x, target=1, **ours)
            own = timed(run, 5)[0]
            other = timed(functools.partial(peer.attribute, x, target=1, **theirs), 1)[0]
            cells += [1000 * own, f"{other / own:.1f}x"]
        rows.append((f"`{name}`", *cells))
    table(("Method", "50 rows, ms", "Gain on Captum", "500 rows, ms", "Gain on Captum"), rows)
