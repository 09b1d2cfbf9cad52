import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import filelock
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import glasswork as gw
from glasswork import _shards, kit
from glasswork.testing import assert_same

ROWS = 200


class Stream(IterableDataset):
    def __init__(self, x, stop=None):
        self.x, self.stop, self.read = x, stop, 0

    def __iter__(self):
        for row, value in enumerate(self.x):
            if row == self.stop:
                raise KeyboardInterrupt
            self.read += 1
            yield value


def loader(x, stop=None):
    return DataLoader(Stream(x, stop), 10)


@pytest.fixture
def case(monkeypatch):
    monkeypatch.setattr(_shards, "_SHARD_BYTES", 1000)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    return net, torch.randn(ROWS, 4)


def counted(net):
    rows = []
    net.register_forward_pre_hook(lambda _, args: rows.extend(args[0].tolist()))
    return rows


def test_shards_hold_what_explain_gives(case, tmp_path):
    net, x = case
    shuffled = DataLoader(TensorDataset(x), 16, shuffle=True)
    shards = gw.explain_into(tmp_path / "run", "integrated_gradients", net, shuffled)
    whole = gw.explain("integrated_gradients", net, x)
    assert (shards.rows, shards.complete) == (ROWS, True)
    assert_same(whole.values, torch.cat([part.values for part in shards]))
    assert next(iter(shards)).provenance.method == "integrated_gradients"


def test_rows_are_taken_across_shards_in_the_order_asked(case, tmp_path):
    net, x = case
    shards, some = gw.explain_into(tmp_path, "saliency", net, loader(x)), [199, 3, 77, 3]
    assert len(list(shards)) > 3
    assert_same(gw.explain("saliency", net, x[some]).values, shards.take(some).values)
    assert shards.take(some).ids.tolist() == some
    with pytest.raises(gw.DataError, match=r"no rows \[200\]"):
        shards.take([0, 200])


def test_a_stopped_run_keeps_each_batch_and_explains_none_twice(case, tmp_path):
    net, x = case
    seen = counted(net)
    with pytest.raises(KeyboardInterrupt):
        gw.explain_into(tmp_path, "saliency", net, loader(x, stop=75))
    stopped = gw.Shards(tmp_path)
    assert (stopped.rows, stopped.complete) == (70, False)
    with pytest.raises(gw.FileError, match="unfinished"):
        stopped.summary()
    assert stopped.summary(partial=True).table["count"].eq(70).all()
    seen.clear()
    shards = gw.explain_into(tmp_path, "saliency", net, loader(x))
    assert {*map(tuple, seen)} == {*map(tuple, x[70:].tolist())}
    assert np.concatenate([part.ids for part in shards]).tolist() == list(range(ROWS))


def test_a_deleted_shard_alone_is_made_again(case, tmp_path):
    net, x = case
    seen = counted(net)
    before = [part.values for part in gw.explain_into(tmp_path, "saliency", net, loader(x))]
    sorted(tmp_path.glob("0*"))[1].unlink()
    assert not gw.Shards(tmp_path).complete
    seen.clear()
    after = [part.values for part in gw.explain_into(tmp_path, "saliency", net, loader(x))]
    assert torch.equal(torch.cat(before), torch.cat(after))
    assert len({*map(tuple, seen)}) == len(before[1])


KILLED = """
import os, signal, sys, torch, glasswork as gw
from glasswork import _shards
_shards._SHARD_BYTES = 1000
net, x = gw.load(sys.argv[1])
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from x[:125]
        os.kill(os.getpid(), signal.SIGKILL)
gw.explain_into(sys.argv[2], "smoothgrad", net, torch.utils.data.DataLoader(Stream(), 10), seed=3)
"""


@pytest.mark.skipif(os.name != "posix", reason="sends SIGKILL")
def test_a_killed_run_resumes_in_another_process(case, tmp_path):
    net, x = case
    gw.save([gw.wrap(net), x], tmp_path / "case.glass")
    command = [sys.executable, "-c", KILLED, tmp_path / "case.glass", tmp_path / "run"]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert 0 < gw.Shards(tmp_path / "run").rows <= 120
    (tmp_path / "run" / ".0123.draft").write_bytes(b"half a shard")
    shards = gw.explain_into(tmp_path / "run", "smoothgrad", net, loader(x), seed=3)
    whole = gw.explain("smoothgrad", net, loader(x), seed=3)
    assert_same(whole.values, shards.take(range(ROWS)).values)
    assert not list((tmp_path / "run").glob("*.draft"))


def test_other_work_is_refused_and_the_folder_left_as_it_was(case, tmp_path):
    net, x = case
    baseline, changed = torch.zeros(4), x.clone()
    changed[131, 2] += 1

    def run(method="integrated_gradients", net=net, x=x, baseline=baseline):
        return gw.explain_into(tmp_path, method, net, loader(x), baseline=baseline)

    run()
    before = {file: file.read_bytes() for file in tmp_path.glob("*.glass")}
    other = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    for change, message in [
        ({"method": "occlusion"}, "other method"),
        ({"baseline": baseline + 1}, "other settings"),
        ({"net": other}, "other model"),
        ({"net": gw.wrap(net, kind="values")}, "other model"),
        ({"x": changed}, "are not those"),
        ({"x": x[:150]}, "are not those"),
        ({"x": x.flip(0)}, "are not those"),
    ]:
        with pytest.raises(gw.GlassworkError, match=message):
            run(**change)
    assert before == {file: file.read_bytes() for file in tmp_path.glob("*.glass")}


def test_folders_and_methods_that_do_not_suit_are_refused(case, tmp_path):
    net, x = case
    with pytest.raises(gw.SettingsError, match="one result for all rows"):
        gw.explain_into(tmp_path, "fairness", net, x)
    with pytest.raises(gw.FileError, match="Cannot write"):
        gw.explain_into(tmp_path / "no" / "parent", "saliency", net, x)
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(gw.FileError, match="Another run"):
        gw.explain_into(tmp_path, "saliency", net, x)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(gw.FileError, match="holds other files"):
        gw.explain_into(tmp_path, "saliency", net, x)
    with pytest.raises(gw.FileError, match="not a folder that"):
        gw.Shards(tmp_path)


def test_a_run_that_failed_before_any_row_does_not_claim_its_folder(case, tmp_path):
    net, x = case
    with pytest.raises(gw.GlassworkError):
        gw.explain_into(tmp_path, "saliency", net, x, target=7)
    assert gw.explain_into(tmp_path, "saliency", net, x, target=2).complete


def test_a_standard_pool_is_not_given_the_whole_stream_at_once(case):
    net, x = case
    stream, ahead = Stream(x.repeat(20, 1)), []
    net.register_forward_pre_hook(lambda *_: ahead.append(stream.read))
    with ThreadPoolExecutor(1) as pool:
        gw.explain("saliency", net, DataLoader(stream, 2), executor=pool)
    assert ahead[0] <= 2 * (2 * os.cpu_count() + 2)


def test_the_summary_equals_that_of_the_whole_table(case, tmp_path):
    net, x = case
    model = gw.wrap(net, reference=pd.DataFrame(x.numpy(), columns=list("abcd")))
    summary = gw.explain_into(tmp_path / "run", "integrated_gradients", model, loader(x)).summary()
    whole = gw.explain("integrated_gradients", model, x)
    frame = whole.to_frame().astype(float)
    expected = frame.agg(["count", "mean", lambda c: c.abs().mean(), "std", "min", "max"]).T
    np.testing.assert_allclose(summary.table, expected, atol=1e-5)
    assert list(summary.table.index) == list("abcd")
    assert any(name.endswith("_max") for name in summary.diagnostics)
    gw.save(summary, tmp_path / "summary.glass")
    pd.testing.assert_frame_equal(gw.load(tmp_path / "summary.glass").table, summary.table)
    assert "could not be shown" not in summary._repr_html_()


def test_several_targets_and_images_are_summarised(case, tmp_path):
    net, x = case
    several = gw.explain_into(tmp_path / "a", "saliency", net, loader(x), targets=[0, 2]).summary()
    second = gw.explain("saliency", net, x, target=2).values.mean(0)
    np.testing.assert_allclose(several.table["mean"].iloc[4:], second, atol=1e-5)
    images = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(24, 2))
    summary = gw.explain_into(tmp_path / "b", "saliency", images, loader(torch.randn(30, 1, 5, 6)))
    assert summary.summary().plot().axes[0].images[0].get_array().shape == (5, 6)


words = st.lists(st.tuples(st.sampled_from("abcde"), st.floats(-9, 9)), min_size=1, max_size=6)


@given(st.lists(words, min_size=1, max_size=5))
def test_tokens_are_summarised_by_token_however_the_rows_are_cut(texts):
    parts = [
        kit.Attribution(
            values=torch.tensor([[1e6 + value for _, value in text]], dtype=torch.float64),
            tokens=[[token for token, _ in text]],
            dims=("row", "token"),
        )
        for text in texts
    ]
    table = _shards.summarise(parts).table.sort_index()
    scores = pd.concat(part.to_frame() for part in parts).groupby("token")["value"]
    expected = scores.agg(["count", "mean", "std", "min", "max"])
    np.testing.assert_allclose(table[expected.columns], expected, atol=1e-6)
