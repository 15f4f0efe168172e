"""Tells a rank from the processes that it starts, which inherit the launcher's variables.

A worker of `multiprocessing` knows its parent's rank, but cannot communicate. Any other program
runs alone.
"""

import contextlib
import json
import os
import stat
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rankwise._env import launchers

# With the rank and the size, these tell a job from one that it has launched in turn.
_JOB_VARIABLES = ("PMI_FD", "PMI_PORT", "PMI_JOBID", "PMIX_NAMESPACE", "PALS_APID", "SLURM_STEP_ID")


class Parent(NamedTuple):
    rank: int
    size: int


found = False  # Whether a rank has started this process.
worker_of: Parent | None = None  # In a worker of a job of several ranks.


def mark_as_rank(rank: int, size: int) -> None:
    """For the processes that this one starts from now on."""
    if launchers.launch() or size > 1:
        mark = [os.getpid(), rank, size, _job_key(os.environ), _pmi_socket()]
        os.environ[launchers.PARENT] = json.dumps(mark)


def leave_parents_job() -> None:
    """Drops the launcher's variables, if they are a parent's. MPI would hang or crash on them."""
    global found, worker_of
    mpi = sys.modules.get("mpi4py.MPI")
    initialised = mpi is not None and mpi.Is_initialized()
    parent = _marked_parent()
    if parent is None:
        launch = launchers.launch()
        if launch is None or not ((_is_worker() and not initialised) or _ancestor_has_mpi()):
            return
        parent = Parent(launch.rank, launch.size or launch.rank + 1)
    found = True
    for name in list(filter(launchers.is_identity, os.environ)):
        del os.environ[name]
    forked = mpi is not None and initialised and mpi.COMM_WORLD.size > 1
    if forked or (_is_worker() and parent.size > 1):
        worker_of = parent
        mark_as_rank(*parent)


def _is_worker() -> bool:
    workers = sys.modules.get("multiprocessing")
    if workers is None:
        return False
    # A fork server imports modules for its workers before it has a name.
    serves = any(word.startswith("from multiprocessing.forkserver") for word in sys.orig_argv)
    return serves or workers.current_process().name != "MainProcess"


def _job_key(environ: Mapping[str, str]) -> str:
    return repr([launchers.launch(environ), *map(environ.get, _JOB_VARIABLES)])


def _pmi_socket() -> int | None:
    """The inode of the socket that this process has inherited from MPICH's launcher, if any."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        descriptor = int(os.environ["PMI_FD"])
        if os.get_inheritable(descriptor) and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            return os.fstat(descriptor).st_ino
    return None


def _marked_parent() -> Parent | None:
    try:
        pid, rank, size, key, socket = json.loads(os.environ[launchers.PARENT])
    except (KeyError, ValueError, TypeError):
        return None
    launched_anew = (launchers.launch() or launchers.may_be_in_job()) and (
        key != _job_key(os.environ) or _pmi_socket() not in (None, socket)
    )
    return None if pid == os.getpid() or launched_anew else Parent(rank, size)


def _ancestor_has_mpi() -> bool:
    """Whether a process above this one, with the same place in the same job, has loaded mpi4py.

    That finds a rank that has not imported rankwise. It needs Linux.
    """
    key, socket, pid = _job_key(os.environ), _pmi_socket(), os.getppid()
    with contextlib.suppress(OSError):
        while True:
            folder = Path(f"/proc/{pid}")
            lines = os.fsdecode((folder / "environ").read_bytes()).split("\0")
            if _job_key(dict(line.partition("=")[::2] for line in lines)) != key:
                break
            if socket and (folder / "fd" / os.environ["PMI_FD"]).stat().st_ino != socket:
                break
            if b"/mpi4py/MPI." in (folder / "maps").read_bytes():
                return True
            pid = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])
    return False
