"""The start and the end of a rank's life.

`import rankwise` is collective, but `import mpi4jax` must not be. Unless all ranks are seen to
import, it defers the collective steps. The world is then made by its first use, and the monitor
starts with that or with the first collective call that involves every rank.
"""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING

from rankwise import _comm
from rankwise._core import gpus, mpi_library, native
from rankwise._dispatch import executor, tokens
from rankwise._env import job_files, launchers, roll_call, settings
from rankwise._monitor import hooks, mismatches, reports, sampler
from rankwise._monitor.agent import Agent, abort, say
from rankwise._monitor.coordinator import unfinished_work
from rankwise._monitor.records import ErrorContext

if TYPE_CHECKING:
    from mpi4py import MPI

_agent: Agent | None = None
_process = os.getpid()


@functools.cache
def start() -> None:
    """Collective in a job. Each public module calls it, since any may be the first imported."""
    for name in ("RANKWISE_SHM", "RANKWISE_CHECK", "RANKWISE_CUDA_MPI"):
        settings.flag(name, None)
    settings.seconds("RANKWISE_TIMEOUT", None)
    hooks.install()
    hooks.set_logging(settings.flag("RANKWISE_LOG", False))
    if launchers.in_job():
        roll_call.answer()
        mpi_library.deferred = _for_mpi4jax() and not _all_ranks_import()
        mpi = mpi_library.start()
        gpus.start(mpi)
        job_files.started()
        executor.dispatch_inline_on_one_core()
        if mpi_library.deferred and mpi.COMM_WORLD.size > 1:
            _comm.make_world.append(_start_world)
            native.library().rw_on_set_up(_monitor_if_all_ranks)
        else:
            _start_world()
        if mpi.COMM_WORLD.size > 1:
            sys.excepthook = functools.partial(_end_job, mpi.COMM_WORLD.rank, sys.excepthook)
        # MPI_Finalize deletes this attribute first, while MPI still works.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=_before_finalize), None)
    else:
        _comm.start_world(None)
    atexit.register(_finish)


def _for_mpi4jax() -> bool:
    return hasattr(sys.modules.get("mpi4jax"), "_SERVED_BY_RANKWISE")


def _all_ranks_import() -> bool:
    launch = launchers.launch()
    return launch is not None and roll_call.all_present(launch.size)


def _start_world() -> None:
    """Collective."""
    mpi = mpi_library.start()
    if mpi_library.deferred:  # Other ranks may be in `import rankwise`, which has this step.
        gpus.survey(mpi)
    _comm.start_world(mpi.COMM_WORLD)
    if _agent is None:
        _start_monitor(mpi.COMM_WORLD.Dup())


@native.SetUpHook
def _monitor_if_all_ranks(handle: int) -> None:
    """Runs inside the first collective call on a user's communicator."""
    mpi, comm = mpi_library.start(), mpi_library.wrap(handle)
    if _agent is None and comm.Compare(mpi.COMM_WORLD) != mpi.UNEQUAL:
        _start_monitor(mpi.Intracomm(comm.Split(0, mpi.COMM_WORLD.rank)))


def _start_monitor(comm: "MPI.Intracomm") -> None:
    global _agent
    _agent = Agent(comm, settings.seconds("RANKWISE_TIMEOUT", None))


def _end_job(
    rank: int,
    show: Callable[[type[BaseException], BaseException, TracebackType | None], None],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    """Ends all ranks for an uncaught exception. Only one rank gets to print."""
    if os.getpid() != _process:
        return show(kind, error, trace)
    agent = None if kind is KeyboardInterrupt else _agent
    mismatch, waiting = agent.claim_error_report() if agent else ErrorContext()
    if mismatches.HEADLINE in str(error) and mismatches.HEADLINE in str(error.__cause__):
        error.__cause__ = None  # In a backward pass, JAX repeats the report as its own cause.
    try:
        show(kind, error, trace)
    finally:
        world = mpi_library.loaded().COMM_WORLD
        headline = f"rank {rank} has raised {kind.__name__}, which ends the job."
        if mismatch and mismatches.HEADLINE not in str(error):
            abort(world, mismatch)
        abort(world, reports.report(headline, [(r, (*call, "waits")) for r, call in waiting]))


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
    elif mpi_library.deferred:
        pass  # One rank alone cannot tell what is unfinished.
    elif text := unfinished_work({0: sampler.exit_state()}) or _comm.unnoticed_ranks():
        say(text)
        failed = True
    native.library().rw_abandon_requests()
    job_files.finished()
    if failed:
        native.library().rw_fail_at_exit()
