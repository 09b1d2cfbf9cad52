import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

import glasswork as gw
from glasswork import kit

DATASET = TensorDataset(torch.arange(20.0)[:, None], torch.arange(20) % 2, torch.arange(20) // 4)
FIELDS = ("x", "y", "subject")


class Counting(IterableDataset):
    def __iter__(self):
        return ((torch.tensor([float(i)]), i % 2) for i in range(10))


@given(
    st.lists(st.integers(0, 9), min_size=2).filter(lambda s: len(set(s)) > 1),
    st.floats(0, 1),
    st.integers(0, 99),
)
def test_hold_out_partitions_rows_and_keeps_subjects_together(subjects, fraction, seed):
    data = gw.Data(np.arange(len(subjects)), subject=[f"patient {s}" for s in subjects])
    train, held = data.hold_out(fraction, seed=seed)
    assert sorted([*train.x, *held.x]) == list(range(len(subjects)))
    assert not set(train.subject) & set(held.subject)
    assert held.ids.tolist() == held.x.tolist()


@given(st.integers(1, 30), st.integers(1, 12))
def test_batches_cover_the_rows_in_order(rows, size):
    frame = pd.DataFrame({"a": range(rows)}, index=[f"r{i}" for i in range(rows)])
    batches = list(gw.Data(frame, y=list(range(rows))).batches(size))
    assert [i for batch in batches for i in batch.ids] == list(frame.index)
    assert all(b.part_of(list(range(rows)), "target") == b.y and len(b) <= size for b in batches)


def test_hold_out_stratifies_and_prefers_given_rows():
    y = np.array([1] * 10 + [0] * 90)
    assert gw.Data(y, y=y).hold_out(0.2, stratify=y)[1].y.sum() == 2
    given = gw.Data(np.zeros(3))
    assert gw.Data(y, validation=given).hold_out()[1] is given


def test_a_loader_gives_only_its_own_rows_with_their_ids():
    loader = DataLoader(DATASET, 3, sampler=SubsetRandomSampler([17, 2, 9, 3, 16]))
    data = gw.Data(loader, fields=FIELDS)
    assert data.get("ids").tolist() == [2, 3, 9, 16, 17]
    train, held = data.hold_out(0.4)
    assert sorted([*train.get("ids"), *held.get("ids")]) == [2, 3, 9, 16, 17]
    assert not set(train.get("subject").tolist()) & set(held.get("subject").tolist())


def test_a_loader_that_can_only_be_read_through():
    data = gw.Data(DataLoader(Counting(), 4))
    assert (data.size, len(data), data.get("y").sum()) == (None, 10, 5)
    with pytest.raises(gw.DataError, match="validation="):
        data.hold_out()


def test_dict_items_are_named_by_their_keys():
    items = [{"input_ids": torch.tensor([i]), "labels": i} for i in range(4)]
    batch = next(gw.Data(DataLoader(items, 4)).batches(4))
    assert (list(batch.x), batch.y.tolist()) == (["input_ids"], [0, 1, 2, 3])


def test_arrays_may_stand_beside_a_dataset():
    data = gw.Data(DATASET, fields=("x", None, None), time=np.arange(20)).take([5, 1])
    assert all(batch.x.item() == batch.time.item() for batch in data.batches(1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gw.Data(np.zeros(3), y=[1, 2]), "3 rows, but y has 2"),
        (lambda: gw.Data(DataLoader(DATASET), y=np.zeros(20)), "may shuffle"),
        (lambda: gw.Data(DATASET, fields=("x", "subjct")), "Did you mean 'subject'"),
        (lambda: next(gw.Data(DATASET).batches(2)), "3 items a row"),
        (lambda: gw.Data({"a": np.zeros(2), "b": np.zeros(3)}), "differ"),
        (lambda: gw.Data(np.zeros(3)).get("event"), "event="),
        (lambda: gw.Data(pd.DataFrame({"a": [1, 2]}), y=pd.Series([0, 1], [1, 0])), "order"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(gw.DataError, match=message):
        make()


@given(
    st.lists(
        st.tuples(st.sampled_from(["a", "$b$", None]), st.integers(-9, 9) | st.none()), min_size=1
    )
)
def test_columns_round_trip(rows):
    frame = pd.DataFrame(rows, columns=["level", "number"])
    columns = gw.Columns.of(frame)
    back = columns.decode(columns.encode(frame))
    assert back.astype(object).where(back.notna(), None).to_numpy().tolist() == [
        list(r) for r in rows
    ]


def test_levels_are_found_without_case_and_padding_where_that_is_unambiguous():
    columns = gw.Columns(("sex", "allele"), {"sex": ("female", "male"), "allele": ("AA", "aa")})
    frame = pd.DataFrame({"sex": ["Male ", None, "female"], "allele": ["aa", "AA", "aa"]})
    assert columns.encode(frame).nan_to_num(-1).tolist() == [[1, 1], [-1, 0], [0, 1]]
    with pytest.raises(gw.DataError, match="'Aa' in row 1; the model knows only 'AA', 'aa'"):
        columns.encode(frame.assign(allele=["aa", "Aa", "aa"]))


def test_a_name_for_values_and_a_series_for_a_row_are_explained():
    frame = pd.DataFrame({"age": [40, 50], "sex": ["f", "m"]})
    with pytest.raises(gw.DataError, match=r"such as frame\['sex'\]"):
        gw.Data(frame, protected="sex")
    with pytest.raises(gw.DataError, match=r"iloc\[\[i\]\]"):
        gw.wrap(torch.nn.Linear(2, 1)).predict(frame.iloc[0])


def test_a_subject_is_the_same_however_it_is_typed():
    data = gw.Data(torch.zeros(6, 1), subject=pd.Series(["P1", "p1 ", "P2", 7, 7.0, "7"]))
    with pytest.warns(UserWarning, match=r"so 'p1 ' is 'P1'\. "):
        assert data.subjects().tolist() == [1, 1, 2, 0, 0, 0]
    assert kit.subject_keys(data)[3:4] == kit.subject_keys(gw.Data([[0]], subject=[7.0]))


def test_subjects_of_a_category_differ_by_letter_case():
    subject = pd.Series(["aB3", "Ab3", "aB3"], dtype="category")
    assert gw.Data(torch.zeros(3, 1), subject=subject).subjects().tolist() == [1, 0, 1]


@given(st.lists(st.text("abAB_", min_size=1), min_size=1, unique_by=str.lower), st.integers(1, 2))
def test_subjects_keep_the_order_on_which_a_seeds_split_depends(names, columns):
    subject = np.array([names[::-1], names][:columns]).T
    expected = np.unique(subject, axis=0, return_inverse=True)[1].ravel()
    assert (gw.Data(torch.zeros(len(names), 1), subject=subject).subjects() == expected).all()


def test_wrong_selections_of_rows_are_refused():
    data = gw.Data(torch.zeros(6, 1))
    with pytest.raises(gw.SettingsError, match="between 0 and 1, not 30"):
        data.hold_out(30)
    with pytest.raises(gw.DataError, match="each of the 6 rows"):
        data.hold_out(stratify="y")
    with pytest.raises(gw.DataError, match="have no 6"):
        data.take([0, 6])
    frame = pd.DataFrame({"age": [40.0, 50], "crp": [1.0, 2]})
    with pytest.raises(gw.DataError, match=r"iloc\[\[i\]\]"):
        gw.wrap(torch.nn.Linear(2, 1), reference=gw.Data(frame)).predict(frame.iloc[0])


def test_blank_cells_and_empty_columns_are_missing():
    frame = pd.DataFrame({"sex": ["f", "m"], "note": [None, None]})
    model = gw.wrap(torch.nn.Identity(), reference=frame)
    assert model.predict(frame.assign(sex=[" ", ""])).isnan().all()
