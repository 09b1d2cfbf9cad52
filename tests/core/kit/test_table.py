"""Tables as clinicians bring them, through the encoder of fitted models."""

import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import glasswork as gw
from glasswork import kit

TRAIN = pd.DataFrame({"age": range(40), "sex": ["female", "male"] * 20, "site": ["s1", "s2"] * 20})


def fitted():
    table = kit.TableEncoder.fit(TRAIN)
    module = nn.Sequential(table, nn.Linear(table.width, 1))
    return gw.Model(module, columns=table.columns, hints=table.hints("0"))


@pytest.mark.parametrize(("column", "level"), [("sex", "diverse"), ("site", "s11")])
def test_a_rare_new_level_is_read_as_missing_and_named(column, level, tmp_path):
    gw.save(fitted(), tmp_path / "model.glass")
    test, blank = TRAIN.copy(), TRAIN.copy()
    test.loc[3, column], blank.loc[3, column] = level, None
    for rows in (slice(None), slice(3, 4)):
        model = gw.load(tmp_path / "model.glass")
        with pytest.warns(UserWarning, match=f"no {level!r} in column {column!r}"):
            assert_close(model.predict(test[rows]), model.predict(blank[rows]))


def test_a_new_level_is_named_once_for_all_batches():
    model, test = fitted(), pd.concat([TRAIN] * 3, ignore_index=True)
    test.loc[::20, "sex"] = "diverse"
    with pytest.warns(UserWarning, match="no 'diverse'") as caught:
        assert len(list(model.batches(test, 20))) == 6
    assert len(caught) == 1


def test_among_many_levels_a_new_one_may_resemble_another():
    codes = [f"Possession of {a}{b}ine" for a in "abcdefgh" for b in "abcdefgh"]
    columns = kit.TableEncoder.columns_of(pd.DataFrame({"charge": codes[2:]}))
    with pytest.warns(UserWarning, match="no 'Possession of aaine', 'Possession of abine' in"):
        assert columns.encode(pd.DataFrame({"charge": codes})).isnan().sum() == 2


def test_a_recoding_into_many_rare_levels_is_refused():
    with pytest.raises(gw.DataError, match="Spell it as in the training rows"):
        fitted().prepare(TRAIN.assign(site=[f"hospital {n}" for n in range(40)]))


@pytest.mark.parametrize("cells", [["F"], ["femal"], ["fmale"], [1], ["male", *["woman"] * 4]])
def test_another_spelling_or_coding_is_refused(cells):
    with pytest.raises(gw.DataError, match="Spell it as in the training rows"):
        fitted().predict(TRAIN[: len(cells)].assign(sex=cells))


def test_a_users_own_model_is_not_given_a_gap_for_a_new_level():
    own = gw.wrap(nn.Linear(3, 1), reference=TRAIN)
    for model in (own, fitted() - own, own - fitted()):
        with pytest.raises(gw.DataError, match="a reference= that holds it"):
            model.predict(TRAIN[:1].assign(sex="diverse"))


@pytest.mark.parametrize(
    ("cells", "fault"),
    [([*range(39), "<1"], "mixes numbers with '<1'"), ([f"{i},5" for i in range(40)], "as text")],
)
def test_measurements_do_not_become_categories(cells, fault):
    with pytest.raises(gw.DataError, match=f"'crp' .*{fault}"):
        kit.TableEncoder.fit(TRAIN.assign(crp=cells))
    for codes in (pd.Categorical(cells), [f"{i:03}" for i in range(40)]):
        assert len(kit.TableEncoder.fit(TRAIN.assign(crp=codes)).columns.levels["crp"]) == 40


@pytest.mark.parametrize("rows", [200, 200_000])
def test_an_outcome_is_found_in_another_unit_or_coding(rows):
    days, dead = 5000 * torch.rand(rows), (torch.rand(rows) < 0.3).float()
    outcomes, columns = {"time": days, "event": dead}, gw.Columns(("constant", "other"))

    def check(column):
        kit.check_table(torch.stack([torch.full((rows,), 0.1), column], 1), columns, outcomes)

    check(days + 100 * torch.randn(rows))
    for name, column in {"time": (days / 30.4).round(decimals=1), "event": dead + 1}.items():
        with pytest.raises(gw.DataError, match=f"'other' is the {name}"):
            check(column)


def test_a_regression_may_be_linear_in_a_column_but_not_equal_to_it():
    matrix, columns = torch.randn(50, 1), gw.Columns(("dose",))
    kit.check_table(matrix, columns, {"target": 2 * matrix[:, 0]})
    with pytest.raises(gw.DataError, match="'dose' is the target"):
        kit.check_table(matrix, columns, {"target": matrix[:, 0].double()})
