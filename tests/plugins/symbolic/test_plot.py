import numpy as np
import pandas as pd

import glasswork as gw


def test_a_long_column_name_stays_recognisable():
    values = np.random.default_rng(0).normal(size=60)
    rows = pd.DataFrame({"Contralateral_Rebound_Tenderness": values})
    result = gw.explain("symbolic_metamodel", gw.wrap(lambda x: 2 * x, kind="values"), rows)
    (label,) = result.plot().axes[-1].get_yticklabels()
    assert label.get_text() == "Contralateral_…nd_Tenderness"
