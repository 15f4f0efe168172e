"""Whether all ranks import rankwise at about the same time, found out without MPI.

A rank that imports mpi4jax cannot count on the others to do so. Any message to them could reach a
receive of their own, so the ranks meet in the folder of `rankwise run`.
"""

import contextlib
import os
import time
from pathlib import Path

from rankwise._env import job_files, launchers

_SECONDS = 3.0


def answer() -> None:
    """Marks this rank as present."""
    with contextlib.suppress(KeyError, OSError):
        if launch := launchers.launch():
            Path(os.environ[job_files.FOLDER], f"importing.{launch.rank}").touch()


def all_present(size: int | None, seconds: float = _SECONDS) -> bool:
    """Waits a short while for `size` ranks to answer. The first to decide does so for all."""
    try:
        folder = Path(os.environ[job_files.FOLDER])
        verdict, deadline = folder / "roll-call", time.monotonic() + seconds
        while not verdict.is_symlink():
            complete = len(list(folder.glob("importing.*"))) == size
            if complete or not folder.is_dir() or time.monotonic() > deadline:
                with contextlib.suppress(FileExistsError):
                    verdict.symlink_to("all" if complete else "some")  # Atomic, and only once.
            else:
                time.sleep(0.01)
        return os.readlink(verdict) == "all"
    except (KeyError, OSError):  # Another launcher, or another host.
        return False
