import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import glasswork as gw
from glasswork.kit import Label

NAN = float("nan")


@pytest.mark.parametrize(
    "values",
    [
        [1, 0, NAN, 1],
        [True, False, None, True],
        torch.tensor([[1.0], [0.0], [NAN], [1.0]]),
        pd.array([True, False, pd.NA, True]),
        ["Yes", " no", "", "YES"],
        ["1", "0", "NA", "1.0"],
        [1, -1, NAN, 1],
        pd.Series(["appendicitis", "no appendicitis", None, "Appendicitis"]),
        pd.Categorical(["present", "absent", None, "present"], ["present", "absent"]),
    ],
)
def test_clear_binary_labels_agree(values):
    label = Label.of(values)
    assert label.kind == "binary"
    np.testing.assert_array_equal(label.encode(values), [1, 0, NAN, 1])
    np.testing.assert_array_equal(label.encode([True, False]), [1, 0])


@pytest.mark.parametrize("values", [["dead", "alive"], [2, 1]])
def test_an_unclear_positive_class_is_never_guessed(values):
    assert Label.of(values).kind == "categorical"
    with pytest.raises(gw.DataError, match="positive="):
        Label.of(values, kind="binary")
    assert Label.of(values, positive=values[0]).encode(values).tolist() == [1, 0]
    assert Label.of(values, positive=values[1]).encode(values).tolist() == [0, 1]
    with pytest.raises(gw.SettingsError, match="Unknown class"):
        Label.of(values, positive="other")


@pytest.mark.parametrize(
    ("values", "kind", "levels"),
    [
        ([0, 0], "binary", (0, 1)),
        ([True], "binary", (False, True)),
        (["no"], "binary", ("no", "yes")),
        (["intact"], "categorical", ("intact",)),
        ([-1, 0, 1], "categorical", (-1, 0, 1)),
        (np.arange(50), "categorical", tuple(range(50))),
        (np.arange(20, 70), "continuous", ()),
        ([0.5, 1.0], "continuous", ()),
        (pd.Categorical(["low", "high"], ["low", "high"]), "categorical", ("low", "high")),
    ],
)
def test_kinds(values, kind, levels):
    label = Label.of(values)
    assert (label.kind, label.levels) == (kind, levels)


@given(st.lists(st.sampled_from(["a", "B", "c d", "7"]), min_size=1))
def test_codes_point_at_their_levels_whatever_the_case(values):
    label = Label.of(values)
    codes = label.encode([f" {value.swapcase()}" for value in values])
    assert [label.classes[int(code)] for code in codes] == values


def test_bad_values_are_named():
    with pytest.raises(gw.DataError, match="fever is 'maybe' in row 1"):
        Label.of(["yes", "no"], "fever").encode(["no", "maybe"])
    with pytest.raises(gw.DataError, match="inf in row 1"):
        Label.of([0.5, np.inf])
    with pytest.raises(gw.DataError, match="every row is missing"):
        Label.of([None, NAN])
    with pytest.raises(gw.DataError, match="mixes numbers with text: '<5'"):
        Label.of([*map(str, range(20)), "<5"])
    with pytest.raises(gw.DataError, match="classes or measurements"):
        Label.of([*range(20), NAN])
    with pytest.raises(gw.DataError, match="one value a row"):
        Label.of(np.eye(3))


def test_a_models_classes_set_the_coding():
    named = gw.wrap(nn.Linear(2, 3), classes=["dog", "cat", "eel"])
    assert Label.for_model(["Cat"], named, 3).encode(["Cat", "dog"]).tolist() == [1, 0]
    assert Label.for_model([2], named, 3).encode([2, 0]).tolist() == [2, 0]
    with pytest.raises(gw.DataError, match="'cow' in row 0"):
        Label.for_model(["cow"], named, 3)
    with pytest.raises(gw.DataError, match="classes="):
        Label.for_model(["cow"], gw.wrap(nn.Linear(2, 3)), 3)
    assert Label.for_model(["yes", "no"], gw.wrap(nn.Linear(2, 1)), 1).levels == ("no", "yes")
    assert Label.for_model([1, 2], gw.wrap(nn.Linear(2, 1), kind="values"), 1).kind == "continuous"
