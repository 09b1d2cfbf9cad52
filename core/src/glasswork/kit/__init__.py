"""What plugins share: training, the coding of tables and labels, backbones, scores and results."""

from glasswork.kit._attribution import Attribution, axes_of, layer_axes
from glasswork.kit._checks import logit_note, require_finite, require_width
from glasswork.kit._concept_model import ConceptModel, Histograms, Intervener, Picture
from glasswork.kit._concepts import Concepts
from glasswork.kit._faster import faster
from glasswork.kit._features import Features, channel_axis, pool, token_mask
from glasswork.kit._inputs import Inputs
from glasswork.kit._labels import Label, subject_keys
from glasswork.kit._precision import wide
from glasswork.kit._products import linear
from glasswork.kit._scores import concept_scores, ranking, score
from glasswork.kit._site import Site, sites
from glasswork.kit._synthetic import correlated_normal, random_mlp, random_spd, upper_half
from glasswork.kit._table import TableEncoder, check_table
from glasswork.kit._text import shorten
from glasswork.kit._training import History, minibatches, minimise, seeded, train
from glasswork.kit._vectors import Ending, Vectors

__all__ = [
    "Attribution",
    "ConceptModel",
    "Concepts",
    "Ending",
    "Features",
    "Histograms",
    "History",
    "Inputs",
    "Intervener",
    "Label",
    "Picture",
    "Site",
    "TableEncoder",
    "Vectors",
    "axes_of",
    "channel_axis",
    "check_table",
    "concept_scores",
    "correlated_normal",
    "faster",
    "layer_axes",
    "linear",
    "logit_note",
    "minibatches",
    "minimise",
    "pool",
    "random_mlp",
    "random_spd",
    "ranking",
    "require_finite",
    "require_width",
    "score",
    "seeded",
    "shorten",
    "sites",
    "subject_keys",
    "token_mask",
    "train",
    "upper_half",
    "wide",
]
