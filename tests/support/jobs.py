"""For tests that need a whole job of their own: its start, its end or its output."""

import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from rankwise._cli import mpiexec, processes

SUPPORT = Path(__file__).parent

# For `@pytest.mark.ranks(2, env=TRANSPORTS)`: shared memory, and the MPI library alone.
TRANSPORTS = [{}, {"RANKWISE_SHM": "0"}]
# Each program runs in the calling thread, as on a rank with one core.
SYNCHRONOUS = {"PJRT_NPROC": "1"}
# XLA as users have it.
OPTIMISED = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}


class Job(NamedTuple):
    status: int
    stdout: str
    stderr: str


@contextmanager
def started(command, env=None, **options):
    """A running command with pipes for its output. Its whole process tree ends with the block.

    `env` is added to this process's environment, and a value of `None` removes a variable.
    """
    variables = {**mpiexec.environment_for_child(without=["PJRT_NPROC"]), **(env or {})}
    with subprocess.Popen(
        list(map(str, command)),
        env={name: str(value) for name, value in variables.items() if value is not None},
        text=True,
        errors="replace",
        start_new_session=True,
        **{"stdin": subprocess.DEVNULL, **options},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            yield process
        finally:
            tree = processes.descendants(process.pid) if process.poll() is None else []
            processes.stop(process)
            processes.kill_all(tree)


def run_command(command, env=None, timeout=60, **options):
    """Runs any command to its end. One that takes too long fails the test, with its output."""
    with started(command, env, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
            return Job(process.returncode, stdout, stderr)
        except subprocess.TimeoutExpired as late:
            output = b"\n".join([late.stdout or b"", late.stderr or b""]).decode(errors="replace")
    pytest.fail(f"{command} was still running after {timeout} seconds:\n{output}")


def rankwise_command(*words):
    return [sys.executable, "-m", "rankwise", *words]


def run_job(source, n, env=None, timeout=60, args=(), options=()):
    """Runs `source` as `job.py` on `n` ranks: `rankwise run -n n *options job.py *args`."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "job.py")
        script.write_text(textwrap.dedent(source))
        return run_command(rankwise_command("run", "-n", n, *options, script, *args), env, timeout)


def quick_or_slow(names, quick):
    """Parameters, of which all but the `quick` ones are slow."""
    return [pytest.param(n, marks=[] if n in quick else pytest.mark.slow) for n in names]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def survivors(pids, timeout=30):
    """Those of the processes that do not end in time. They are killed."""
    deadline = time.monotonic() + timeout
    while (left := list(filter(alive, pids))) and time.monotonic() < deadline:
        time.sleep(0.05)
    processes.kill_all(left)
    return left
