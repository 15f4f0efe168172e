"""Cutting a list of steps into stretches, each of which is one pass over the rows.

What crosses a cut is stored for all rows, so three things keep that small. A sum accumulates during
the pass. Sums that do not depend on each other share a pass. And a value much larger than what it
is made from is computed again in the next pass.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from rankwise._gmap.loops import Loop
from rankwise._gmap.program import Axis, Step, StepKind, Value, refuse_references, run_steps

# A value is computed again if it is this many times as large as a pass's inputs, ...
_LARGE = 4
# ... for at most this many passes in a row: the work grows with the square of their number.
_MOST_REPEATS = 8


def cut(axis: Axis, steps: Sequence[Step], results: Sequence[Value]) -> list[Step]:
    """The same computation, by steps that all take whole arrays."""
    last_use = {value: index for index, step in enumerate(steps) for value in step.inputs}
    last_use.update(dict.fromkeys(results, len(steps)))
    cutter = _Cutter(axis, last_use)
    for index, step in enumerate(steps):
        cutter.add(step, index)
    cutter.close(len(steps))
    return cutter.done


class _Cutter:
    def __init__(self, axis: Axis, last_use: dict[Value, int]) -> None:
        self.axis = axis
        self.last_use = last_use
        self.done: list[Step] = []
        self.repeats = 0
        self._open([])

    def _open(self, steps: list[Step]) -> None:
        self.stretch = steps
        self.made = {value for step in steps for value in step.outputs}
        self.has_effects = False
        self.after: list[Step] = []  # uniform steps that wait for the stretch's sums
        self.awaited: set[Value] = set()  # the sums, and the results of those steps

    def add(self, step: Step, index: int) -> None:
        waits = not self.awaited.isdisjoint(step.inputs)
        if step.kind in (StepKind.EACH, StepKind.SUM):
            if waits:
                self.close(index, may_repeat=True)
            self.stretch.append(step)
            self.has_effects |= bool(step.effects)
            (self.made if step.kind is StepKind.EACH else self.awaited).update(step.outputs)
        elif step.kind is StepKind.ONCE and not step.effects:
            (self.after if waits else self.done).append(step)
            self.awaited.update(step.outputs if waits else ())
        else:
            if waits or self.has_effects or not self.made.isdisjoint(step.inputs):
                self.close(index)
            self.done.append(step)

    def close(self, index: int, may_repeat: bool = False) -> None:
        """End the stretch before step `index`."""
        rowwise = [step for step in self.stretch if step.kind is StepKind.EACH]
        sums = [step for step in self.stretch if step.kind is StepKind.SUM]
        live = [v for step in rowwise for v in step.outputs if self.last_use.get(v, -1) >= index]
        large = self._large(live) if may_repeat else set()
        kept = [value for value in live if value not in large]
        needed = _needed(rowwise, [*kept, *(step.inputs[0] for step in sums)], stored=())
        if needed or sums:
            self.done.append(_pass(self.axis, needed, kept, sums))
        self.done += self.after
        self.repeats = self.repeats + 1 if large else 0
        self._open(_needed(rowwise, large, stored=kept) if large else [])

    def _large(self, live: list[Value]) -> set[Value]:
        # The longest block decides, since all ranks have to cut alike.
        one_step = max(self.axis.rows.counts) <= self.axis.width
        if one_step or self.has_effects or self.repeats == _MOST_REPEATS:
            return set()
        inputs = {v for step in self.stretch for v in step.inputs if v.mapped} - self.made
        limit = _LARGE * sum(map(_size, inputs))
        return {value for value in live if _size(value) > limit}


def _size(value: Value) -> int:
    return math.prod(getattr(value.aval, "shape", ()))


def _needed(steps: list[Step], wanted: Iterable[Value], stored: Iterable[Value]) -> list[Step]:
    """The steps that have effects or lead to `wanted`, given that `stored` is at hand."""
    missing, at_hand, chosen = set(wanted), set(stored), []
    for step in reversed(steps):
        if step.effects or not missing.isdisjoint(step.outputs):
            chosen.append(step)
            missing.update(value for value in step.inputs if value not in at_hand)
    return chosen[::-1]


def _pass(axis: Axis, steps: list[Step], kept: list[Value], sums: list[Step]) -> Step:
    """One step that runs `steps` for all rows, and gives `kept` and the results of `sums`."""
    made = {value for step in steps for value in step.outputs}
    inputs = dict.fromkeys(v for step in (*steps, *sums) for v in step.inputs if v not in made)
    mapped = [value for value in inputs if value.mapped]
    uniform = [value for value in inputs if not value.mapped]
    totals = [step.outputs[0] for step in sums]
    effects = frozenset().union(*(step.effects for step in steps))
    axis.rows.check_calls(effects)
    refuse_references(value.aval for value in kept)

    def one_row(constants: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        known = run_steps(steps, dict(zip(uniform + mapped, constants + row, strict=True)))
        return [known[value] for value in kept], [known[step.inputs[0]] for step in sums]

    def run(*args: Any) -> list[Any]:
        loop = Loop(axis, one_row, axis.rows.share(args[len(mapped) :]), effects)
        stacked, partial = loop.run(list(args[: len(mapped)]))
        summed = axis.rows.combine(partial, "sum")
        return stacked + [x.astype(v.aval.dtype) for x, v in zip(summed, totals, strict=True)]

    return Step(StepKind.ALL, (*mapped, *uniform), (*kept, *totals), run, effects)
