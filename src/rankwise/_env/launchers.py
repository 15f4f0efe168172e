"""What the environment says about the launcher that started this process."""

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple


class Launch(NamedTuple):
    """This process's place in a job. `None` is what the launcher does not tell."""

    launcher: str
    rank: int
    size: int | None
    local_rank: int | None
    local_size: int | None


# The variables that hold rank, size, local rank and local size. An `mpiexec` inside a Slurm step
# inherits Slurm's variables, so Slurm comes after the launchers of the MPIs.
_VARIABLES = {
    "Open MPI's mpiexec": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    "MPICH's mpiexec": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "the PALS mpiexec": ("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
    "a PMIx launcher": ("PMIX_RANK", "", "", ""),
}


def launch(environ: Mapping[str, str] = os.environ) -> Launch | None:
    """How this process was launched, or `None` for a plain process."""

    def number(name: str) -> int | None:
        text = environ.get(name, "")
        return int(text) if text.isdecimal() else None

    for launcher, names in _VARIABLES.items():
        rank, size, local_rank, local_size = map(number, names)
        if rank is None:
            continue
        # A batch script has a SLURM_PROCID too, but it is no step. A step of one task may be an
        # interactive shell; with PMI variables it is an MPI job, and another row matches.
        if launcher == "srun" and (size or 1) == 1:
            continue
        # Slurm's PMI-2 sets the same rank and size as MPICH's launcher, but not the local ones.
        if launcher == "MPICH's mpiexec" and local_rank is None:
            local_rank = number(
                "PALS_LOCAL_RANKID" if "PALS_RANKID" in environ else "SLURM_LOCALID"
            )
            launcher = "a PMI launcher"
        return Launch(launcher, rank, size, local_rank, local_size)
    return None


def in_job() -> bool:
    """Whether this process is a rank: a launcher has started it, or MPI is initialised."""
    mpi, workers = sys.modules.get("mpi4py.MPI"), sys.modules.get("multiprocessing")
    if mpi is not None and mpi.Is_initialized():
        return True
    # A worker of `multiprocessing` inherits the launcher's variables.
    return launch() is not None and (not workers or workers.current_process().name == "MainProcess")
