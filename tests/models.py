"""Small models with the traits that break explanation libraries."""

import dataclasses

import torch
from torch import nn
from torch.nn import functional as F


def mlp(inputs=6, outputs=3, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(inputs, 12), activation(), nn.Linear(12, outputs))


class Block(nn.Module):
    def __init__(self, in_place, shared):
        super().__init__()
        self.conv1, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.conv2 = nn.Conv2d(4, 4, 3, padding=1)
        self.relu = nn.ReLU(in_place)
        self.last = None if shared else nn.ReLU(in_place)
        self.in_place = in_place

    def forward(self, x):
        out = self.conv2(self.relu(self.norm(self.conv1(x))))
        if self.in_place:
            out += x
        else:
            out = out + x
        return (self.last or self.relu)(out)


class Residual(nn.Module):
    """The same function for any flags, as the weights come from a fixed seed."""

    def __init__(self, in_place=False, shared=False):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(1)
            self.stem = nn.Conv2d(3, 4, 3, padding=1)
            self.blocks = nn.Sequential(Block(in_place, shared), Block(in_place, shared))
            self.pool, self.classify = nn.MaxPool2d(2), nn.Linear(4, 3)
            for block in self.blocks:
                block.norm.running_mean.normal_()
                block.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return self.classify(self.pool(self.blocks(F.relu(self.stem(x)))).mean((2, 3)))


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.classify = mlp(3, 5), nn.Linear(10, 2)

    def forward(self, x):
        return self.classify(torch.cat([self.encoder(x[:, :3]), self.encoder(x[:, 3:])], 1))


class Text(nn.Module):
    """A padded transformer that pools only its real tokens."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 8), nn.Embedding(16, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.encoder, self.classify = nn.TransformerEncoder(layer, 2), nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask):
        places = torch.arange(input_ids.shape[1], device=input_ids.device)
        hidden = self.words(input_ids) + self.places(places)
        hidden = self.encoder(hidden, src_key_padding_mask=attention_mask == 0)
        return self.classify(self.pool(hidden, attention_mask.unsqueeze(-1)))

    def pool(self, hidden, mask):
        return (hidden * mask).sum(1) / mask.sum(1)


def tokens(lengths=(5, 3, 4, 5)):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(1, 20, mask.shape) * mask, "attention_mask": mask}


class Recurrent(nn.Module):
    """Time comes first inside, and the prediction is read from the final state."""

    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Linear(3, 4), nn.LSTM(4, 5, 2, dropout=0.5)
        self.classify = nn.Linear(5, 2)

    def forward(self, x):
        steps, (state, _) = self.lstm(self.embed(x.transpose(0, 1)))
        return self.classify(state[-1] + steps.mean(0))


@dataclasses.dataclass
class Returned:
    features: torch.Tensor
    logits: torch.Tensor


class Calls(nn.Module):
    """Any function of an inner module and the input."""

    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner, x)


def count_rows(layer):
    """Give a list that gets the number of rows of each call of the layer."""
    seen = []
    layer.register_forward_hook(lambda _, args, output: seen.append(len(args[0])))
    return seen
