"""Who waits for whom, and which waits can never end. In doubt, a wait can end."""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence, Set

from rankwise._core.native import ANY_SOURCE, ANY_TAG, Phase
from rankwise._monitor import layout
from rankwise._monitor.records import Route, Status, Wait

_REMEMBERED = 256  # The length of the core's history.


class Graph:
    """`positions[comm][rank]` is the number of the last collective that the rank has entered."""

    def __init__(
        self, statuses: Mapping[int, Status], positions: Mapping[int, Mapping[int, int]]
    ) -> None:
        self.statuses, self._positions = statuses, positions
        self.ended = {rank for rank, status in statuses.items() if status.ending}
        self._awaited_in = functools.cache(self._awaited_in_collective)

    def awaited(self, rank: int, wait: Wait) -> frozenset[int]:
        """The ranks of which one has to act for the wait to end; none if data is on its way."""
        if wait.phase == Phase.SET_UP:
            return frozenset(wait.members) - {rank}
        if wait.phase == Phase.COLLECTIVE:
            return self._awaited_in(wait.comm, wait.number, wait.members)
        peers: set[int] = set()
        for route in wait.routes:
            candidates = wait.members if route.peer == ANY_SOURCE else [route.peer]
            if any(self._offered(rank, route, peer) for peer in candidates):
                return frozenset()
            peers.update(candidates)
        return frozenset(peers)

    def _awaited_in_collective(
        self, comm: int, number: int, members: Sequence[int]
    ) -> frozenset[int]:
        positions = {member: self._positions.get(comm, {}).get(member, 0) for member in members}
        for member in members:
            for wait in self.statuses.get(member, Status()).waits:
                if wait.comm == comm and wait.phase == Phase.COLLECTIVE:
                    positions[member] = max(positions[member], wait.number)
        behind = frozenset(member for member in members if positions[member] < number)
        # A rank this far ahead cannot show that it made the same call, and it has done its part.
        return behind or frozenset(m for m in members if positions[m] >= number + _REMEMBERED)

    def _offered(self, rank: int, route: Route, peer: int) -> bool:
        status = self.statuses.get(peer, Status())
        return any(
            (other.comm, other.derivative) == (route.comm, route.derivative)
            and other.outgoing != route.outgoing
            and other.peer in (rank, ANY_SOURCE)
            and (other.tag == route.tag or ANY_TAG in (other.tag, route.tag))
            for other in (
                *status.offers,
                *(other for wait in status.waits for other in wait.routes),
            )
        )

    def waits(self, ranks: Iterable[int]) -> list[tuple[int, Wait]]:
        return [(rank, wait) for rank in ranks for wait in self.statuses[rank].waits]

    def hopeless(
        self, parked: Set[int], settled: Set[int], patience: float
    ) -> list[tuple[int, Wait]]:
        """The waits that cannot end, given ranks that are long `parked` or ended (`settled`)."""
        waiters = collections.defaultdict(set)
        abandoned = []
        for rank, wait in self.waits(self.statuses):
            awaited = self.awaited(rank, wait)
            waiters[awaited].add(rank)
            if awaited and awaited <= settled and wait.age > patience:
                abandoned.append((rank, wait))

        # A rank can go on if any rank that it waits for can.
        stuck = {*parked, *settled}
        rescues = collections.defaultdict(list)
        free = []
        for awaited, ranks in waiters.items():
            if not awaited or not awaited <= stuck:
                free.append(ranks)
            for other in awaited:
                rescues[other].append(ranks)
        while free:
            for rank in (free.pop() & stuck) - settled:
                stuck.remove(rank)
                free += rescues.pop(rank, [])
        return self.waits(sorted(stuck - settled)) or abandoned

    def report(self, headline: str, waits: Sequence[tuple[int, Wait]], advice: str) -> str:
        rows: list[tuple[int, Sequence[str]]] = []
        distinct, hints = set(), set()
        for rank, wait in waits:
            distinct.add(awaited := self.awaited(rank, wait))
            rows.append((rank, (*wait.line, f"{_waits_for(wait, awaited)} on {wait.title}")))
            rows += [(rank, [_stray(route)]) for route in wait.strays]
            if wait.line.derivative or any(route.derivative for route in wait.strays):
                hints.add(layout.TIE_HINT)
        for rank in set().union(*distinct) - {rank for rank, _ in waits}:
            if rank in self.ended:
                rows.append((rank, ["has ended (sys.exit, or the end of its script)"]))
            else:
                own = [(rank, wait.line) for wait in self.statuses.get(rank, Status()).waits]
                rows += own or [(rank, ["is not in a rankwise call, or cannot be reached"])]
        return layout.report(headline, rows, advice, *hints)


def _tag(route: Route) -> str:
    return "any tag" if route.tag == ANY_TAG else f"tag {route.tag}"


def _waits_for(wait: Wait, awaited: frozenset[int]) -> str:
    if wait.routes:
        return "waits to " + " and to ".join(
            f"{'send to' if route.outgoing else 'receive from'} "
            f"{'any rank' if route.peer == ANY_SOURCE else f'rank {route.peer}'} with {_tag(route)}"
            for route in wait.routes
        )
    number = f" in call {wait.number}" * (wait.phase == Phase.COLLECTIVE)
    return f"waits for {layout.ranks(awaited) if awaited else 'data that is on its way'}{number}"


def _stray(route: Route) -> str:
    kind = "derivative" if route.derivative else "message"
    return f"has not received a {kind} that came from rank {route.peer} with {_tag(route)}"
