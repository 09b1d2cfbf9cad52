"""Cox, a random survival forest and DeepSurv. Each fits, and gives the test rows' risk."""

import numpy as np
import pandas as pd
import torch
import torchtuples
from lifelines import CoxPHFitter
from pycox.models import CoxPH
from sklearn.decomposition import PCA
from sksurv.ensemble import RandomSurvivalForest
from sksurv.util import Surv

from glasswork import kit

PENALTIES = (0.001, 0.01, 0.1)
MOST_ROWS = 8000  # For Cox and the forest. Only the synthetic data has more.


def matrices(train, test):
    """Impute, one-hot encode and scale by the training rows."""
    if train.x.ndim > 2:
        return [part.x.reshape(len(part), -1).astype(np.float32) / 255 for part in (train, test)]
    if not hasattr(train.x, "columns"):
        return [(part.x - train.x.mean(0)) / train.x.std(0) for part in (train, test)]
    columns = kit.TableEncoder.columns_of(pd.concat([train.x, test.x]))
    encoder = kit.TableEncoder.fit(train.x, columns)
    known, new = (encoder(columns.encode(part.x)).numpy() for part in (train, test))
    return known[:, known.std(0) > 1e-6], new[:, known.std(0) > 1e-6]


def narrow(train, test):
    """Take 64 principal components of wide data, on which Cox and the forest would take hours."""
    known, new = matrices(train, test)
    if known.shape[1] <= 64:
        return known, new
    pca = PCA(64, random_state=0).fit(known)
    return pca.transform(known), pca.transform(new)


def cox(train, test, penalty=0.01):
    train = train.take(slice(MOST_ROWS))
    known, new = (pd.DataFrame(x.astype(float)) for x in narrow(train, test))
    fitter = CoxPHFitter(penalizer=penalty).fit(
        known.assign(time=train.time, event=train.event), "time", "event"
    )
    return fitter.predict_log_partial_hazard(new).to_numpy()


def forest(train, test):
    train = train.take(slice(MOST_ROWS))
    known, new = narrow(train, test)
    # Its cost grows with the number of distinct times, so they are put in 100 bins.
    time = 1 + np.searchsorted(np.quantile(train.time, np.linspace(0, 1, 100)), train.time)
    model = RandomSurvivalForest(
        min_samples_leaf=10, max_samples=min(len(known), 4000), low_memory=True, random_state=0
    )
    return model.fit(known, Surv.from_arrays(train.event, time)).predict(new)


def deepsurv(train, test):
    torch.manual_seed(0)
    known, new = matrices(train, test)
    outcome = np.argsort(np.argsort(train.time)).astype(np.float32), train.event.astype(np.float32)
    cut = len(known) * 15 // 100
    model = CoxPH(
        torchtuples.practical.MLPVanilla(known.shape[1], [64, 64], 1, True, 0.2, output_bias=False),
        torchtuples.optim.Adam(3e-3),
    )
    model.fit(
        known[cut:],
        tuple(part[cut:] for part in outcome),
        batch_size=256,
        epochs=100,
        callbacks=[torchtuples.callbacks.EarlyStopping(patience=6)],
        verbose=False,
        val_data=(known[:cut], tuple(part[:cut] for part in outcome)),
    )
    return model.predict(new)[:, 0]
