import pytest
from matplotlib.patches import FancyArrowPatch

import glasswork as gw
from glasswork_gvar import var_test


def test_the_graph_has_an_arrow_of_its_own_colour_for_each_sign(result):
    arrows = result.plot().axes[0].findobj(FancyArrowPatch)
    assert len({arrow.get_edgecolor() for arrow in arrows}) == len(arrows) == 2


def test_the_matrix_has_causes_down_and_effects_across(result):
    axes = result.plot("strength").axes[0]
    assert (axes.get_ylabel(), axes.get_xlabel()) == ("cause", "effect")
    assert axes.images[0].get_array()[0, 1] == result.strength[0, 1]


def test_traces_show_the_strongest_lag(model, planted):
    traces = model.coefficients([planted[:50], planted[50:90]])
    figure = traces.plot([("level", "pain")])
    assert figure.legends[0].texts[0].get_text() == "level → pain, lag 3"
    assert (figure.axes[0].lines[0].get_ydata() == traces.values[:, 2, 1, 2]).all()
    assert len(traces.plot().legends[0].texts) == 6
    assert traces.to_frame().index.names == ["run", "time"]


def test_names_stay_text(planted):
    found = var_test(planted.set_axis([r"$\bad{$", "<b>x</b>", "_y", "z"], axis=1))
    page = found._repr_html_()
    assert "<b>x" not in page
    assert "could not be shown" not in page


def test_an_unknown_plot_is_named(result):
    with pytest.raises(gw.SettingsError, match="strength"):
        result.plot("strenght")


def test_one_pair_outside_a_list_is_refused(model, planted):
    with pytest.raises(gw.SettingsError, match="list of"):
        model.coefficients(planted).plot(("dose", "level"))
