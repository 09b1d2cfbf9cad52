import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import glasswork as gw
from glasswork import kit


@pytest.mark.parametrize("validated", [False, True])
def test_training_goes_on_from_the_raw_weights_and_keeps_their_average(validated):
    line = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(line.weight)
    kit.train(
        line,
        lambda _: -line.weight.sum(),
        lambda: range(2),
        epochs=3,
        seed=0,
        validate=(lambda: (line.weight - 2.5).abs().sum()) if validated else None,
        optimizer=torch.optim.SGD(line.parameters(), 1),
        average=lambda step: 1 / step,
    )
    assert line.weight.item() == pytest.approx(2.5 if validated else 3.5)  # Of 1 to 4, or to 6.


def test_identifiers_and_copies_of_an_outcome_are_refused():
    def check(**more):
        frame = pd.DataFrame({"age": range(40), **more})
        columns = gw.Columns.of(frame)
        kit.check_table(columns.encode(frame), columns, {"event": event})

    event = torch.tensor([torch.nan, 0, *[1, 0] * 19])
    check(sex=["f", "f", "m", "m"] * 10)
    with pytest.raises(gw.DataError, match="'status' is the event itself"):
        check(status=["dead", "living"] * 20)
    with pytest.raises(gw.DataError, match="'cause' is filled or empty by the event"):
        check(cause=["heart", None, "lung", None] * 10)
    with pytest.raises(gw.DataError, match="'name' has 40 different texts"):
        check(name=[f"n{i}" for i in range(40)])


@given(st.text(), st.integers(3, 40))
def test_a_shortened_name_keeps_both_ends(text, most):
    short = kit.shorten(text, most)
    assert len(short) == min(len(text), most)
    assert (short[:1], short[-1:]) == (text[:1], text[-1:])
