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
from typing import TYPE_CHECKING, Any, NoReturn

from rankwise._core import mpi_library
from rankwise._monitor.coordinator import Coordinator, timeout_report
from rankwise._monitor.deadlocks import WaitForGraph
from rankwise._monitor.records import ErrorContext, Heartbeat
from rankwise._monitor.sampler import Sampler, current_calls
from rankwise._monitor.timing import Timing

if TYPE_CHECKING:
    from mpi4py import MPI


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def say(text: str) -> None:
    flush_output()
    os.write(2, f"{text}\n".encode())


def abort(comm: "MPI.Intracomm", text: str) -> NoReturn:
    if text:
        say(text)
    flush_output()
    time.sleep(0.2)  # A launcher drops the output that it has not yet passed on.
    # MPI_Abort may hang on a broken network, holding the GIL. This timer does not need it.
    faulthandler.dump_traceback_later(3, exit=True, file=os.open(os.devnull, os.O_WRONLY))
    comm.Abort(1)
    os._exit(1)


class Agent:
    def __init__(self, comm: "MPI.Intracomm", timeout: float | None) -> None:
        self._comm, self._timing = comm, Timing.of_job(comm.size, timeout)
        self._sampler = Sampler()
        self._coordinator = Coordinator(
            comm.size, self._timing, time.monotonic, self._send, say, self.end_job
        )
        self._in_flight: collections.deque[MPI.Request] = collections.deque()
        self._outbox: queue.SimpleQueue[tuple[object, ...]] = queue.SimpleQueue()  # For rank 0.
        self._granted: queue.SimpleQueue[ErrorContext] = queue.SimpleQueue()
        self._wake = threading.Event()
        self._last, self._due = Heartbeat(), 0.0
        self._ended = self._urgent = False
        self._job_failed: bool | None = None  # Known once all ranks have ended.
        self._thread = threading.Thread(target=self._run, name="rankwise-monitor", daemon=True)
        self._thread.start()

    def finish(self, *, failing: bool) -> bool:
        """Waits until every rank has ended, and says whether the job has failed.

        A `failing` rank waits only for a report, since the others may wait for it inside mpi4py.
        """
        self._ended = True
        self._wake.set()
        self._thread.join(self._timing.alone_after if failing else None)
        if self._thread.is_alive():
            self.end_job("")
        return bool(self._job_failed)

    def claim_error_report(self) -> ErrorContext:
        """Returns once this rank is the one to report, with what the others were doing."""
        if not self._thread.is_alive():
            return ErrorContext()
        self._outbox.put(("raised", self._sampler.recent()))
        self._urgent = True
        self._wake.set()
        try:
            return self._granted.get(timeout=self._timing.alone_after)
        except queue.Empty:
            return ErrorContext()

    def end_job(self, text: str) -> NoReturn:
        abort(self._comm, text)

    def _run(self) -> None:
        try:
            while self._job_failed is None or self._in_flight:
                self._step()
                urgent = self._urgent or (self._ended and time.monotonic() < self._due + 1)
                self._wake.wait(0.005 if urgent else self._timing.period / 2)
                self._wake.clear()
        except Exception:
            self.end_job(
                f"rankwise: the monitor has failed. Please report this.\n{traceback.format_exc()}"
            )

    def _step(self) -> None:
        if not self._last.exit_state and (self._ended or time.monotonic() >= self._due):
            self._send_heartbeat()
        while not self._outbox.empty():
            self._send(0, *self._outbox.get())
        status = mpi_library.start().Status()
        while (message := self._comm.improbe(status=status)) is not None:
            kind, *arguments = message.recv()
            self._handle(status.source, kind, arguments)
        if self._comm.rank == 0:
            self._coordinator.decide()
        while self._in_flight and self._in_flight[0].Test():
            self._in_flight.popleft()

    def _send_heartbeat(self) -> None:
        self._due = time.monotonic() + self._timing.period
        heartbeat = self._sampler.heartbeat(ended=self._ended)
        if heartbeat != Heartbeat() or self._last.waits:
            self._send(0, "heartbeat", heartbeat)
        self._last = heartbeat
        timeout = self._timing.timeout
        if timeout and any(w.age > timeout + self._timing.alone_after for w in heartbeat.waits):
            graph = WaitForGraph({self._comm.rank: heartbeat}, {})
            self.end_job(timeout_report(graph, graph.waits(graph.heartbeats), timeout))

    def _handle(self, source: int, kind: str, arguments: list[Any]) -> None:
        if kind == "query":
            flush_output()  # The job may be about to end.
            number, comm_ids = arguments
            histories = self._sampler.histories(comm_ids, ended=self._ended)
            self._send(0, "histories", number, histories, current_calls())
        elif kind == "report":
            self._granted.put(*arguments)
        elif kind == "done":
            (self._job_failed,) = arguments
        else:
            getattr(self._coordinator, f"on_{kind}")(source, *arguments)

    def _send(self, rank: int, *message: object) -> None:
        self._in_flight.append(self._comm.isend(message, rank))
