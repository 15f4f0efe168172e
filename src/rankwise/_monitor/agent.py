"""The monitor's thread on each rank."""

import collections
import contextlib
import faulthandler
import os
import queue
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

from rankwise._core import mpi_library
from rankwise._monitor.coordinator import Coordinator, timeout_report
from rankwise._monitor.deadlocks import Graph
from rankwise._monitor.observer import Observer, current_calls
from rankwise._monitor.records import Findings, Status

# How long a rank waits for rank 0's word before it acts alone. Rank 0 may be cut off, or inside
# code that holds Python's lock.
_ALONE_AFTER = 8.0


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def say(text: str) -> None:
    flush_output()
    os.write(2, f"{text}\n".encode())


class Agent:
    def __init__(self, comm: Any, timeout: float | None) -> None:
        self._comm, self._timeout = comm, timeout
        self._period = max(0.25, comm.size / 2000)  # Rank 0 reads a status from every rank.
        self._observer = Observer()
        self._coordinator = Coordinator(
            comm.size, self._period, timeout, self._send, say, self.end_job
        )
        self._sending: collections.deque[Any] = collections.deque()
        self._posted: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._floor: queue.SimpleQueue[Findings] = queue.SimpleQueue()
        self._wake = threading.Event()
        self._last, self._due = Status(), 0.0
        self._ended = self._hurried = False
        self._failed: bool | None = None  # Rank 0's last word.
        self._thread = threading.Thread(target=self._run, name="rankwise-monitor", daemon=True)
        self._thread.start()

    def finish(self, *, failing: bool) -> bool:
        """Waits until every rank has ended, and says whether the job has failed.

        A `failing` rank waits only for a report, since the others may wait for it inside mpi4py.
        """
        self._ended = True
        self._wake.set()
        self._thread.join(_ALONE_AFTER if failing else None)
        if self._thread.is_alive():
            self.end_job("")
        return bool(self._failed)

    def take_floor(self) -> Findings:
        """Returns once this rank is the one to report, with what the others were doing."""
        if not self._thread.is_alive():
            return "", []
        self._posted.put(("raised", self._observer.recent()))
        self._hurried = True
        self._wake.set()
        try:
            return self._floor.get(timeout=_ALONE_AFTER)
        except queue.Empty:
            return "", []

    def end_job(self, text: str) -> NoReturn:
        if text:
            say(text)
        flush_output()
        time.sleep(0.2)  # A launcher drops the output that it has not yet passed on.
        # MPI_Abort may hang on a broken network, holding Python's lock. This timer needs no lock.
        faulthandler.dump_traceback_later(3, exit=True, file=os.open(os.devnull, os.O_WRONLY))
        self._comm.Abort(1)
        os._exit(1)

    def _run(self) -> None:
        try:
            while self._failed is None or self._sending:
                self._step()
                hurried = self._hurried or (self._ended and time.monotonic() < self._due + 1)
                self._wake.wait(0.005 if hurried else self._period / 2)
                self._wake.clear()
        except Exception:
            self.end_job(
                f"rankwise: the monitor has failed. Please report this.\n{traceback.format_exc()}"
            )

    def _step(self) -> None:
        if not self._last.ending and (self._ended or time.monotonic() >= self._due):
            self._report()
        while not self._posted.empty():
            self._send(0, *self._posted.get())
        status = mpi_library.start().Status()
        while (message := self._comm.improbe(status=status)) is not None:
            kind, *arguments = message.recv()
            self._handle(status.source, kind, arguments)
        if self._comm.rank == 0:
            self._coordinator.judge()
        while self._sending and self._sending[0].Test():
            self._sending.popleft()

    def _report(self) -> None:
        self._due = time.monotonic() + self._period
        status = self._observer.status(ended=self._ended)
        if status != Status() or self._last.waits:
            self._send(0, "status", status)
        self._last = status
        if self._timeout and any(wait.age > self._timeout + _ALONE_AFTER for wait in status.waits):
            graph = Graph({self._comm.rank: status}, {})
            self.end_job(timeout_report(graph, graph.waits(graph.statuses), self._timeout))

    def _handle(self, source: int, kind: str, arguments: list[Any]) -> None:
        if kind == "inquire":
            flush_output()  # The job may be about to end.
            number, names = arguments
            logs = self._observer.logs(names, ended=self._ended)
            self._send(0, "logs", number, logs, current_calls())
        elif kind == "floor":
            self._floor.put(*arguments)
        elif kind == "done":
            (self._failed,) = arguments
        else:
            getattr(self._coordinator, f"on_{kind}")(source, *arguments)

    def _send(self, rank: int, *message: Any) -> None:
        self._sending.append(self._comm.isend(message, rank))
