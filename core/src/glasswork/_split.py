"""The two halves of a split model: recording a pass up to a layer, and resuming it there."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from glasswork import tree
from glasswork._errors import DataError, ForwardError, LayerError, ModelError
from glasswork._forward import Route
from glasswork._layers import Proceed, activation, until_stopped
from glasswork._plan import (
    PROBE_ROWS,
    Cut,
    Diverged,
    Plan,
    Probe,
    Slot,
    Step,
    agree,
    derive,
    disturb,
)
from glasswork._saveable import saveable


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class State:
    """A layer's activation, with all else that the rest of the model needs for the same rows.

    `state[rows]` selects, reorders or repeats rows.

    Attributes:
        value: The activation, rows first. Of a layer that returns several tensors, the first.
    """

    value: Tensor
    carried: tuple[Tensor, ...]
    inputs: Any
    plan: Plan

    @property
    def alone(self) -> bool:
        """Whether nothing but `value` crosses the cut."""
        return not self.carried and self.inputs is None

    def replace(self, value: Tensor) -> "State":
        """Return the state with another activation of the same shape."""
        if value.shape != self.value.shape and not (
            self.alone and value.shape[1:] == self.value.shape[1:]
        ):
            raise DataError(
                f"The activation has shape {tuple(self.value.shape)}, but its replacement "
                f"{tuple(value.shape)}. To repeat rows, use state[rows].replace(...)."
            )
        return dataclasses.replace(self, value=value)

    def __getitem__(self, rows: int | slice | Tensor | Sequence[int]) -> "State":
        return tree.take(self, [rows] if isinstance(rows, int) else rows)

    def __len__(self) -> int:
        return len(self.value)

    def __repr__(self) -> str:
        return f"State(layer={self.plan.layer!r}, shape={tuple(self.value.shape)})"

    def plain(self) -> "State":
        """Return the state from which the head runs the whole pass again."""
        if self.inputs is None:
            raise LayerError(
                f"The model took another path to layer {self.plan.layer!r} than for other rows, "
                "for a reason outside its tensors, such as the number of rows."
            )
        return State(self.value, (), self.inputs, self.plan.plain())

    @staticmethod
    def concat(states: Sequence["State"]) -> "State":
        """Join the states of several batches."""
        if len({tree.shapes((state.value, state.inputs)) for state in states}) > 1:
            raise DataError("These batches differ in shape. Pad them alike, or go batch by batch.")
        if len({state.plan.steps is None for state in states}) > 1:
            states = [state.plain() for state in states]
        return tree.concat(states)


def _fresh(x: Any) -> Any:
    return tree.apply(Tensor.clone, x)


def _next(steps: Iterator[Step], name: str) -> Step:
    if (step := next(steps, None)) is None or step.name != name:
        raise Diverged
    return step


def _assemble(plan: Plan, outputs: Sequence[Any], x: Any) -> State:
    """Keep, of what each call up to the cut returned, the tensors that the head will need."""
    carried = []
    for step, output in zip(plan.steps or (), outputs, strict=False):
        for position, (slot, tensor) in enumerate(
            zip(step.slots or (), tree.leaves(output), strict=False)
        ):
            if slot.kept and (output is not outputs[-1] or position != plan.position):
                carried.append(slot.rows_first(tensor))
    value = plan.value.rows_first(tree.leaves(outputs[-1])[plan.position])
    return State(value, tuple(carried), x if plan.keeps_inputs else None, plan)


def _record(cut: Cut, plan: Plan, x: Any) -> State:
    """Run the layers up to the cut."""
    steps, rows, outputs = iter(plan.steps or ()), tree.count(x), []

    def before(name: str, proceed: Proceed, _: Any) -> Any:
        if plan.steps is None:
            return proceed()
        slots, output = _next(steps, name).slots, proceed()
        tensors = tree.leaves(output) if slots else []
        if [tuple(t.shape) for t in tensors] != [slot.shape_for(rows) for slot in slots or ()]:
            raise Diverged
        # Cloned, because later code may change them in place.
        pairs = zip(slots or (), tensors, strict=True)
        outputs.append([t.clone() if slot.kept else t.new_empty(0) for slot, t in pairs])
        return output

    def at_cut(proceed: Proceed) -> Any:
        if plan.steps is not None and _next(steps, cut.name) is not plan.steps[-1]:
            raise Diverged
        return proceed()

    names = [step.name for step in plan.steps or ()]
    try:
        last = until_stopped(
            lambda stop: cut.run(_fresh(x), names, before, lambda proceed: stop(at_cut(proceed)))
        )
    except Diverged:
        return _record(cut, plan.plain(), x)
    return _assemble(plan, [*outputs, last], x)


def _replay(cut: Cut, state: State) -> dict[str, Tensor]:
    """Run the layers after the cut. The state's tensors may be changed in place."""
    plan, rows, device = state.plan, len(state), state.value.device
    steps, carried = iter(plan.steps or ()), iter(state.carried)

    def recall(step: Step, position: int | None = None) -> Any:
        tensors = [
            plan.value.restore(state.value)
            if i == position
            else slot.restore(next(carried))
            if slot.kept
            else slot.placeholder(rows, device)
            for i, slot in enumerate(step.slots or ())
        ]
        return tree.rebuild(step.form, tensors)

    def before(name: str, proceed: Proceed, _: Any) -> Any:
        if plan.steps is None or (step := _next(steps, name)).slots is None:
            return proceed()
        return recall(step)

    def at_cut(proceed: Proceed) -> Any:
        if plan.steps is None:
            tensors = tree.leaves(output := proceed())
            tensors[plan.position] = plan.value.restore(state.value)
            return tree.rebuild(output, tensors)
        if _next(steps, cut.name) is not plan.steps[-1]:
            raise Diverged
        return recall(plan.steps[-1], plan.position)

    x = recall(plan.inputs) if state.inputs is None and plan.inputs else state.inputs
    outputs = cut.run(x, [step.name for step in plan.steps or ()], before, at_cut)
    return {name: output.view_as(output) for name, output in outputs.items()}  # No placeholders.


def _reproduces(cut: Cut, state: State, expected: dict[str, Tensor]) -> bool:
    """Check the shortcut against a plain pass that disturbed the activation in the same way."""
    try:
        with torch.no_grad():
            outputs = _replay(cut, state.replace(disturb(state.value)))
    except (Diverged, ModelError):
        return False
    return all(agree(expected[name], output) for name, output in outputs.items())


def _survey_chain(cut: Cut, row: Tensor) -> State | None:
    """Plan from one row, and give its state, if nothing else crosses and the rows come first."""
    one = Probe.run(cut, row, disturb)
    shapes = [tensor.shape for tensor in tree.leaves(one.returned)]
    if not one.follows_input or any(s[:1] != (1,) or (len(s) > 2 and s[1] == 1) for s in shapes):
        return None
    plan = derive(cut, row[[0, 0]], one.repeated(2), one.repeated(3))
    state = _assemble(plan, one.returned, row)
    twice = tree.take(one.outputs, [0, 0])
    return state if state.alone and _reproduces(cut, state[[0, 0]], twice) else None


def _survey(cut: Cut, x: Any) -> Plan:
    """Plan from two rows, and keep the shortcut only if it reproduces the plain pass."""
    try:
        three = Probe.run(cut, tree.take(x, PROBE_ROWS), disturb)
        two = Probe.run(cut, x, lambda value: value)
    except ForwardError:  # The model takes fewer rows at once; assume that the rows come first.
        output = Probe.run(cut, tree.take(x, [0]), lambda value: value).returned[-1]
        value = tree.leaves(output)[position := activation(output) or 0]
        slot = Slot(0, len(value), tuple(value.shape), value.dtype)
        return Plan(cut.address, frozenset(cut.route.outputs), position, slot)
    plan = derive(cut, x, two, three)
    value = plan.value.rows_first(tree.leaves(three.returned[-1])[plan.position])
    state = _assemble(plan, two.returned, x)[PROBE_ROWS].replace(value)
    return plan if plan.steps and _reproduces(cut, state, three.outputs) else plan.plain()


@saveable("glasswork.splitter")
@attrs.frozen(eq=False)
class Splitter:
    """A cut at `layer`, with a plan for each shape of input seen so far."""

    layer: str
    route: Route
    _plans: dict[Hashable, Plan] = attrs.Factory(dict)
    _cuts: dict[int, Cut] = attrs.field(factory=dict, init=False)

    def _cut(self, module: nn.Module) -> Cut:
        if id(module) not in self._cuts:
            self._cuts.clear()
            self._cuts[id(module)] = Cut.at(module, self.route, self.layer)
        return self._cuts[id(module)]

    def record(self, module: nn.Module, x: Any) -> State:
        """Run the body."""
        cut = self._cut(module)
        flags = tuple((p, v) for p, v in tree.items(x) if isinstance(v, int | float | str | None))
        key = (tree.shapes(x), tuple(leaf.dtype for leaf in tree.leaves(x)), flags)
        if key not in self._plans:
            ends = tree.apply(Tensor.detach, tree.take(x, [0, -1]))
            first = _survey_chain(cut, ends[:1]) if isinstance(x, Tensor) else None
            self._plans[key] = _survey(cut, ends) if first is None else first.plan
            if first is not None and len(x) == 1 and not torch.is_grad_enabled():
                return first
        return _record(cut, self._plans[key], x)

    def resume(self, module: nn.Module, state: State | Tensor) -> dict[str, Tensor]:
        """Run the head."""
        cut = self._cut(module)
        if not isinstance(state, State):
            return self._resume_bare(cut, state)
        if state.plan.layer != self.layer or not state.plan.outputs >= set(self.route.outputs):
            raise LayerError(
                f"This head resumes at {self.layer!r} for {', '.join(self.route.outputs)}, but the "
                f"state was cut at {state.plan.layer!r} for {', '.join(state.plan.outputs)}."
            )
        may_diverge = state.inputs is not None and state.plan.steps is not None
        try:
            return _replay(cut, _fresh(state) if may_diverge else state)
        except Diverged:
            return _replay(cut, state.plain())

    def _resume_bare(self, cut: Cut, value: Tensor) -> dict[str, Tensor]:
        if not isinstance(value, Tensor):
            raise DataError("A head takes the state that its body returned, or a tensor.")
        for plan in self._plans.values():
            like = torch.empty(plan.value.shape, device="meta")
            if plan.steps and plan.value.rows_first(like).shape[1:] == value.shape[1:]:
                kept = sum(slot.kept for step in plan.steps for slot in step.slots or ())
                own = plan.steps[-1].slots[plan.position].kept  # type: ignore[index]
                if not plan.keeps_inputs and kept == own:
                    return self.resume(cut.module, State(value, (), None, plan))
        if (tail := _sequential_tail(cut)) is not None:
            return Route(None, None, self.route.outputs)(tail, value)
        raise LayerError(
            f"More than this tensor may cross the cut at {self.layer!r}, such as a skip path or a "
            "mask. Call head(state.replace(z)), with state = body(x)."
        )


def _sequential_tail(cut: Cut) -> nn.Module | None:
    """Give the layers after the cut, if nothing but plain Sequentials lies around it."""
    parent, tail = cut.module, list[nn.Module]()
    for part in cut.name.split("."):
        if type(parent) is not nn.Sequential or parent._forward_hooks or cut.route.call:
            return None
        children = list(parent)
        if children.count(parent := parent.get_submodule(part)) > 1:
            return None
        tail = children[children.index(parent) + 1 :] + tail
    return nn.Sequential(*tail)


@saveable("glasswork.half")
@attrs.frozen(eq=False)
class Half:
    """The way to call one half of a split module."""

    splitter: Splitter
    head: bool

    def __call__(self, module: nn.Module, x: Any) -> Any:
        """Run this half."""
        return self.splitter.resume(module, x) if self.head else self.splitter.record(module, x)
