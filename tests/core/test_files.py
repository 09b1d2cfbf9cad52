import datetime as dt
import functools
import json
import operator
import subprocess
import sys
import types

import attrs
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import glasswork as gw
from glasswork._files import _checksum
from glasswork.testing import assert_same, untouched
from tests import models

PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.dates(),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "saved.glass"


def reloaded(value, path, **options):
    gw.save(value, path)
    return gw.load(path, **options)


def forge(path, root, version="1", tensors=()):
    text = torch.tensor(list(json.dumps(root).encode()), dtype=torch.uint8)
    tensors = dict(tensors, json=text)
    safetensors.torch.save_file(tensors, path, {"glasswork": version, "sha256": _checksum(tensors)})


@given(PLAIN)
def test_plain_values_round_trip(path, value):
    assert repr(reloaded(value, path)) == repr(value)


def test_arrays_frames_and_graphs_round_trip(path):
    days = pd.DatetimeIndex(["2020-01-01", "2020-03-05"], name="day")
    frame = pd.DataFrame(
        {"n": [1, 2], "text": ["a", None], "level": pd.Categorical(["x", "y"])}, days
    )
    pd.testing.assert_frame_equal(reloaded(frame, path), frame)
    stacked = frame.set_index("n", append=True)
    pd.testing.assert_frame_equal(reloaded(stacked, path), stacked)
    for array in (
        np.eye(2),
        np.array(["a", "bc"]),
        np.array([1, "a", dt.date.min]),
        days.to_numpy(),
    ):
        np.testing.assert_array_equal(reloaded(array, path), array, strict=True)
    graph = nx.DiGraph([("a", "b", {"sign": -1})])
    assert nx.utils.graphs_equal(reloaded(graph, path), graph)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_torchs_own_layers_need_no_base(path, dtype):
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    module = nn.Sequential(nn.BatchNorm1d(4), layer, layer, nn.LSTM(6, 3, batch_first=True))
    model, x = gw.wrap(module.to(dtype), classes=list("abc")), torch.randn(2, 4, 6)
    loaded = reloaded(model, path)
    assert_close(loaded.predict(x), model.predict(x))
    assert loaded.module[1] is loaded.module[2]
    assert loaded.classes == ("a", "b", "c")


def test_users_code_comes_from_a_base_that_is_not_changed(path):
    module, base, x = models.Recurrent(), models.Recurrent(), torch.randn(2, 4, 3)
    with untouched(base):
        assert_close(reloaded(module, path, base=base).predict(x), gw.wrap(module).predict(x))
    with pytest.raises(gw.FileError, match=r"weights of a Recurrent.*base="):
        gw.load(path)
    with pytest.raises(gw.FileError, match="needs a Recurrent, but was given Siamese"):
        gw.load(path, base=models.Siamese())
    base.classify = nn.Linear(5, 7)
    with pytest.raises(gw.FileError, match=r"classify\.bias is \(7,\)"):
        gw.load(path, base=base)


def test_a_base_with_other_activations_is_refused(path):
    base = models.Siamese()
    base.encoder[1] = nn.Tanh()
    with pytest.raises(gw.FileError, match="Tanh"):
        reloaded(models.Siamese(), path, base=base)


def test_preprocessing_code_comes_from_a_wrapped_base(path):
    model, x = gw.wrap(models.mlp(), preprocess=lambda x: x / 3), torch.randn(2, 6)
    assert_close(reloaded(model, path, base=model).predict(x), model.predict(x))
    with pytest.raises(gw.FileError, match="preprocess="):
        gw.load(path, base=model.module)


@gw.saveable("toy.shift")
@attrs.frozen
class Shift:
    by: float

    def __call__(self, layer, args, output):
        return output + self.by


@pytest.mark.parametrize("make", [models.mlp, models.Siamese])
def test_a_plugins_hooks_are_saved_once(path, make):
    module, x = make(), torch.randn(2, 6)
    list(module.modules())[-1].register_forward_hook(Shift(3))
    for base in (make(), module):
        assert_close(reloaded(module, path, base=base).predict(x), module(x))


def test_only_an_outputs_function_comes_from_the_base(path):
    base, x = gw.wrap(models.mlp(), outputs=lambda out: out[:, :2]), torch.randn(2, 6)
    model = base.replace(outputs={**base.outputs, "all": gw.Output()})
    loaded = reloaded(model, path, base=base)
    assert [loaded.output(name).predict(x).shape[1] for name in loaded.outputs] == [2, 3]


def test_loads_in_a_new_process(path, toy_plugin):
    module, x = models.mlp(), torch.ones(1, 6)
    gw.save(gw.wrap(module), path)
    gw.save(gw.edit("negate", module, x), other := path.with_name("toy.glass"))
    code = (
        "import sys, torch, glasswork as gw; print(gw.load(sys.argv[1]).predict(torch.ones(1, 6))"
        ".tolist()); gw.load(sys.argv[2])"
    )
    done = subprocess.run([sys.executable, "-c", code, path, other], capture_output=True, text=True)
    assert_close(torch.tensor(json.loads(done.stdout)), module(x))
    assert "needs the plugin 'toy'" in done.stderr


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255), st.booleans())
def test_a_damaged_file_is_refused_or_unchanged(path, where, flip, truncate):
    value = {"weights": torch.arange(40.0), "name": "ward"}
    gw.save(value, path)
    content = bytearray(path.read_bytes())
    position = int(where * len(content))
    content[position] ^= flip
    path.write_bytes(content[:position] if truncate else content)
    try:
        loaded = gw.load(path)
    except gw.FileError:
        return
    assert_same(value, loaded)


@pytest.mark.parametrize(
    "root",
    [
        {"is": "object", "class": "subprocess.Popen", "fields": {"args": "true"}},
        {
            "is": "object",
            "class": "torch.nn.Linear",
            "fields": {"in_features": 1, "out_features": 1},
        },
        {"is": "activation", "name": "eval"},
        {"is": "from base", "field": "__class__", "output": None},
    ],
)
def test_a_file_cannot_name_code(path, root):
    forge(path, root)
    with pytest.raises(gw.FileError):
        gw.load(path, base=models.mlp())


def test_an_oversized_file_is_refused_unread(path, monkeypatch):
    gw.save({"weights": torch.zeros(10_000)}, path)
    gw.save(["text"] * 1000, wordy := path.with_name("wordy.glass"))
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(total=30_000))
    monkeypatch.setattr("glasswork._files._checksum", pytest.fail)
    for file in (path, wordy):
        with pytest.raises(gw.FileError, match="too large"):
            gw.load(file)


KEYS = ["is", "items", "key", "class", "fields", "dtype", "shape", "text", "number", "members"]
WORDS = [
    "tensor",
    "tuple",
    "dict",
    "array",
    "frame",
    "graph",
    "object",
    "module",
    "weights",
    "json",
]
WORDS += ["same module", "glasswork.model", "torch.nn.Linear", "<f4", "|O"]
nodes = st.recursive(
    st.none() | st.integers() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
)


@settings(max_examples=150)
@given(st.data(), nodes)
def test_a_rewritten_description_loads_or_is_refused(path, data, stranger):
    gw.save([gw.wrap(models.mlp()), pd.DataFrame({"a": ["x"]})], path)
    root = json.loads(safetensors.torch.load_file(path)["json"].numpy().tobytes())
    place = data.draw(st.sampled_from([keys for keys, _ in gw.tree.items(root)]))
    *outer, last = place[: data.draw(st.integers(1, len(place)))]
    functools.reduce(operator.getitem, outer, root)[last] = stranger
    forge(path, root, tensors=safetensors.torch.load(path.read_bytes()))
    try:
        loaded = gw.load(path)
    except gw.GlassworkError as error:
        loaded = [error, error]
    assert len(loaded) == 2


def test_other_files_are_refused_by_name(path):
    forge(path, None, version="2")
    with pytest.raises(gw.FileError, match="Upgrade Glasswork"):
        gw.load(path)
    torch.save({}, path)
    with pytest.raises(gw.FileError, match="not a Glasswork file"):
        gw.load(path)
    with pytest.raises(gw.FileError, match="Cannot read"):
        gw.load(path.with_name("missing"))


def test_a_new_file_has_the_usual_permissions_and_a_replaced_one_keeps_its_own(tmp_path):
    (usual := tmp_path / "usual").touch()
    gw.save([1], path := tmp_path / "saved.glass")
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o600)
    kept = path.stat().st_mode
    gw.save([2], path)
    assert path.stat().st_mode == kept


def test_a_failed_save_keeps_the_earlier_file(tmp_path, monkeypatch):
    def interrupted(tensors, draft, header):
        draft.write_bytes(b"half")
        raise KeyboardInterrupt

    gw.save([1], path := tmp_path / "kept.glass")
    with pytest.raises(gw.FileError, match="Cannot save a function"):
        gw.save([lambda: 0], path)
    with pytest.raises(gw.FileError, match="no folder"):
        gw.save([1], tmp_path / "missing" / "file")
    monkeypatch.setattr(safetensors.torch, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        gw.save([2], path)
    assert (gw.load(path), list(tmp_path.iterdir())) == ([1], [path])
