"""Reads this rank's record of calls."""

import collections
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rankwise import _comm
from rankwise._comm import Group
from rankwise._core import mpi_library, native, sites
from rankwise._core.native import Phase
from rankwise._monitor import threads
from rankwise._monitor.records import Ending, Entry, Line, Log, Route, Status, Wait


def line_of(record: Any) -> Line:
    return Line(sites.description(record.signature_hash), sites.place(record.site))


def log_of(group: Group, *, ended: bool = False) -> Log:
    pending = [
        a for a in native.thread_states() if a.slot == group.slot and a.phase == Phase.COLLECTIVE
    ]
    entries = {
        a.number: Entry(a.digest, a.signature_hash, line_of(a), pending=True) for a in pending
    }
    for entry in native.history(group.slot, whole=True):
        entries[entry.number] = Entry(entry.digest, entry.signature_hash, line_of(entry))
    return Log(group.name, entries, ended)


def current_calls() -> list[Line]:
    return [line_of(activity) for activity in native.thread_states()]


def ending() -> Ending:
    tally = native.tally()
    unwaited = [line_of(request) for request in native.open_requests(unmatched=False)]
    return Ending(unwaited, tally.sent, tally.received, line_of(tally))


def _compact(members: Sequence[int]) -> Sequence[int]:
    step = members[1] - members[0] if len(members) > 1 else 1
    even = range(members[0], members[-1] + step, step or 1)
    return even if tuple(even) == members else members


def _routes(record: Any, group: Group) -> Iterator[Route]:
    for outgoing, peer, tag in (
        (True, record.dest, record.tag),
        (False, record.source, record.recvtag),
    ):
        if peer != native.NO_PEER:
            apart = bool(record.derivative) and group.owned
            yield Route(
                _name(group), apart, outgoing, group.members[peer] if peer >= 0 else peer, tag
            )


def _name(group: Group) -> int:
    """Before its first collective, a user's communicator is known only by its members."""
    return native.comm_state(group.slot).name or hash(group.members)


def _strays(group: Group, name: int, state: native.CommState) -> Iterator[Route]:
    mpi = mpi_library.start()
    status = mpi.Status()
    for derivative, handle in enumerate([state.messages, state.aside][: 1 + group.owned]):
        if handle and mpi_library.wrap(handle).Iprobe(status=status):
            yield Route(name, bool(derivative), False, group.members[status.source], status.tag)


class Observer:
    def __init__(self) -> None:
        self._first_seen: dict[tuple[int, int], float] = {}
        self._ticks: int | None = None
        self._reported: dict[int, int] = {}  # The last call reported, by slot, least recent first.
        self._checkpoints: list[tuple[int, list[tuple[int, int]]]] = []
        self._closed: list[tuple[int, int]] = []
        self._past: collections.deque[tuple[int, Log]] = collections.deque(maxlen=32)
        _comm.on_release.append(self._release)

    def status(self, *, ended: bool) -> Status:
        """What has changed since the last one, and what waits now."""
        now, activities = time.monotonic(), native.thread_states()
        earlier = self._first_seen
        self._first_seen = {
            (a.thread, a.episode): earlier.get((a.thread, a.episode), now) for a in activities
        }
        with _comm.lock:
            self._take_all_checkpoints()
            checkpoints, self._checkpoints = self._checkpoints, []
            closed, self._closed = self._closed, []
            waiting = [
                (a, group, _name(group), native.comm_state(a.slot))
                for a in activities
                if (a.thread, a.episode) in earlier
                and (group := _comm.groups.get(a.slot))
                and group.has_mpi
            ]
            offers = self._offers() if waiting or ended else ()
            routes = [
                tuple(_routes(a, g)) if a.phase == Phase.MESSAGES else () for a, g, *_ in waiting
            ]
        waits = tuple(
            Wait(
                episode=(a.thread, a.episode),
                age=now - earlier[a.thread, a.episode],
                line=line_of(a),
                phase=a.phase,
                comm=name,
                title=group.name,
                members=_compact(group.members),
                number=a.number,
                routes=own,
                strays=tuple(_strays(group, name, state)) if own else (),
            )
            for (a, group, name, state), own in zip(waiting, routes, strict=True)
        )
        before = self._ticks
        self._ticks = threads.ticks_if_blocked({a.thread for a in activities}) if waits else None
        idle = before is not None and self._ticks is not None and self._ticks - before <= 1
        parked = idle and len(waits) == len(activities)
        return Status(
            waits, parked, offers, tuple(checkpoints), tuple(closed), ending() if ended else None
        )

    def logs(self, names: Iterable[int], *, ended: bool) -> dict[int, Log]:
        wanted = set(names)
        with _comm.lock:
            found = {name: log for name, log in self._past if name in wanted}
            for group in _comm.groups.values():
                if (name := _name(group)) in wanted:
                    found[name] = log_of(group, ended=ended)
        return found

    def recent(self) -> list[int]:
        """The communicators that were last in use."""
        with _comm.lock:
            self._take_all_checkpoints()
            return [_name(_comm.groups[slot]) for slot in list(self._reported)[-8:]]

    def _offers(self) -> tuple[Route, ...]:
        requests = [r for r in native.open_requests(unmatched=True) if r.slot in _comm.groups]
        return tuple({route for r in requests for route in _routes(r, _comm.groups[r.slot])})

    def _take_all_checkpoints(self) -> None:
        for group in _comm.groups.values():
            self._take_checkpoints(group)

    def _take_checkpoints(self, group: Group) -> None:
        state, reported = native.comm_state(group.slot), self._reported.get(group.slot, 0)
        if state.calls > reported and state.name and group.size > 1:
            fresh = [e[:2] for e in native.history(group.slot, whole=False) if e.number > reported]
            self._checkpoints.append((state.name, fresh))
            self._reported.pop(group.slot, None)
            self._reported[group.slot] = max([reported, *(number for number, _ in fresh)])

    def _release(self, group: Group) -> None:
        self._take_checkpoints(group)
        if self._reported.pop(group.slot, None):
            self._closed.append((_name(group), group.size))
            self._past.append((_name(group), log_of(group, ended=True)))
