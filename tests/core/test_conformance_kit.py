"""Each check of the kit fails on a plugin that is broken in just that way."""

import attrs
import pytest
import torch
from torch import nn

import glasswork as gw
from glasswork import testing
from tests import models
from tests.core import toy


def scaled(result, factor):
    return attrs.evolve(result, values=result.values * factor)


def double_weights(result, model, data):
    model.module[0].weight.mul_(2)
    return result


def all_at_once(result, model, data):
    model.forward(data.x)
    return result


class Unplottable(gw.Explanation):
    def to_frame(self):
        raise NotImplementedError

    draw = to_frame


EXPLAINER_FAULTS = {
    "untouched": double_weights,
    "seeded": lambda result, model, data: scaled(result, 1 + 0 * torch.rand(1, device="cpu")),
    "device": lambda result, model, data: scaled(result, torch.ones(6)),
    "rows": lambda result, model, data: scaled(result, data.x.mean(0)),
    "batches": all_at_once,
    "dtype": lambda result, model, data: scaled(result, data.x @ torch.ones(6, 1, device="cpu")),
    "presents": lambda result, model, data: Unplottable(),
    "saves": lambda result, model, data: attrs.evolve(result, diagnostics={"z": 1j}),
    "travels": lambda result, model, data: attrs.evolve(result, diagnostics={"f": lambda: 0}),
}


@attrs.frozen(kw_only=True)
class BrokenExplainer(toy.Scaled):
    """Applies a fault to a correct result."""

    fault: str = gw.setting("", "The fault.")

    def explain(self, model, data):
        return EXPLAINER_FAULTS[self.fault](super().explain(model, data), model, data)


class Centring(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def appended(model, layer):
    return model.replace(module=nn.Sequential(model.module, layer))


MODEL_FAULTS = {
    "seeded": lambda model: (torch.rand(1, device="cpu"), model)[1],
    "device": lambda model: torch.ones(2).tolist() and model,
    "rows": lambda model: appended(model, Centring()),
    "saves": lambda model: appended(model, models.Calls(nn.Identity(), lambda _, x: x)),
    "presents": lambda model: model.replace(report=Unplottable()),
}


@attrs.frozen(kw_only=True)
class BrokenEditor(toy.Negate):
    """Applies a fault to a correct edit."""

    fault: str = gw.setting("", "The fault.")
    victim: object = gw.setting(None, "A module to change.")

    def edit(self, model, data):
        if self.victim is not None:
            self.victim.eval()
        return MODEL_FAULTS.get(self.fault, lambda same: same)(super().edit(model, data))


@attrs.frozen(kw_only=True)
class BrokenFamily(toy.Logistic):
    """Applies a fault to a correct fit."""

    fault: str = gw.setting("", "The fault.")
    backbone: object = gw.setting(None, "A module to change.")

    def fit(self, data, device):
        if self.backbone is not None:
            self.backbone.requires_grad_(False)
        return MODEL_FAULTS.get(self.fault, lambda same: same)(super().fit(data, device))


def failing(check):
    return pytest.raises(testing.ConformanceError, match=f"(?m)^{check}: ")


def test_a_correct_plugin_passes(toy_plugin):
    testing.check_explainer("scaled")
    testing.check_editor("negate")
    testing.check_family("logistic")
    testing.check_adapter(models.mlp(), torch.randn(3, 6))


@pytest.mark.parametrize("fault", EXPLAINER_FAULTS)
def test_broken_explainer(fault):
    with failing(fault):
        testing.check_explainer(BrokenExplainer, fault=fault)


@pytest.mark.parametrize("fault", MODEL_FAULTS)
def test_broken_editor_and_family(fault):
    with failing(fault):
        testing.check_editor(BrokenEditor, fault=fault)
    with failing(fault):
        testing.check_family(BrokenFamily, fault=fault)


def test_editor_and_family_that_change_the_users_module():
    module, data = testing.example()
    with failing("untouched"):
        testing.check_editor(BrokenEditor, module, data, victim=module)
    with failing("untouched"):
        testing.check_family(BrokenFamily, backbone=module)


def test_undocumented_setting():
    @attrs.frozen(kw_only=True)
    class Undocumented(toy.Scaled):
        """Has a bare field."""

        extra: int = 0

    with failing("declared"):
        testing.check_explainer(Undocumented)


ADAPTER_FAULTS = {
    "untouched": lambda obj: gw.Model(obj.eval()),
    "output": lambda obj: gw.Model(obj, outputs={"output": gw.Output(kind="probabilities")}),
    "hints": lambda obj: gw.Model(obj, hints=gw.Hints(feature_map="missing")),
    "rows": lambda obj: appended(gw.Model(obj), Centring()),
    "saves": lambda obj: gw.Model(obj, report=Unplottable()),
}


@pytest.mark.parametrize("fault", ADAPTER_FAULTS)
def test_broken_adapter(fault):
    class Adapter:
        @gw.hookimpl
        def glasswork_adapt(self, obj):
            return ADAPTER_FAULTS[fault](obj)

    name = gw.register(Adapter)
    try:
        with failing(fault):
            testing.check_adapter(models.mlp(), torch.randn(8, 6))
    finally:
        gw.unregister(name)
