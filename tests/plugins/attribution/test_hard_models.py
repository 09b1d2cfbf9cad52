"""Models that break other libraries, with every method that they can affect."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import glasswork as gw
from glasswork.testing import check_explainer, untouched
from tests import models

GRADIENT = [
    "saliency",
    "input_x_gradient",
    "integrated_gradients",
    "deeplift",
    "gradient_shap",
    "smoothgrad",
]
REMOVAL = ["occlusion", "ablation", "shapley_sampling", "kernel_shap", "lime"]
ALL = GRADIENT + REMOVAL
CLOSE = {"atol": 2e-5, "rtol": 1e-3}


def values(name, model, x, **settings):
    return gw.explain(name, model, x, **settings).values


@pytest.mark.parametrize("name", [*ALL, "grad_cam"])
def test_in_place_and_reused_activations_in_train_mode(name):
    x, hard = torch.randn(2, 3, 4, 4), models.Residual(in_place=True, shared=True)
    with untouched(hard):
        assert_close(values(name, hard, x), values(name, models.Residual().eval(), x), **CLOSE)


@pytest.mark.parametrize("layer", ["blocks.0.norm", "blocks.0.conv2"])
def test_layers_whose_output_is_later_changed_in_place(layer):
    x = torch.randn(2, 3, 4, 4)
    twins = (
        values("layer_integrated_gradients", models.Residual(f), x, layer=layer)
        for f in (True, False)
    )
    assert_close(*twins, **CLOSE)


@pytest.mark.parametrize(
    "last", [lambda t: t, torch.sigmoid, lambda t: t.softmax(1), lambda t: F.log_softmax(t, dim=1)]
)
def test_deeplift_is_complete_through_functions(last):
    module = models.Calls(models.Residual(True, True), lambda net, x: last(F.gelu(3 * net(x))))
    result = gw.explain("deeplift", module, torch.randn(3, 3, 6, 6))
    assert result.diagnostics["completeness_error"].max() < 1e-5


MASK = torch.zeros(6).masked_fill(torch.arange(6) > 3, -torch.inf)
OPERATIONS = {
    "masked minimum": lambda z: (z - MASK).min(-1).values,
    "masked logsumexp": lambda z: (z + MASK).logsumexp(-1),
    "masked attention": lambda z: torch.baddbmm(MASK, z.mT, z).softmax(-1)[..., 0],
    "max with a constant": lambda z: torch.max(z, torch.zeros_like(z)),
    "spectrum": lambda z: torch.fft.rfft(z + 9 * torch.eye(6)[0]).abs(),
    "partly without gradients": lambda z: z.tanh() + torch.no_grad()(torch.exp)(z).clamp(max=0),
    "keywords": lambda z: torch.div(input=z, other=2 + z.tanh()),
    "amax": lambda z: z.amax((1, 2), keepdim=True),
    "max": lambda z: z.max(dim=-1).values,
    "max of two": lambda z: torch.maximum(z[:, :1], z.new_zeros(4, 1)),
    "adaptive pool": lambda z: F.adaptive_max_pool1d(z, 2),
    "pool with indices": lambda z: F.max_pool1d(z, 2, return_indices=True)[0],
    "clamp": lambda z: z.clamp_(min=0).sqrt(),
    "powers": lambda z: 1 / (1 + z**2) + z.abs().exp() / 3,
    "gate": lambda z: z.mean(-1, True).sigmoid() * z,
    "gate in place": lambda z: z.mul_(z.sigmoid()),
    "quotient": lambda z: z / (2 + z.tanh()),
    "attention": lambda z: F.scaled_dot_product_attention(z, z, z) + (z @ z.mT).softmax(-1) @ z,
    "norms": lambda z: (F.layer_norm(z, z.shape[1:]) + F.group_norm(z, 1))[..., 0],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_deeplift_is_complete_through_other_operations(name):
    module = models.Calls(
        nn.Conv1d(2, 4, 3), lambda net, x: OPERATIONS[name](net(x)).flatten(1).mean(1)
    )
    found = gw.explain("deeplift", module, torch.randn(3, 2, 8), baseline=torch.randn(2, 8))
    change = found.diagnostics["output_change"].abs().max()
    assert found.diagnostics["completeness_error"].max() < 3e-3 * change


def test_deeplift_is_the_same_for_weights_that_take_gradients():
    net = nn.Sequential(nn.Linear(6, 8), nn.PReLU(), nn.LayerNorm(8), nn.Linear(8, 2))
    x = torch.randn(4, 6)
    assert_close(values("deeplift", gw.wrap(net).copy(), x), values("deeplift", net, x))


def test_signals_whose_channels_are_viewed_as_rows_still_run_in_batches():
    passes = []

    def forward(net, x):
        passes.append(len(x))
        return net(x).view(-1, 996).mean(1).view(len(x), -1)

    module = models.Calls(nn.Conv1d(4, 8, 5), forward)
    values("integrated_gradients", module, torch.randn(8, 4, 1000), steps=20, target=0)
    assert len(passes) < 20


def test_deeplift_gives_a_product_its_shapley_values():
    model, x = gw.wrap(lambda x: x[:, 0] * x[:, 1], kind="values"), torch.tensor([[3.0, 5]])
    assert values("deeplift", model, x, baseline=1).tolist() == [[6, 8]]


def test_deeplift_is_near_integrated_gradients_in_recurrent_and_attention_layers():
    for net, x in (
        (models.Recurrent(), 3 * torch.randn(3, 6, 3)),
        (models.Text(), models.tokens()),
    ):
        result, path = gw.explain("deeplift", net, x), values("integrated_gradients", net, x)
        assert result.diagnostics["completeness_error"].max() < 2e-3
        assert torch.cosine_similarity(result.values.flatten(), path.flatten(), 0) > 0.95


def test_a_neuron_is_a_channel_wherever_channels_lie():
    signal = nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 2))
    last = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Flatten(), nn.Linear(100, 2))
    for net, x, axis in ((signal, torch.randn(2, 2, 10), 1), (last, torch.randn(2, 5, 5, 3), -1)):
        found = values("neuron", net, x, layer="1", unit=2, explainer="deeplift")
        change = (net[:2](x) - net[:2](0 * x)).select(axis, 2)
        assert_close(found.flatten(1).sum(1), change.flatten(1).mean(1), **CLOSE)


def test_a_small_feature_map_is_grouped_by_position():
    net = nn.Sequential(nn.Conv2d(3, 16, 2, 2), nn.Flatten(), nn.Linear(256, 2))
    x = torch.randn(1, 3, 8, 8)
    terms = net[2].weight[0].view(16, 4, 4) * (net[0](x) - net[0](0 * x))
    assert_close(values("ablation", net, x, layer="0", target=0).sum(1), terms.sum(1), **CLOSE)


def test_grad_cam_passes_over_a_map_that_the_output_does_not_use():
    def forward(net, x):
        logits = net[0](x).mean((2, 3))
        return logits, net[1](x)

    module = models.Calls(nn.ModuleList([nn.Conv2d(3, 2, 3), nn.Conv2d(3, 2, 3)]), forward)
    hinted = gw.Model(module, hints=gw.Hints(feature_map="inner.1", layout="channels_first"))
    for model in (module, hinted):
        found = gw.explain("grad_cam", model, torch.randn(1, 3, 8, 8))
        assert found.diagnostics["layer"] == "inner.0"


def test_grad_cam_after_a_backbone_that_runs_without_gradients():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 2))
    frozen = models.Calls(net, lambda net, x: net[1:](torch.no_grad()(net[0])(x)))
    x = torch.randn(2, 3, 8, 8)
    assert_close(values("grad_cam", frozen, x), values("grad_cam", net, x))


def test_each_call_of_a_shared_encoder_is_attributed():
    net, x = models.Siamese(), torch.randn(3, 6)
    parts = [
        values("layer_integrated_gradients", net, x, layer=f"encoder#{i}", target=0) for i in (0, 1)
    ]
    assert_close(sum(parts).sum(1), (net(x) - net(0 * x))[:, 0], **CLOSE)
    with pytest.raises(gw.LayerError, match="runs 2 times"):
        values("layer_integrated_gradients", net, x, layer="encoder")


def test_integrated_gradients_refines_until_complete():
    net = nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 2))
    nn.init.normal_(net[0].bias, std=0.002)
    x = torch.randn(8, 6)
    coarse, fine = (
        gw.explain("integrated_gradients", net, x, steps=s).diagnostics for s in (20, None)
    )
    assert (coarse["completeness_error"] / coarse["output_change"].abs()).median() > 0.05
    assert (fine["completeness_error"] / fine["output_change"].abs()).max() < 0.011
    assert fine["steps"].max() < 300


class Patches(nn.Module):
    """Scores a bright 4 x 4 patch, with its feature map in one of three layouts."""

    def __init__(self, layout):
        super().__init__()
        self.layout, self.embed = layout, nn.Linear(48, 4, bias=False)
        self.convolve, self.norm = nn.Conv2d(3, 4, 4, 4, bias=False), nn.LayerNorm(4)
        self.attend, self.last = nn.MultiheadAttention(4, 1, batch_first=True), nn.Linear(4, 4)
        nn.init.constant_(self.convolve.weight, 0.1)
        nn.init.constant_(self.embed.weight, 0.1).data[1:].zero_()
        self.attend.in_proj_weight.data = torch.cat([torch.zeros(8, 4), torch.eye(4)])
        self.attend.out_proj.weight.data = self.last.weight.data = torch.eye(4)

    def forward(self, x):
        if self.layout == "channels_first":
            return self.convolve(x).mean((2, 3))
        patches = x.unfold(2, 4, 4).unfold(3, 4, 4).permute(0, 2, 3, 1, 4, 5).flatten(3)
        if self.layout == "channels_last":
            return self.embed(patches).mean((1, 2))
        tokens = self.norm(F.pad(self.embed(patches.flatten(1, 2)), (0, 0, 1, 0)))
        return self.last(self.attend(tokens, tokens, tokens)[0])[:, 0]


@pytest.mark.parametrize("layout", ["channels_first", "channels_last", "tokens"])
@pytest.mark.parametrize("width", [16, 24])
def test_grad_cam_finds_a_planted_patch(layout, width):
    x = torch.zeros(1, 3, 16, width)
    x[..., 4:8, 12:16] = 1
    cam = values("grad_cam", Patches(layout), x, target=0)[0].sum(0)
    row, column = divmod(cam.argmax().item(), width)
    assert (row // 4, column // 4) == (1, 3)


@pytest.mark.parametrize("name", ALL)
def test_outputs_in_containers_and_with_positions(name):
    net, x = models.mlp(outputs=6), torch.randn(2, 6)
    packed = models.Calls(net, lambda net, x: models.Returned(x, net(x).view(-1, 2, 3)))
    assert_close(values(name, packed, x, target=(1, 1)), values(name, net, x, target=4), **CLOSE)


@pytest.mark.parametrize("name", [n for n in ALL if n not in ("saliency", "smoothgrad")])
@pytest.mark.parametrize("last", [torch.squeeze, torch.sigmoid])
def test_one_logit_gives_its_classes_opposite_signs(name, last):
    module = models.Calls(models.mlp(outputs=1), lambda net, x: last(net(x)))
    both = values(name, module, torch.randn(1, 6), targets=[0, 1])
    assert both.abs().max() > 0
    assert_close(both[:, 0], -both[:, 1], **CLOSE)


def test_no_softmax_is_applied_twice():
    net, x = models.mlp(), torch.randn(4, 6)
    forms = (net, nn.Sequential(net, nn.Softmax(1)), nn.Sequential(net, nn.LogSoftmax(1)))
    for form in forms:
        curves = gw.explain("compare", form, x, explainers=["lime"], checks="deletion").curves
        assert_close(curves["deletion"][:, 0, 0], net(x).softmax(1).amax(1))


@pytest.mark.parametrize("name", ALL)
def test_padding_scores_nothing_and_changes_nothing(name):
    module, x, masks = models.Text(), models.tokens((5, 3)), []
    module.register_forward_pre_hook(
        lambda _, a, k: masks.append(k["attention_mask"]), with_kwargs=True
    )
    padded = values(name, module, x, baseline=1) if name in REMOVAL else values(name, module, x)
    assert {tuple(row) for mask in masks for row in mask.tolist()} == {(1,) * 5, (1, 1, 1, 0, 0)}
    assert (padded[1, 3:] == 0).all()
    alone = {key: tensor[1:, :3] for key, tensor in x.items()}
    short = (
        values(name, module, alone, baseline=1) if name in REMOVAL else values(name, module, alone)
    )
    assert_close(padded[1:, :3], short, **CLOSE)


@pytest.mark.parametrize("inverted", [False, True])
def test_a_mask_of_any_name_and_polarity(inverted):
    net, x = models.Text(), models.tokens()
    ids, mask = x.values()
    module = models.Calls(net, lambda net, pair: net(pair[0], pair[1] != inverted))
    found = values("kernel_shap", module, (ids, mask.bool() ^ inverted), baseline=1)
    assert_close(found, values("kernel_shap", net, x, baseline=1), **CLOSE)


@pytest.mark.parametrize(
    "name", ["integrated_gradients", "deeplift", "kernel_shap", "occlusion", "smoothgrad"]
)
def test_text_and_series_conform(name):
    check_explainer(name, models.Text(), models.tokens((5, 3, 4, 5, 2, 5, 4)))
    check_explainer(name, models.Recurrent(), torch.randn(7, 3, 3))


@pytest.mark.parametrize("name", [n for n in ALL if n != "smoothgrad"])
def test_several_inputs_keep_their_keys(name):
    net, x = models.mlp(), torch.randn(2, 6)
    parts = {"labs": x[:, :4], "vitals": x[:, 4:], "mask": torch.ones(2, 1)}
    found = values(name, lambda labs, vitals, mask: net(torch.cat([labs, vitals], 1) * mask), parts)
    assert list(found) == ["labs", "vitals"]
    assert_close(torch.cat(list(found.values()), 1), values(name, net, x), **CLOSE)


def wrappers(module, x):
    with warnings.catch_warnings(action="ignore"):
        compiled = torch.compile(module, backend="eager")
        compiled(x)
        inner = nn.Sequential(module[0], module[1], torch.compile(module[2], backend="eager"))
        return {
            "parallel": nn.DataParallel(module),
            "compiled": compiled,
            "compiled inside": inner,
            **({"script": torch.jit.script(module)} if hasattr(torch.jit, "script") else {}),
        }


@pytest.mark.filterwarnings("ignore:.*jit")
def test_parallel_compiled_and_scripted_modules():
    module, x = models.mlp(), torch.randn(5, 6)
    for kind, wrapped in wrappers(module, x).items():
        assert gw.wrap(wrapped).layers() == ["0", "1", "2"]
        with untouched(wrapped):
            for name in ("integrated_gradients", "kernel_shap", "saliency"):
                assert_close(values(name, wrapped, x), values(name, module, x), **CLOSE)
        if kind == "script":
            with pytest.raises(gw.LayerError, match="TorchScript"):
                values("saliency", wrapped, x, layer="1")
        else:
            assert_close(*(values("deeplift", m, x, layer="0") for m in (wrapped, module)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", [*ALL, "grad_cam"])
def test_other_precisions(name, dtype, tmp_path):
    module, x = models.Residual().to(dtype), torch.randn(2, 3, 4, 4)
    with untouched(module):
        result = gw.explain(name, module, x, target=0)
    result.plot()
    gw.save(result, tmp_path / "result.glass")
    found, expected = (
        gw.load(tmp_path / "result.glass").values.float(),
        values(name, models.Residual(), x, target=0),
    )
    assert (found - expected).norm() < 0.35 * expected.norm()


@pytest.mark.parametrize("name", ALL)
def test_a_model_that_refuses_more_than_16_rows(name):
    def small(net, x):
        if len(x) > 16:
            raise RuntimeError("too many rows")
        return net(x)

    net, x = models.mlp(), torch.randn(40, 6)
    settings = {"steps": 500} if name == "integrated_gradients" else {}
    found = values(name, models.Calls(net, small), x, **settings)
    assert_close(found, values(name, net, x, **settings), atol=2e-4, rtol=1e-3)


def test_the_largest_pass_does_not_grow_with_rows_or_steps():
    net = nn.Sequential(nn.Linear(6, 20_000), nn.ReLU(), nn.Linear(20_000, 2))
    seen, largest = models.count_rows(net[0]), []
    for rows, steps in ((8, 50), (80, 50), (8, 500)):
        values("integrated_gradients", net, torch.randn(rows, 6), steps=steps)
        largest.append(max(seen))
    assert len(set(largest)) == 1


@pytest.mark.parametrize("name", ALL)
def test_a_pass_that_raises_midway(name):
    def fail(net, x):
        if seen:
            raise KeyboardInterrupt
        return net(x)

    module = models.Calls(models.mlp(), fail)
    seen = models.count_rows(module.inner[0])
    layer = {} if name == "smoothgrad" else {"layer": "inner.0"}
    with untouched(module), pytest.raises(KeyboardInterrupt):
        values(name, module, torch.randn(3, 6), **layer)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*ALL, "grad_cam"])
def test_cuda_matches_the_cpu(name):
    cases = [(models.Residual(True, True), torch.randn(2, 3, 96, 96))]
    if name != "grad_cam":
        cases += [(models.Recurrent(), torch.randn(2, 4, 3)), (models.Text(), models.tokens())]
    enabled = torch.backends.cudnn.enabled
    for module, x in cases:
        expected = values(name, module, x, target=0)
        found = values(name, gw.wrap(module, device="cuda"), x, target=0)
        assert (found - expected).norm() < 0.05 * expected.norm()
    assert torch.backends.cudnn.enabled == enabled


@pytest.mark.parametrize("time_first", [False, True])
def test_grad_cam_finds_a_beat_in_a_signal(time_first):
    layers = nn.Conv1d(3, 4, 5, 5, bias=False), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()
    nn.init.ones_(layers[0].weight)
    module = models.Calls(nn.Sequential(*layers), lambda net, x: net(x.mT if time_first else x))
    x = torch.zeros(1, 3, 100)
    x[..., 60:65] = 1
    result = gw.explain("grad_cam", module, x.mT if time_first else x, target=0)
    assert result.values.sum(result.dims.index("feature")).argmax() == 62
    assert result.plot().axes[0].get_xlabel() == "time"


def test_one_pixel_of_a_segmentation():
    model, x = gw.wrap(nn.Conv2d(3, 2, 1), classes=["skin", "mole"]), torch.randn(1, 3, 5, 5)
    result = gw.explain("saliency", model, x, target=("mole", 2, 3))
    assert result.labels == [["mole at 2, 3"]]
    assert result.values[0, 0].nonzero().tolist() == [[2, 3]]
    with pytest.raises(gw.SettingsError, match="does not index"):
        gw.explain("saliency", model, x, target="mole")


def test_weights_made_in_inference_mode():
    x = torch.randn(1, 3, 4, 4)
    with torch.inference_mode():
        module = models.Residual()
    assert_close(values("deeplift", module, x), values("deeplift", models.Residual(), x))
