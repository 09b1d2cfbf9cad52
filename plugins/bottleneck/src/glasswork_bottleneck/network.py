"""The one network behind the plain, multiview and semi-supervised bottleneck (Fig. 5.1)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork import kit
from glasswork_bottleneck import encoders
from glasswork_bottleneck.fusion import FUSIONS
from glasswork_bottleneck.inputs import Source
from glasswork_bottleneck.kinds import Specialists
from glasswork_bottleneck.views import Packed

_MIXING_WIDTH = 64


@gw.saveable("bottleneck.perceptron")
class Perceptron(nn.Module):
    """A linear map, with one hidden layer beside it unless `hidden` is 0. It starts as `bias`."""

    def __init__(self, inputs: int, hidden: int, bias: Tensor) -> None:
        super().__init__()
        self.linear, self.bend = nn.Linear(inputs, len(bias)), None
        if hidden:
            last = nn.Linear(hidden, len(bias), bias=False)
            self.bend = nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), last)
            nn.init.zeros_(last.weight)
        nn.init.zeros_(self.linear.weight)
        self.linear.bias = nn.Parameter(bias.clone())

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, inputs) to (N, outputs)."""
        output: Tensor = self.linear(x)
        return output if self.bend is None else output + self.bend(x)


@gw.saveable("bottleneck.branch")
class Branch(nn.Module):
    """Encodes the real views of each modality, fuses them, and predicts (Eqs. 5.3a-c)."""

    def __init__(
        self,
        shapes: Sequence[tuple[int, ...]],
        kinds: Sequence[int],
        fusions: Sequence[str | None],
        hidden: int,
        dropout: float,
        bias: Tensor,
    ) -> None:
        """Each modality has the shape of a view, its number of kinds, and a fusion or None."""
        super().__init__()
        self.encoders, self.fusions, total = nn.ModuleList(), nn.ModuleList(), 0
        self.widths: list[int] = []
        for shape, count, fusion in zip(shapes, kinds, fusions, strict=True):
            image = len(shape) == 3
            layers, width = encoders.convolutions(shape[0], max(shape)) if image else ([], shape[0])
            if hidden:
                first = Specialists(count, width, hidden) if count > 1 else nn.Linear(width, hidden)
                layers, width = [*layers, first, nn.ReLU()], hidden
            fuse = FUSIONS[fusion](width) if fusion else nn.Identity()
            self.encoders.append(nn.Sequential(*layers or [nn.Identity()]))
            self.fusions.append(fuse)
            self.widths.append(getattr(fuse, "width", width))
            total += self.widths[-1]
        mixes = hidden and (len(shapes) > 1 or any(fusions))
        self.dropout = dropout
        self.head = Perceptron(total, _MIXING_WIDTH if mixes else 0, bias)

    def forward(self, views: Sequence[Packed]) -> Tensor:
        """Map the views of N rows to (N, outputs)."""
        fused = []
        for own, encode, fuse, width in zip(
            views, self.encoders, self.fusions, self.widths, strict=True
        ):
            if own.mask is None:
                fused.append(encode(own.values))
            elif gw.tree.count(own.values):
                fused.append(fuse(_encoded(own, encode).padded(), own.mask))
            else:
                fused.append(self.head.linear.weight.new_zeros(len(own.mask), width))
        joined = torch.cat(fused, 1) if fused[1:] else fused[0]
        output: Tensor = self.head(_dropout(joined, self.dropout) if self.training else joined)
        return output


def _encoded(views: Packed, encode: Any) -> Packed:
    if views.kinds is None:
        return views.map(encode)
    specialists, activation = encode
    return views.map(lambda values: activation(specialists(values, views.kinds)))


def _dropout(x: Tensor, share: float) -> Tensor:
    """Drop features by one random byte each, which a CPU draws far faster than a float."""
    if not (cut := int(256 * share)):
        return x
    words = torch.empty(-(-x.numel() // 8), dtype=torch.long, device=x.device)
    draws = words.random_(-(2**63), None).view(torch.uint8)[: x.numel()].view_as(x)
    return x * (draws >= cut).to(x.dtype).mul_(256 / (256 - cut))


@gw.saveable("bottleneck.affine")
class Affine(nn.Module):
    """A fixed scale and shift of each column."""

    scale: Tensor
    shift: Tensor

    def __init__(self, scale: Tensor, shift: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("scale", scale)
        self.register_buffer("shift", torch.zeros_like(scale) if shift is None else shift)

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, columns) to the same shape."""
        return torch.addcmul(self.shift, x, self.scale)


@gw.saveable("bottleneck.network")
class Network(nn.Module):
    """Returns `target`, `concepts` and, with a side branch, `side`.

    Attributes:
        stems: For each modality, what both branches share: scaling, or a backbone.
        concept_branch: Gives the concepts' logits.
        concept_calibration: Calibrates them.
        side_branch: Gives the side representation, before its tanh.
        centring: Brings the concepts to the scale at which the head reads them.
        head: The target model (Eq. 5.3d).
        target_calibration: Calibrates its logits, or restores the units of a continuous target.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        concepts: kit.Concepts,
        stems: Sequence[nn.Module],
        branch: Branch,
        centring: Affine,
        head: Perceptron,
    ) -> None:
        super().__init__()
        self.sources = tuple(Source(source.name, source.multiview) for source in sources)
        self.concepts, self.stems = concepts, nn.ModuleList(stems)
        self.concept_branch = branch
        self.concept_calibration = Affine(torch.ones_like(centring.scale))
        self.side_branch: Branch | None = None
        self.centring, self.head = centring, head
        self.target_calibration = Affine(torch.ones_like(head.linear.bias))

    def values(self, logits: Tensor) -> Tensor:
        """Turn the concept branch's output into the output `concepts`."""
        return self.concepts.probabilities(self.concept_calibration(logits))

    def logits(self, values: Tensor, side: Tensor | None) -> Tensor:
        """Run the head on (N, W) concepts and the (N, J) side representation."""
        read = self.centring(values)
        output: Tensor = self.head(read if side is None else torch.cat([read, side], 1))
        return output

    def target(self, values: Tensor, side: Tensor | None) -> Tensor:
        """Give the output `target`: (N, classes), or (N,) for one logit or a regression."""
        output: Tensor = self.target_calibration(self.logits(values, side))
        return output.squeeze(1)

    def forward(self, x: Any, /) -> dict[str, Tensor]:
        """Run on prepared inputs."""
        views = [s.pack(x).map(stem) for s, stem in zip(self.sources, self.stems, strict=True)]
        values = self.values(self.concept_branch(views))
        if self.side_branch is None:
            return {"target": self.target(values, None), "concepts": values}
        side = self.side_branch(views).tanh()
        return {"target": self.target(values, side), "concepts": values, "side": side}
