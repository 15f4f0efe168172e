"""The C++ core, through ctypes. The enumerations and layouts mirror those in `native/`."""

import ctypes
import enum
import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

_Row = TypeVar("_Row")


class Kind(enum.IntEnum):
    BARRIER = 0
    ALLREDUCE = enum.auto()
    REDUCE = enum.auto()
    PREFIX = enum.auto()
    BCAST = enum.auto()
    ALLGATHER = enum.auto()
    REDUCE_SCATTER = enum.auto()
    GATHER = enum.auto()
    SCATTER = enum.auto()
    ALLTOALL = enum.auto()
    ALLTOALLV = enum.auto()
    PERMUTE = enum.auto()
    IALLREDUCE = enum.auto()
    SENDRECV = enum.auto()  # From here on, a call is not collective.
    ISEND = enum.auto()
    IRECV = enum.auto()
    HOLD = enum.auto()
    WAIT = enum.auto()

    @property
    def is_collective(self) -> bool:
        return self not in (Kind.SENDRECV, Kind.ISEND, Kind.IRECV, Kind.HOLD, Kind.WAIT)

    @property
    def is_reduction(self) -> bool:
        return self.name in ("ALLREDUCE", "REDUCE", "PREFIX", "REDUCE_SCATTER", "IALLREDUCE")


class Phase(enum.IntEnum):
    WORKING = 0
    SET_UP = enum.auto()
    COLLECTIVE = enum.auto()
    MESSAGES = enum.auto()


DYNAMIC, REVERSE, EXCLUSIVE, DERIVATIVE, CHECKED, HAS_TANGENT = 1, 2, 4, 8, 16, 32
UNLOGGED = 64  # Only the log's hook reads it.
NO_PEER, ANY_SOURCE, ANY_TAG = -1000001, -1000002, -1000003
OPS = ("sum", "prod", "max", "min", "and", "or", "xor", "user")

# The element types with their names in mpi4py. Any other dtype travels as the first.
TYPES = {
    "bytes": "BYTE",
    "bool": "C_BOOL",
    **{f"int{bits}": f"INT{bits}_T" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"UINT{bits}_T" for bits in (8, 16, 32, 64)},
    "float32": "FLOAT",
    "float64": "DOUBLE",
    "complex64": "C_FLOAT_COMPLEX",
    "complex128": "C_DOUBLE_COMPLEX",
}


class CallHeader(NamedTuple):
    """The core's `Call`."""

    kind: int
    slot: int
    site: int
    signature_hash: int
    flags: int = 0
    type: int = 0
    op: int = 0
    object: int = 0
    root: int = 0
    row_bytes: int = 0
    items: int = 0


class CommState(NamedTuple):
    name: int
    calls: int
    messages: int
    aside: int
    shared_memory: int


class Entry(NamedTuple):
    """A collective call in a communicator's history."""

    number: int
    digest: int
    signature_hash: int
    site: int


class Activity(NamedTuple):
    """What a thread is doing in the core."""

    episode: int
    thread: int
    slot: int
    signature_hash: int
    site: int
    phase: int
    number: int
    digest: int
    derivative: int
    dest: int
    tag: int
    source: int
    recvtag: int


class OpenRequest(NamedTuple):
    slot: int
    signature_hash: int
    site: int
    derivative: int
    dest: int
    tag: int
    source: int
    recvtag: int


class Tally(NamedTuple):
    """This process's derivative messages, and the last one that it sent."""

    sent: int
    received: int
    signature_hash: int
    site: int


_INT, _POINTER, _TEXT = ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p
_TABLE = ctypes.POINTER(_INT)
LogHook = ctypes.CFUNCTYPE(None, _TABLE, _INT)
ExplainHook = ctypes.CFUNCTYPE(_POINTER, _TABLE, _TEXT)

_SIGNATURES = {
    "rw_set_hooks": (None, LogHook, ExplainHook),
    "rw_set_logging": (None, _INT),
    "rw_load_mpi": (_TEXT, _TEXT, _POINTER),
    "rw_set_object": (None, _INT, _POINTER),
    "rw_add_comm": (_TEXT, _INT, _INT, _INT, _INT, _INT, _INT),
    "rw_remove_comm": (_TEXT, _INT),
    "rw_execute": (_TEXT, _POINTER, _INT, _POINTER),
    "rw_read_comm": (_TABLE, _POINTER, _INT),
    "rw_read_history": (_TABLE, _POINTER, _INT, _INT),
    "rw_read_activities": (_TABLE, _POINTER),
    "rw_read_requests": (_TABLE, _POINTER, _INT),
    "rw_read_tally": (_TABLE, _POINTER),
    "rw_abandon_requests": (None,),
    "rw_fail_at_exit": (None,),
}


@functools.cache
def library() -> ctypes.CDLL:
    # An editable install keeps the compiled file in a second folder of the package.
    for folder in sys.modules["rankwise"].__path__:
        path = Path(folder, "librankwise_core.so")
        if path.exists():
            core = ctypes.CDLL(str(path))
            for name, (result, *arguments) in _SIGNATURES.items():
                function = getattr(core, name)
                function.restype, function.argtypes = result, arguments
            return core
    raise ImportError(
        "rankwise: the compiled core, librankwise_core.so, is missing. "
        "Install the package with pip, which builds it."
    )


def integers(values: Sequence[int]) -> "ctypes.Array[ctypes.c_int64]":
    return (_INT * len(values))(*values)


def check(error: bytes | None) -> None:
    if error is not None:
        raise RuntimeError("rankwise: " + error.decode(errors="replace").removeprefix("rankwise: "))


def execute(fields: Sequence[int], spans: Sequence[tuple[int, int]] = ((0, 0),) * 4) -> None:
    """Runs a call now, on four buffers in host memory, each given by address and bytes."""
    flat = integers([number for span in spans for number in span])
    check(library().rw_execute(integers(fields), len(fields), flat))


def _read(function: str, row: type[_Row], *arguments: int) -> list[_Row]:
    length = ctypes.c_size_t()
    table = getattr(library(), function)(ctypes.byref(length), *arguments)
    width = len(row._fields)  # type: ignore[attr-defined]
    return [row(*table[start : start + width]) for start in range(0, length.value, width)]


def comm_state(slot: int) -> CommState:
    return _read("rw_read_comm", CommState, slot)[0]


def history(slot: int, *, whole: bool) -> list[Entry]:
    """Checkpoints of the communicator's calls and, if `whole`, all of the recent ones."""
    return sorted(set(_read("rw_read_history", Entry, slot, whole)))


def thread_states() -> list[Activity]:
    return _read("rw_read_activities", Activity)


def open_requests(*, unmatched: bool) -> list[OpenRequest]:
    """The requests that nobody has waited for, or those of their messages that are under way."""
    return _read("rw_read_requests", OpenRequest, unmatched)


def tally() -> Tally:
    return _read("rw_read_tally", Tally)[0]
