"""Runs a command so that none of its processes outlives a failure or a signal."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

GRACE_SECONDS = 3
_POLL_SECONDS = 0.05

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def end_with_parent(number: int = signal.SIGTERM) -> None:
    """On Linux, has this process sent a signal when its parent dies, however that happens."""
    _prctl(_PR_SET_PDEATHSIG, number)


def descendants(pid: int) -> list[int]:
    """The living processes below `pid`. Launchers move ranks out of their process group."""
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            state, parent = (stat / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(stat.name))
    found = list(children.get(pid, ()))
    for child in found:
        found += children.get(child, ())
    return found


def kill_all(pids: Sequence[int]) -> None:
    """Kills those of the processes that are still there."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def stop(process: subprocess.Popen) -> None:
    """Ends a `rankwise run` and every process of its job, and waits for that."""
    if process.poll() is not None:
        return
    process.terminate()
    try:
        process.wait(3 * GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        kill_all([*descendants(process.pid), process.pid])
        process.wait()


def _owns_terminal() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def supervise(command: Sequence[str], env: Mapping[str, str], markers: Path) -> int:
    """Runs the launcher `command` and returns the job's status as a shell would.

    A signal to end is passed on. What is left after `GRACE_SECONDS`, or at a second one, is killed.
    `markers` is the folder in which the ranks tell of a failure. It stands in for a launcher that
    crashes or hangs while it ends the other ranks, as Open MPI's can, or that gives their status.

    This takes over the process's signals and children, so it is the last thing that a command does.
    """
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            signal.signal(number, lambda number, _: received.append(number))
    # Orphans become our children, so they can be found after their launcher has gone.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    launcher = subprocess.Popen(command, env=env, preexec_fn=end_with_parent)

    def run_until(over: Callable[[], object]) -> None:
        while launcher.returncode is None and not over():
            pid, outcome = os.waitpid(-1, os.WNOHANG)
            if pid == launcher.pid:
                launcher.returncode = os.waitstatus_to_exitcode(outcome)
            elif not pid:
                time.sleep(_POLL_SECONDS)

    run_until(lambda: received or (markers / "abort").exists())
    # Ctrl-C has reached the launcher already, and a second one would make it skip its clean-up.
    if received and not (received[0] == signal.SIGINT and _owns_terminal()):
        launcher.send_signal(signal.SIGINT if received[0] == signal.SIGINT else signal.SIGTERM)
    deadline = time.monotonic() + GRACE_SECONDS
    run_until(lambda: len(received) > 1 or time.monotonic() > deadline)
    launcher.kill()
    status = launcher.wait()
    if received:
        status = -received[0]
    elif (markers / "first-failure").is_symlink():
        status = int(os.readlink(markers / "first-failure").split()[1])
    if status != 0:
        _kill_orphans()
    return 128 - status if status < 0 else status


def _kill_orphans() -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    while (left := descendants(os.getpid())) and time.monotonic() < deadline:
        kill_all(left)
        time.sleep(0.01)
    # The first process of a container often reaps nothing.
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
