"""What plugins share: a training loop, table encoding, and the result of an attribution."""

from glasswork.kit._attribution import Attribution
from glasswork.kit._table import TableEncoder
from glasswork.kit._training import History, minibatches, seeded, train

__all__ = ["Attribution", "History", "TableEncoder", "minibatches", "seeded", "train"]
