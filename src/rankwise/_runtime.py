"""The start and the end of a rank's life."""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from types import TracebackType

from rankwise import _comm
from rankwise._core import gpus, mpi_library, native
from rankwise._dispatch import executor, tokens
from rankwise._env import job_files, launchers, settings
from rankwise._monitor import hooks, mismatches, reports, sampler
from rankwise._monitor.agent import Agent, say
from rankwise._monitor.coordinator import unfinished_work
from rankwise._monitor.records import ErrorContext

_agent: Agent | None = None
_process = os.getpid()


@functools.cache
def start() -> None:
    """Collective in a job. Each public module calls it, since any may be the first imported."""
    global _agent
    for name in ("RANKWISE_SHM", "RANKWISE_CHECK", "RANKWISE_CUDA_MPI"):
        settings.flag(name, None)
    timeout = settings.seconds("RANKWISE_TIMEOUT", None)
    hooks.install()
    hooks.set_logging(settings.flag("RANKWISE_LOG", False))
    if launchers.in_job():
        mpi = mpi_library.start()
        gpus.start(mpi)
        job_files.started()
        executor.dispatch_inline_on_one_core()
        _comm.start_world(mpi.COMM_WORLD)
        _agent = Agent(mpi.COMM_WORLD.Dup(), timeout)
        if mpi.COMM_WORLD.size > 1:
            sys.excepthook = functools.partial(_end_job, _agent, sys.excepthook)
        # MPI_Finalize deletes this attribute first, while MPI still works.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=_before_finalize), None)
    else:
        _comm.start_world(None)
    atexit.register(_finish)


def _end_job(
    agent: Agent,
    show: Callable[[type[BaseException], BaseException, TracebackType | None], None],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    """Ends all ranks for an uncaught exception. Only one rank gets to print."""
    if os.getpid() != _process:
        return show(kind, error, trace)
    mismatch, waiting = ErrorContext() if kind is KeyboardInterrupt else agent.claim_error_report()
    if mismatches.HEADLINE in str(error) and mismatches.HEADLINE in str(error.__cause__):
        error.__cause__ = None  # In a backward pass, JAX repeats the report as its own cause.
    try:
        show(kind, error, trace)
    finally:
        headline = f"rank {_comm.world().rank} has raised {kind.__name__}, which ends the job."
        if mismatch and mismatches.HEADLINE not in str(error):
            agent.end_job(mismatch)
        agent.end_job(
            reports.report(headline, [(rank, (*call, "waits")) for rank, call in waiting])
        )


def _before_finalize(*_: object) -> None:
    _finish()
    _comm.release_all()


@functools.cache
def _finish() -> None:
    """Completes this rank's pending calls, waits for the others, and reports what is amiss."""
    if os.getpid() != _process:
        return
    failed = False
    try:
        _comm.flush()
        if unseen := tokens.unseen_errors():
            raise RuntimeError(unseen[0])
    except Exception as error:
        sys.excepthook(type(error), error, None)
        failed = True
    if _agent is not None:
        failed |= _agent.finish(failing="_RANKWISE_FAILING" in os.environ)
    elif text := unfinished_work({0: sampler.exit_state()}) or _comm.unnoticed_ranks():
        say(text)
        failed = True
    native.library().rw_abandon_requests()
    job_files.finished()
    if failed:
        native.library().rw_fail_at_exit()
