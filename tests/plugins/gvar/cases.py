import numpy as np
from torch import nn

from glasswork.kit import seeded
from glasswork_gvar import linear_var


class Recurrent(nn.Module):
    def __init__(self, variables, hidden=16):
        super().__init__()
        self.lstm = nn.LSTM(variables, hidden, batch_first=True)
        self.drop = nn.Dropout(0.1)
        self.out = nn.Linear(hidden, variables)

    def forward(self, window):
        return self.out(self.drop(self.lstm(window)[0][:, -1]))


def windows_of(series, lags):
    values = np.asarray(series, float)
    return np.stack([values[t - lags : t] for t in range(lags, len(values))]), values[lags:]


def gvar():
    series = linear_var(4, 120, parents=1).series
    return {"data": series, "x": windows_of(series, 3)[0], "steps": 20, "max_lags": 3}


def granger():
    with seeded(0):
        return {"model": Recurrent(4), "data": linear_var(4, 300, parents=1).series, "lags": 2}


CASES = {"gvar": gvar, "granger": granger}
