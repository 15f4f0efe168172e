"""Messages that were small enough to be sent without their receive, which never came."""

from collections.abc import Iterable
from typing import NamedTuple

from rankwise import _comm
from rankwise._core import native
from rankwise._monitor import reports

_KEPT = 8  # Of those on communicators that were freed.


class Message(NamedTuple):
    source: int
    tag: int
    bytes: int
    comm_name: str


_on_freed: list[Message] = []


def _on(group: _comm.Group) -> list[Message]:
    return [
        Message(group.members[found.source], found.tag, found.bytes, group.name)
        for found in native.unexpected_messages(group.slot)
    ]


def on_release(group: _comm.Group) -> None:
    _on_freed.extend(_on(group)[: _KEPT - len(_on_freed)])


def on_this_rank() -> list[Message]:
    """Meaningful once every rank has ended."""
    with _comm.lock:
        return _on_freed + [message for group in _comm.groups.values() for message in _on(group)]


def warning(messages: Iterable[tuple[int, Message]]) -> str:
    """Empty if there are none."""
    rows = [
        (rank, [f"never received {size} bytes from rank {source} with tag {tag} on {comm_name}"])
        for rank, (source, tag, size, comm_name) in messages
    ]
    if not rows:
        return ""
    return reports.report(
        "warning: a message was sent, but never received.",
        rows,
        "Every send needs a receive with its tag. A larger message would have hung the job.",
    )
