"""Rank 0's part: it hears from all ranks, and decides when the job ends and who says why."""

import collections
import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rankwise._core.native import Phase
from rankwise._monitor import layout, mismatches
from rankwise._monitor.deadlocks import Graph
from rankwise._monitor.records import Ending, Line, Log, Status, Wait

_WARN_AFTER = float(os.environ.get("_RANKWISE_WARN_AFTER", 60))  # The tests lower it.


@dataclasses.dataclass
class _Inquiry:
    """A request to all ranks for their logs of some communicators."""

    names: set[int]
    deadline: float
    certain: bool = False  # Their digests differ.
    logs: dict[int, dict[int, Log]] = dataclasses.field(default_factory=dict)
    calls: list[tuple[int, Line]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Ledger:
    """The checkpoints of one communicator: the last few on each rung of the core's ladder."""

    rungs: dict[int, dict[int, int]] = dataclasses.field(default_factory=dict)
    closed: int = 0

    def agrees(self, number: int, digest: int) -> bool:
        rung = self.rungs.setdefault(number & -number, {})
        first = rung.setdefault(number, digest)
        if len(rung) > 4:
            del rung[min(rung)]
        return first == digest


class Coordinator:
    def __init__(
        self,
        size: int,
        period: float,
        timeout: float | None,
        send: Callable[..., None],
        say: Callable[[str], None],
        end_job: Callable[[str], None],
    ) -> None:
        self._size, self._timeout = size, timeout
        self._send, self._say, self._end_job = send, say, end_job
        self._patience = 2 + 4 * period  # Far longer than any message is on its way.
        self._statuses: dict[int, Status] = {}
        self._unchanged: dict[int, tuple[Any, float, float]] = {}  # state, first heard, last heard
        self._ledgers: dict[int, _Ledger] = collections.defaultdict(_Ledger)
        self._positions: dict[int, dict[int, int]] = collections.defaultdict(dict)
        self._suspects: set[int] = set()
        self._examined: dict[int, Any] = {}
        self._inquiry: _Inquiry | None = None
        self._inquiries = 0
        self._raisers: list[tuple[int, list[int]]] = []
        self._warned: set[str] = set()
        self._decided = False

    def on_status(self, rank: int, status: Status) -> None:
        now = time.monotonic()
        state = (
            bool(status.ending),
            status.parked,
            [(w.episode, w.phase, w.routes) for w in status.waits],
        )
        before, first, _ = self._unchanged.get(rank, (None, now, now))
        self._unchanged[rank] = state, first if state == before else now, now
        self._statuses[rank] = status
        for name, checkpoints in status.checkpoints:
            for number, digest in checkpoints:
                self._positions[name][rank] = number
                if not self._ledgers[name].agrees(number, digest):
                    self._suspects.add(name)
        for name, size in status.closed:
            self._ledgers[name].closed += 1
            if self._ledgers[name].closed == size:
                self._check_lengths(name, size)
                del self._ledgers[name], self._positions[name]
                self._examined.pop(name, None)

    def on_logs(self, rank: int, number: int, logs: dict[int, Log], calls: list[Line]) -> None:
        if self._inquiry and number == self._inquiries:
            self._inquiry.logs[rank] = logs
            self._inquiry.calls += [(rank, line) for line in calls]

    def on_raised(self, rank: int, names: list[int]) -> None:
        self._raisers.append((rank, names))

    def judge(self) -> None:
        if self._decided:
            return
        if self._inquiry:
            if len(self._inquiry.logs) == self._size or time.monotonic() > self._inquiry.deadline:
                self._conclude(self._inquiry)
            return
        graph = Graph(self._statuses, self._positions)
        waits = graph.waits(self._statuses)
        if len(graph.ended) == self._size:
            for name in self._positions:
                self._check_lengths(name)
        stalled = self._newly_stalled(waits, graph)
        if self._suspects or stalled or self._raisers:
            self._inquire(stalled)
        elif len(graph.ended) == self._size:
            endings = {
                rank: status.ending for rank, status in self._statuses.items() if status.ending
            }
            if text := leftovers(endings):
                self._say(text)
            self._decided = True
            self._tell_all("done", bool(text))
        elif any(
            wait.age > min(self._patience, self._timeout or 1e9, _WARN_AFTER) for _, wait in waits
        ):
            self._judge_waits(graph, waits)

    def _check_lengths(self, name: int, size: int | None = None) -> None:
        positions = self._positions[name]
        if len(set(positions.values())) > 1 or len(positions) != (size or len(positions)):
            self._suspects.add(name)

    def _newly_stalled(self, waits: list[tuple[int, Wait]], graph: Graph) -> set[int]:
        """Communicators with a long wait whose logs have not been compared in this state."""
        long = {
            w.comm: w.number
            for _, w in waits
            if w.phase == Phase.COLLECTIVE and w.age > self._patience / 2
        }
        states = {
            name: (number, sum(self._positions.get(name, {}).values()), len(graph.ended))
            for name, number in long.items()
        }
        stalled = {name for name, state in states.items() if self._examined.get(name) != state}
        self._examined.update(states)
        return stalled

    def _inquire(self, stalled: set[int]) -> None:
        names = {*self._suspects, *stalled, *(self._raisers[0][1] if self._raisers else ())}
        self._inquiry = _Inquiry(names, time.monotonic() + self._patience, bool(self._suspects))
        self._inquiries += 1
        self._tell_all("inquire", self._inquiries, names)

    def _conclude(self, inquiry: _Inquiry) -> None:
        self._inquiry = None
        reports = (
            mismatches.explain(
                {rank: logs[name] for rank, logs in inquiry.logs.items() if name in logs}
            )
            for name in inquiry.names
        )
        text = next(filter(None, reports), "")
        if inquiry.certain and not text:
            text = layout.report(
                f"{mismatches.HEADLINE} a collective call that has left the record.",
                [],
                "Run with RANKWISE_CHECK=1 to stop at the very call.",
            )
        if self._raisers:
            # An exception may stem from a mismatch, so its rank prints both.
            self._decided = True
            self._send(self._raisers[0][0], "floor", (text, inquiry.calls))
        elif text:
            self._end_job(text)

    def _judge_waits(self, graph: Graph, waits: list[tuple[int, Wait]]) -> None:
        now = time.monotonic()
        # All of these ranks were as they are now during one and the same stretch of time.
        steady = {
            rank
            for rank, (_, first, last) in self._unchanged.items()
            if now - first > self._patience
            and (rank in graph.ended or now - last < self._patience / 3)
        }
        parked = {rank for rank in steady if self._statuses[rank].parked}
        if hopeless := graph.hopeless(parked, steady & graph.ended, self._patience):
            self._end_job(
                graph.report(
                    "these calls can never return.",
                    hopeless,
                    "Every send needs a receive with its tag, and every rank has to reach each "
                    "collective, in one order over all communicators. To send and receive at once, "
                    "use rw.sendrecv or rw.isend.",
                )
            )
        elif self._timeout and any(wait.age >= self._timeout for _, wait in waits):
            self._end_job(timeout_report(graph, waits, self._timeout))
        elif places := {wait.line.place for _, wait in waits if wait.age >= _WARN_AFTER}:
            if not places & self._warned:
                self._say(
                    graph.report(
                        f"warning: a call has waited for {_WARN_AFTER:g} seconds.",
                        waits,
                        "The job goes on, since a rank may merely be slow. To end such a job, set "
                        "RANKWISE_TIMEOUT.",
                    )
                )
            self._warned |= places

    def _tell_all(self, *message: Any) -> None:
        for rank in range(self._size):
            self._send(rank, *message)


def timeout_report(graph: Graph, waits: list[tuple[int, Wait]], timeout: float) -> str:
    return graph.report(
        f"a call has waited for RANKWISE_TIMEOUT={timeout:g} seconds.",
        waits,
        "Look at the ranks that are awaited, and at the network between them. If they are merely "
        "slow, raise RANKWISE_TIMEOUT.",
    )


def leftovers(endings: Mapping[int, Ending]) -> str:
    """The report on what a job that has run to its end has left undone, if anything."""
    unwaited: Iterable[Any] = {
        (rank, line) for rank, end in endings.items() for line in end.unwaited
    }
    if unwaited:
        return layout.report(
            "a request was never waited for.", unwaited, "Pass every request to rw.wait, once."
        )
    lost = sum(end.derivatives_sent - end.derivatives_received for end in endings.values())
    if lost > 0:
        return layout.report(
            f"{lost} of the derivatives that were sent were never received, so a rank has a wrong "
            "derivative. The last ones sent:",
            [(rank, end.last_derivative) for rank, end in endings.items() if end.derivatives_sent],
            layout.TIE_HINT,
        )
    return ""
