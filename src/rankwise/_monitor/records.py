"""What the ranks tell each other."""

from collections.abc import Sequence
from typing import NamedTuple


class Line(NamedTuple):
    """A call as a report shows it."""

    call: str
    place: str

    @property
    def derivative(self) -> bool:
        return self.call.endswith(("tangent", "backward pass"))


class Route(NamedTuple):
    """One end of a message that is not yet matched."""

    comm: int
    derivative: bool
    outgoing: bool
    peer: int  # Or ANY_SOURCE.
    tag: int  # Or ANY_TAG.


class Wait(NamedTuple):
    """A call that has not returned since the previous sample."""

    episode: tuple[int, int]
    age: float
    line: Line
    phase: int
    comm: int  # The same number on all its ranks.
    title: str
    members: Sequence[int]
    number: int  # Of a collective.
    routes: tuple[Route, ...]
    strays: tuple[Route, ...]  # Messages that have arrived, and that nothing has received.


class Ending(NamedTuple):
    """What a rank has left behind at the end of its program."""

    unwaited: list[Line]
    derivatives_sent: int
    derivatives_received: int
    last_derivative: Line


class Status(NamedTuple):
    waits: tuple[Wait, ...] = ()
    parked: bool = False  # Nothing on this rank can move unless one of its waits ends.
    offers: tuple[Route, ...] = ()  # Of its non-blocking calls.
    checkpoints: tuple[tuple[int, list[tuple[int, int]]], ...] = ()  # comm, new (number, digest)s
    closed: tuple[tuple[int, int], ...] = ()  # comm, size
    ending: Ending | None = None


class Entry(NamedTuple):
    digest: int
    signature_hash: int
    line: Line
    pending: bool = False  # The ranks are still comparing it.


class Log(NamedTuple):
    """The calls on one communicator that a rank still remembers, by number."""

    title: str
    entries: dict[int, Entry]
    ended: bool = False


# For a rank that has raised: the report on a mismatch, if any, and the calls that ranks are in.
Findings = tuple[str, list[tuple[int, Line]]]
