import io

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import glasswork as gw
from glasswork_gvar.series import read, windows

STEPS = 60
CLEAN = pd.DataFrame(np.random.default_rng(0).normal(size=(STEPS, 2)), columns=["a", "b"])
DAYS = pd.date_range("2024-01-01", periods=STEPS)
MONTHS = pd.date_range("2020-01-01", periods=STEPS, freq="MS")


def through_csv(frame, tail="", **options):
    text = frame.to_csv(**options) + tail
    return pd.read_csv(io.StringIO(text))


SPELLINGS = {
    "date column": CLEAN.assign(when=DAYS),
    "date index": CLEAN.set_index(DAYS),
    "shuffled": CLEAN.assign(when=DAYS).sample(frac=1, random_state=0),
    "newest first": CLEAN.set_index(DAYS)[::-1],
    "iso text": CLEAN.assign(when=DAYS.strftime("%Y-%m-%d")),
    "day first": CLEAN.assign(when=DAYS.strftime("%d/%m/%Y")),
    "month first": CLEAN.assign(when=DAYS.strftime("%m/%d/%Y")),
    "year first": CLEAN.assign(when=DAYS.strftime("%Y/%m/%d")),
    "words": CLEAN.assign(when=DAYS.strftime("%d %b %Y").str.upper()),
    "months, day first": CLEAN.assign(when=MONTHS.strftime("%d.%m.%Y")),
    "months by name": CLEAN.assign(when=MONTHS.strftime("%B %Y")),
    "date objects": CLEAN.assign(when=DAYS.date),
    "dates as digits": CLEAN.assign(Date=DAYS.strftime("%Y%m%d").astype(int)),
    "periods": CLEAN.set_index(MONTHS.to_period("M")),
    "summer time": CLEAN.assign(when=pd.date_range("2024-03-01", periods=STEPS, tz="CET")),
    "durations": CLEAN.assign(since=DAYS - DAYS[0]),
    "seconds": CLEAN.assign(Time=np.arange(STEPS) * 0.1),
    "shuffled years": CLEAN.assign(YEAR=np.arange(STEPS) + 1950).sample(frac=1, random_state=0),
    "shuffled hours": CLEAN.assign(Hours=np.arange(STEPS)).sample(frac=1, random_state=0),
    "visits": CLEAN.assign(visit=np.arange(STEPS) + 1)[::-1],
    "given": gw.Data(CLEAN[::-1], time=np.arange(STEPS)[::-1]),
    "saved with its index": through_csv(CLEAN),
    "empty rows": through_csv(CLEAN.assign(when=DAYS), ",,\n,,\n", index=False),
    "nullable": CLEAN.astype("Float64"),
    "columns in a dict": {"a": CLEAN.a.to_numpy(), "b": CLEAN.b.to_numpy()},
    "numbers as text": CLEAN.map(repr),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_of_one_series_read_alike(spelling):
    series = read(SPELLINGS[spelling])
    assert series.names == ("a", "b")
    np.testing.assert_allclose(series.values, CLEAN)
    np.testing.assert_array_equal(series.depth, np.arange(STEPS))


def test_a_measurement_named_like_a_clock_stays_a_variable():
    assert read(CLEAN.rename(columns={"b": "time"})).names == ("a", "time")


def test_a_models_variable_is_no_clock_where_it_happens_to_rise():
    last = pd.DataFrame({"a": [1.0, 0, 2], "time in range": [60.0, 71, 75]})
    np.testing.assert_array_equal(read(last, gw.Columns.of(last)).values, last)


def test_columns_named_like_positions_are_still_matched_by_name():
    frame = CLEAN.set_axis(["x0", "x1"], axis=1)
    series = read(frame[["x1", "x0"]].assign(other=1), gw.Columns.of(frame))
    assert series.names == ("x0", "x1")
    np.testing.assert_array_equal(series.values, CLEAN)


def test_yes_and_no_are_one_and_zero():
    series = read(CLEAN.assign(ventilated=["Yes", "no", None] * 20))
    assert series.values[:, 2].tolist() == [1, 0] * 20
    assert series.missing == {"ventilated": 20}


def test_layouts_of_runs_read_alike():
    runs = [CLEAN[:30], CLEAN[30:]]
    who, when = np.repeat(["p", "q"], 30), DAYS[:30].append(DAYS[:30])
    mixed = np.argsort(when, kind="stable")
    for layout in (
        runs,
        [runs[0], runs[1][["b", "a"]]],
        dict(zip("pq", runs, strict=True)),
        np.stack(runs),
        torch.tensor(np.stack(runs)),
        gw.Data(CLEAN, subject=who),
        gw.Data(CLEAN.assign(when=when).iloc[mixed], subject=who[mixed]),
        CLEAN.set_index([who, when]),
        CLEAN.set_index([when, who]).sort_index(),
        CLEAN.assign(day=np.arange(STEPS) % 30, id=np.arange(STEPS) // 30).set_index(["day", "id"]),
        gw.Data(CLEAN.assign(patient=who), subject=who),
        gw.Data(CLEAN.assign(number=np.arange(STEPS) // 30), subject=np.arange(STEPS) // 30),
        gw.Data([run[::-1] for run in runs], time=[DAYS[:30][::-1]] * 2),
        gw.Data(np.stack(runs)[:, ::-1], time=np.tile(-np.arange(30), (2, 1))),
        pd.concat([run.reset_index(drop=True) for run in runs]),
    ):
        series = read(layout)
        np.testing.assert_array_equal(series.values, CLEAN)
        np.testing.assert_array_equal(series.depth, np.arange(STEPS) % 30)


@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=6),
    holes=st.sets(st.integers(1, 50), max_size=6),
    lags=st.integers(1, 4),
    backwards=st.booleans(),
)
def test_windows_are_exactly_the_unbroken_stretches(lengths, holes, lags, backwards):
    counts = np.arange(sum(lengths), dtype=float)
    counts[[hole for hole in holes if hole < len(counts)]] = np.nan
    runs = np.split(counts[:, None], np.cumsum(lengths)[:-1])
    spans = [run[t - lags : t + 1, 0] for run in runs for t in range(lags, len(run))]
    expected = [span.tolist() for span in spans if not np.isnan(span).any()]
    series = read(runs).reversed() if backwards else read(runs)
    found = windows(series.values, series.targets(lags, least=0) + 1, lags + 1)[..., 0]
    assert (found[::-1, ::-1] if backwards else found).tolist() == expected


@pytest.mark.parametrize("frame", [CLEAN, CLEAN.set_index(DAYS)], ids=["numbered", "dated"])
def test_dropped_rows_are_a_gap(frame):
    series = read(frame.drop(frame.index[20:23]))
    assert series.depth[19:22].tolist() == [19, 0, 1]
    assert series.notes() == {"gaps": 1}


def changed(row, column, value):
    frame = CLEAN.astype(object if isinstance(value, str) else float)
    frame.loc[row, column] = value
    return frame


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (changed(7, "b", np.inf), "'b' holds inf in row 7"),
        (changed(3, "a", "high"), "'a' holds text, such as 'high' in row 3"),
        (CLEAN.assign(ward="north"), "'ward' holds text"),
        (CLEAN.assign(c=np.nan), "'c' is empty"),
        (CLEAN.assign(when=DAYS[np.arange(STEPS) // 2]), "'when' have duplicates"),
        (CLEAN.assign(time=np.cumsum(np.abs(CLEAN.a))), "'time' are irregular"),
        (CLEAN.assign(when=DAYS.where(np.arange(STEPS) != 4)), "missing in row 4"),
        (CLEAN.assign(when=[*DAYS.strftime("%d/%m/%Y")[1:], "soon"]), "'soon'"),
        (CLEAN.assign(start=DAYS, end=DAYS), "start, end"),
        (CLEAN[:12], "too short"),
        (changed(slice(None, None, 2), "b", np.nan), r"Missing values .* 'b' \(30\)"),
        ([CLEAN, CLEAN.rename(columns={"b": "c"})], "differ in columns: b, c"),
        (CLEAN.set_axis(["a", "a"], axis=1), "repeat: a"),
        (np.zeros((3, 2000)), "limit is 1000"),
        (np.zeros((3, 4, 5, 6)), "must be a table"),
        (np.ones((50, 2)), "constant"),
        (gw.Data(CLEAN, subject=[None] + ["p"] * 59), "subject is missing in row 0"),
        (torch.utils.data.TensorDataset(torch.ones(50, 2)), "not a Dataset"),
    ],
)
def test_bad_series_are_refused_by_name(data, message):
    with pytest.raises(gw.DataError, match=message):
        gw.fit("gvar", data)
