"""Some rows as Dynamask sees them: what is masked, what stands in for it, and what that costs.

Whatever is masked is (N, positions, channels) here. The positions are times, tokens or pixels,
and a table has one.
"""

import functools
from collections.abc import Callable

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import glasswork as gw
from glasswork import kit
from glasswork_masks.perturbations import blur
from glasswork_masks.readout import Readout

_PROBES, _ELEMENTS = 8, 4_000_000


@attrs.frozen(eq=False)
class Layout:
    """How a tensor, and a flat mask for it, map to (N, positions, channels).

    Attributes:
        shape: The shape of a row of the tensor.
        channels: Its axis of channels, or None for a series of one variable.
        cells: The positions and channels of a mask. Where one is 1, all share an entry.
        owners: For an encoded table, the (columns, channels) matrix that spreads a mask.
    """

    shape: torch.Size
    channels: int | None
    cells: tuple[int, int]
    owners: Tensor | None = None

    def fold(self, tensor: Tensor) -> Tensor:
        """Bring the tensor to the common form."""
        tensor = tensor[..., None] if self.channels is None else tensor.movedim(self.channels, -1)
        return kit.wide(tensor).reshape(len(tensor), -1, tensor.shape[-1]).contiguous()

    def unfold(self, folded: Tensor) -> Tensor:
        """Bring it back."""
        return (folded.mT if self.channels == 1 else folded).reshape(-1, *self.shape)

    def spread(self, mask: Tensor) -> Tensor:
        """Make (R, P) masks broadcast against the common form."""
        mask = mask.reshape(-1, *self.cells)
        return mask if self.owners is None else mask @ self.owners

    def collect(self, folded: Tensor) -> Tensor:
        """Sum the common form over what shares an entry of the mask, to (R, P)."""
        folded = folded if self.owners is None else folded @ self.owners.T
        return folded.sum_to_size(len(folded), *self.cells).flatten(1)


@attrs.frozen(eq=False, slots=False)
class Scene:
    """Rows to be masked.

    Attributes:
        space: The tensor that is masked, with the model that takes it: the whole, or a head.
        layout: Its layout.
        readout: Reads the model's output.
        x: The tensor, with 0 where it is not `present`.
        present: 0 for padding and missing values, which are left alone, and 1 elsewhere.
        removed: The tensor under an empty mask.
        sigma: The widest blur, or None to fade linearly to `removed`.
        deletion: Whether a mask marks what is removed, not what is kept.
    """

    space: kit.Inputs
    layout: Layout
    readout: Readout
    x: Tensor
    present: Tensor
    removed: Tensor
    sigma: float | None
    deletion: bool

    @functools.cached_property
    def rows(self) -> Tensor:
        """The numbers of all rows."""
        return torch.arange(len(self.x), device=self.x.device)

    @property
    def copies(self) -> int:
        """How many copies of the rows to hold at once."""
        return max(_ELEMENTS // self.x.numel(), 1)

    @functools.cached_property
    def free(self) -> Tensor:
        """(N, P): 1 for the entries that a mask may cover."""
        return self.layout.collect(self.present).clamp(max=1)

    @functools.cached_property
    def gap(self) -> Tensor:
        """What removal takes from each entry."""
        return (self.x - self.removed) * self.present

    @functools.cached_property
    def _ends(self) -> tuple[Tensor, Tensor]:
        """The outputs for the intact rows, and their squared change under an empty mask."""
        rows = self.rows.repeat(2)
        points = torch.cat([self.x, self.removed])
        intact, removed = self._run(lambda some: points[some], rows)[0].chunk(2)
        return intact, (removed - intact).square().sum(1)

    @property
    def effect(self) -> Tensor:
        """(N,): the norm of the outputs' change under an empty mask, or 0 if it is rounding."""
        intact, change = self._ends
        return change.sqrt().masked_fill(change.sqrt() <= 1e-5 * intact.norm(dim=1), 0)

    @property
    def faint(self) -> Tensor:
        """Marks the rows whose outputs an empty mask changes by at most a hundredth."""
        return torch.le(self.effect, self._ends[0].norm(dim=1) / 100)

    def _run(
        self,
        points: Callable[[slice], Tensor],
        rows: Tensor,
        cotangent: Callable[[Tensor, slice], Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Give the outputs at points that stand in for `rows`, and with a cotangent their slope."""
        space, original = self.space, self.space.tensors[0]

        def run(some: slice) -> tuple[Tensor, Tensor]:
            own, point = rows[some], points(some)
            with torch.set_grad_enabled(cotangent is not None):
                present = self.present[own] > 0
                given = self.layout.unfold(point.requires_grad_()).to(original.dtype)
                given = torch.where(self.layout.unfold(present), given, original[own])
                output = self.readout(space.model.forward(space.swapped([given], own)), own)
            if cotangent is None:
                return output, output.new_zeros(len(own), 1)
            if not output.requires_grad:
                raise gw.ModelError(
                    "The model's output has no gradient: it detaches, turns gradients off or "
                    "leaves torch. Use occlusion or invase, which need none."
                )
            with torch.enable_grad():  # Given as grad_outputs, they would make torch import SymPy.
                weighted = (output * cotangent(output.detach(), some)).sum()
            (slope,) = torch.autograd.grad(weighted, point, materialize_grads=True)
            return output.detach(), slope

        return gw.tree.concat(list(space.model.in_batches(run, len(rows), space.x)))

    def error(self, mask: Tensor, rows: Tensor, *, slope: bool = False) -> tuple[Tensor, Tensor]:
        """Give the (R,) errors of (R, P) masks, and if asked their slope.

        The error is the outputs' squared change, as a share of that under an empty mask. In
        deletion it is one minus that. The slope takes the chord from `removed` to `x` for the
        blur's derivative, which vanishes near 1.
        """
        kept = self.layout.spread(1 - mask if self.deletion else mask)
        intact, scale = (end[rows] for end in self._ends)

        def points(some: slice) -> Tensor:
            own = rows[some]
            if self.sigma is None:
                return self.removed[own].lerp(self.x[own], kept[some])
            return blur(self.x[own], self.present[own], kept[some], self.sigma)

        def cotangent(output: Tensor, some: slice) -> Tensor:
            return 2 * (output - intact[some]) / scale[some, None]

        output, found = self._run(points, rows, cotangent if slope else None)
        share = (output - intact).square().sum(1) / scale
        found = self.layout.collect(found * self.gap[rows]) if slope else found
        return 1 - share if self.deletion else share, found

    def jumps(self, mask: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Give the (R, 1) mean size of a mask's jumps in time, and a slope that evens them out."""
        free = self.free[rows].view(-1, *self.layout.cells)
        steps = mask.view_as(free).diff(dim=1) * free[:, 1:] * free[:, :-1]
        count = free.sum((1, 2))[:, None]
        pull = -F.pad(steps, (0, 0, 1, 1)).diff(dim=1).flatten(1)
        return steps.abs().sum((1, 2))[:, None] / count, pull / count

    def probe(self, seed: int, *, shaken: bool = False) -> tuple[Tensor, Tensor]:
        """Give each entry's (N, P) sensitivity and importance.

        Both rest on the norm of the outputs' derivative by the entry, estimated with random signs
        on the outputs (Hutchinson 1989) at points between `removed` and `x`. The sensitivity is
        that times the channel's typical gap, and the importance times the entry's own.

        With `shaken`, the points move by a typical gap, within their channel's range. Then an
        entry counts even if its own value happens to lie where the model is flat.
        """
        usual = (self.gap.square().sum(1, True) / self.present.sum(1, True).clamp(min=1)).sqrt()
        signs = self._signs(seed, self._ends[0].shape[1:])
        if shaken:
            moves = self._signs(seed + 1, self.x.shape[1:])
            ends, absent = torch.stack([self.x, self.removed]), self.present == 0
            low = ends.masked_fill(absent, torch.inf).amin((0, 2))[:, None].nan_to_num(posinf=0)
            high = ends.masked_fill(absent, -torch.inf).amax((0, 2))[:, None].nan_to_num(neginf=0)

        def squares(some: Tensor) -> Tensor:
            rows, probes = self.rows.repeat(len(some)), some.repeat_interleave(len(self.x))
            levels = ((probes + 0.5) / _PROBES).to(self.x.dtype).view(-1, 1, 1)

            def points(part: slice) -> Tensor:
                own = rows[part]
                point = self.removed[own].lerp(self.x[own], levels[part])
                if shaken:
                    return point.addcmul(usual[own], moves[probes[part]]).clamp(low[own], high[own])
                return point

            _, slope = self._run(points, rows, lambda _, part: signs[probes[part]])
            own = self.layout.collect((slope * usual[rows]) ** 2)
            effect = self.layout.collect(slope * self.gap[rows])
            return torch.stack([own, effect**2]).view(2, len(some), *self.free.shape).sum(1)

        groups = torch.arange(_PROBES, device=self.x.device).split(self.copies)
        means = functools.reduce(torch.add, map(squares, groups)) / _PROBES
        return means[0].sqrt(), means[1].sqrt()

    def _signs(self, seed: int, shape: torch.Size) -> Tensor:
        """Draw (probes, *shape) signs, which depend on neither the device nor trailing padding."""
        draws = np.random.default_rng(seed).random((*shape, _PROBES), np.float32)
        return torch.from_numpy(draws - 0.5).movedim(-1, 0).to(self.x).sign()
