from tests.plugins.vadesc.cohorts import QUICK, clinic, fitted

CASES = {
    "vadesc": lambda: {"data": clinic(300)[0], "clusters": 2, **QUICK},
    "prototypes": lambda: {"model": fitted(), "data": clinic(80, seed=1)[0]},
}
