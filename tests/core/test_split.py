import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import glasswork as gw
from tests import models


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(6, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        early = self.first(x)
        hidden = self.middle(early)
        return self.last(hidden + early if hidden.abs().max() > 5 else hidden)


class SideChannel(nn.Module):
    """A layer leaves a value on itself for a later one."""

    class First(nn.Linear):
        def forward(self, x):
            self.memory = x.sum(1, keepdim=True)
            return super().forward(x)

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = self.First(6, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.last(self.middle(self.first(x))) + self.first.memory


class Sorting(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(6, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        order = x[:, 0].argsort()
        early = self.first(x[order])[order.argsort()]
        return self.last(self.middle(early) + early)


CASES = {
    "mlp": (models.mlp, lambda: torch.randn(4, 6)),
    "residual": (lambda: models.Residual(True, True), lambda: torch.randn(4, 3, 6, 6)),
    "siamese": (models.Siamese, lambda: torch.randn(4, 6)),
    "text": (models.Text, models.tokens),
    "branching": (Branching, lambda: torch.randn(4, 6)),
    "side channel": (SideChannel, lambda: torch.randn(4, 6)),
}


def hooked(module, x, address, z):
    """The definition: a plain pass in which a hook replaces the activation."""
    name, _, call = address.partition("#")
    twin, calls = copy.deepcopy(module).eval(), []

    def replace(_, args, output):
        calls.append(1)
        if len(calls) == int(call or 0) + 1:
            return (z.clone(), *output[1:]) if isinstance(output, tuple) else z.clone()

    twin.get_submodule(name).register_forward_hook(replace)
    return twin(**x) if isinstance(x, dict) else twin(x)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("size", [0.3, 20])
def test_head_equals_a_replacing_hook_at_every_layer(case, size):
    module, x = (make() for make in CASES[case])
    model, rows = gw.wrap(module), torch.tensor([3, 1, 1, 0, 3])
    addresses = [call.address for call in model.trace(x)[:-1] if call.address != "places"]
    assert addresses
    for address in addresses:
        body, head = model.split(address)
        state = body(x)[rows]
        z = (state.value + size * torch.randn_like(state.value)).requires_grad_()
        ours, theirs = head(state.replace(z)), hooked(module, gw.tree.take(x, rows), address, z)
        assert_close(ours, theirs, atol=1e-4, rtol=1e-4, msg=address)
        gradients = (torch.autograd.grad(out.square().sum(), z)[0] for out in (ours, theirs))
        assert_close(*gradients, atol=1e-3, rtol=1e-3, msg=address)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=9))
def test_any_choice_of_rows_stays_aligned(rows):
    model, x = gw.wrap(models.Text()), models.tokens()
    body, head = model.split("encoder.layers.0.linear1")
    assert_close(head(body(x)[rows]), model.predict(x)[rows], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("case", "early", "cut"),
    [
        ("residual", "stem", "blocks.1.conv1"),
        ("text", "encoder.layers.0", "encoder.layers.1.linear1"),
    ],
)
def test_head_does_not_run_the_layers_before_the_cut(case, early, cut):
    module, x = (make() for make in CASES[case])
    seen = models.count_rows(module.get_submodule(early))
    body, head = gw.wrap(module).split(cut)
    state = body(x)
    seen.clear()
    head(state)
    assert seen == []


def test_state_carries_only_what_crosses():
    model, x = gw.wrap(models.Residual(True)), torch.randn(2, 3, 6, 6)
    assert model.split("blocks.0")[0](x).alone
    assert len(model.split("blocks.1.conv2")[0](x).carried) == 1


def test_in_place_operations_do_not_corrupt_activations():
    x = torch.randn(3, 3, 6, 6)
    for layer in ("blocks.0.norm", "blocks.0.conv2", "blocks.0"):
        twins = (gw.wrap(models.Residual(flag)).split(layer) for flag in (True, False))
        (body, head), (plain, _) = twins
        state = body(x)
        head(state)
        assert_close(state.value, plain(x).value)


def test_bare_tensor_only_when_nothing_else_crosses():
    model, x = gw.wrap(models.Residual()), torch.randn(2, 3, 6, 6)
    body, head = model.split("blocks.0")
    assert_close(head(body(x).value), model.predict(x))
    body, head = model.split("blocks.0.conv1")
    with pytest.raises(gw.LayerError, match=r"state\.replace"):
        head(body(x).value)


def test_head_of_a_sequential_needs_no_body():
    module, z = models.mlp(), torch.randn(5, 12)
    assert_close(gw.wrap(module).split("0")[1].predict(z), module[1:](z))


@pytest.mark.parametrize("layer", ["embed", "lstm"])
def test_time_major_activations_come_rows_first(layer):
    model, x = gw.wrap(models.Recurrent()), torch.randn(3, 3, 3)
    body, head = model.split(layer)
    state = body(x)
    assert_close(state.value[1], body(x[1:2]).value[0])
    assert_close(head(state[[2, 0]]), model.predict(x)[[2, 0]])


def test_views_folded_into_the_batch_are_unfolded():
    module = models.Calls(models.mlp(), lambda net, x: net(x.flatten(0, 1)).view(len(x), -1))
    model, x = gw.wrap(module), torch.randn(3, 4, 6)
    body, head = model.split("inner.0")
    assert body(x).value.shape == (3, 4, 12)
    assert_close(head(body(x)[[2, 2]]), model.predict(x)[[2, 2]])


def test_sorted_rows_take_the_plain_pass_or_are_refused():
    model, x = gw.wrap(Sorting()), torch.randn(5, 6)
    body, head = model.split("middle")
    assert_close(head(body(x)[[4, 0, 2]]), model.predict(x)[[4, 0, 2]])
    with pytest.raises(gw.LayerError, match="another order"):
        model.split("first")[0](x)


def test_addresses_are_checked():
    model, x = gw.wrap(models.Siamese()), torch.randn(2, 6)
    with pytest.raises(gw.LayerError, match="'encoder#0' to 'encoder#1'"):
        model.split("encoder")[0](x)
    with pytest.raises(gw.LayerError, match="did not run"):
        model.split("encoder#2")[0](x)
    with pytest.raises(gw.LayerError, match="Did you mean 'classify'"):
        model.split("clasify")
    with pytest.raises(gw.LayerError, match="cannot be divided"):
        gw.wrap(models.Text()).split("places")[0](models.tokens())


def test_a_state_belongs_to_its_cut():
    model, x = gw.wrap(models.mlp()), torch.randn(2, 6)
    state = model.split("0")[0](x)
    with pytest.raises(gw.LayerError, match="was cut at '0'"):
        model.split("1")[1](state)
    with pytest.raises(gw.DataError, match="replacement"):
        state.replace(torch.zeros(2, 5))


def test_halves_are_models_that_split_and_save(tmp_path):
    module, x = models.Residual(), torch.randn(2, 3, 6, 6)
    model = gw.wrap(module)
    body, head = model.split("blocks.0.conv1")
    middle, tail = head.split("blocks.1.conv1")
    assert_close(tail(middle(body(x))), model.predict(x))
    first, second = body.split("stem")
    assert_close(second(first(x)), body.predict(x))
    gw.save(body, tmp_path / "body.glass")
    assert_close(gw.load(tmp_path / "body.glass", base=module).predict(x), body.predict(x))


def test_gradients_reach_the_input_through_both_halves():
    module, x = models.Residual(True).eval(), torch.randn(2, 3, 6, 6, requires_grad=True)
    body, head = gw.wrap(module).split("blocks.1.conv1")
    assert_close(*(torch.autograd.grad(out.sum(), x) for out in (head(body(x)), module(x))))


def test_a_model_that_takes_one_row_at_a_time_splits():
    def one(net, x):
        assert len(x) == 1
        return net(x)

    model, x = gw.wrap(models.Calls(models.mlp(), one)), torch.randn(3, 6)
    body, head = model.split("inner.0")
    assert_close(head(body(x)), model.predict(x))


def test_graph_follows_skip_paths():
    graph = gw.wrap(models.Residual(True, True)).graph(torch.randn(1, 3, 6, 6))
    assert set(graph.predecessors("blocks.0.relu#1")) == {"stem", "blocks.0.conv2"}
    assert list(graph.predecessors("output")) == ["classify"]
    assert graph.nodes["stem"] == {"type": "Conv2d", "shape": (1, 4, 6, 6)}


def test_tap_reads_several_layers_in_one_pass():
    model, x = gw.wrap(models.Residual(True, True)), torch.randn(2, 3, 6, 6)
    outputs, kept = model.tap(x, ["blocks.0.norm", "blocks.1.relu#1"], lambda _, z: z.clone())
    assert_close(outputs["output"], model.predict(x))
    assert_close(kept, {layer: model.split(layer)[0].predict(x) for layer in kept})
    with pytest.raises(gw.LayerError, match="runs 2 times"):
        model.tap(x, ["blocks.1.relu"], lambda _, z: z)
