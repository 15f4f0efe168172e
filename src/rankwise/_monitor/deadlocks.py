"""Who waits for whom, and which waits can never end. In doubt, a wait can end."""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence, Set

from rankwise._core.native import ANY_SOURCE, ANY_TAG, HISTORY_LENGTH, Phase
from rankwise._monitor import reports
from rankwise._monitor.records import Endpoint, Heartbeat, Wait


class WaitForGraph:
    """`positions[comm][rank]` is the number of the last collective that the rank has entered."""

    def __init__(
        self, heartbeats: Mapping[int, Heartbeat], positions: Mapping[int, Mapping[int, int]]
    ) -> None:
        self.heartbeats, self._positions = heartbeats, positions
        self.ended = {rank for rank, heartbeat in heartbeats.items() if heartbeat.exit_state}
        self._awaited_in = functools.cache(self._awaited_in_collective)

    def awaited(self, rank: int, wait: Wait) -> frozenset[int]:
        """The ranks of which one has to act for the wait to end; none if data is in flight."""
        if wait.phase == Phase.SET_UP:
            return frozenset(wait.members) - {rank}
        if wait.phase == Phase.COLLECTIVE:
            return self._awaited_in(wait.comm, wait.number, wait.members)
        peers: set[int] = set()
        for endpoint in wait.endpoints:
            candidates = wait.members if endpoint.peer == ANY_SOURCE else [endpoint.peer]
            if any(self._has_match(rank, endpoint, peer) for peer in candidates):
                return frozenset()
            peers.update(candidates)
        return frozenset(peers)

    def _awaited_in_collective(
        self, comm: int, number: int, members: Sequence[int]
    ) -> frozenset[int]:
        positions = {member: self._positions.get(comm, {}).get(member, 0) for member in members}
        for member in members:
            for wait in self.heartbeats.get(member, Heartbeat()).waits:
                if wait.comm == comm and wait.phase == Phase.COLLECTIVE:
                    positions[member] = max(positions[member], wait.number)
        behind = frozenset(member for member in members if positions[member] < number)
        # A rank this far ahead cannot show that it made the same call, and it has done its part.
        return behind or frozenset(m for m in members if positions[m] >= number + HISTORY_LENGTH)

    def _has_match(self, rank: int, endpoint: Endpoint, peer: int) -> bool:
        heartbeat = self.heartbeats.get(peer, Heartbeat())
        return any(
            (other.comm, other.derivative) == (endpoint.comm, endpoint.derivative)
            and other.outgoing != endpoint.outgoing
            and other.peer in (rank, ANY_SOURCE)
            and (other.tag == endpoint.tag or ANY_TAG in (other.tag, endpoint.tag))
            for other in (
                *heartbeat.posted,
                *(other for wait in heartbeat.waits for other in wait.endpoints),
            )
        )

    def waits(self, ranks: Iterable[int]) -> list[tuple[int, Wait]]:
        return [(rank, wait) for rank in ranks for wait in self.heartbeats[rank].waits]

    def deadlocked(
        self, blocked: Set[int], exited: Set[int], grace: float
    ) -> list[tuple[int, Wait]]:
        """The waits that cannot end, given ranks that have long been `blocked` or `exited`."""
        waiters = collections.defaultdict(set)
        abandoned = []
        for rank, wait in self.waits(self.heartbeats):
            awaited = self.awaited(rank, wait)
            waiters[awaited].add(rank)
            if awaited and awaited <= exited and wait.age > grace:
                abandoned.append((rank, wait))

        # A rank can go on if any rank that it waits for can.
        stuck = {*blocked, *exited}
        waiting_for = collections.defaultdict(list)
        free = []
        for awaited, ranks in waiters.items():
            if not awaited or not awaited <= stuck:
                free.append(ranks)
            for other in awaited:
                waiting_for[other].append(ranks)
        while free:
            for rank in (free.pop() & stuck) - exited:
                stuck.remove(rank)
                free += waiting_for.pop(rank, [])
        return self.waits(sorted(stuck - exited)) or abandoned

    def report(self, headline: str, waits: Sequence[tuple[int, Wait]], advice: str) -> str:
        rows: list[tuple[int, Sequence[str]]] = []
        distinct, hints = set(), set()
        for rank, wait in waits:
            distinct.add(awaited := self.awaited(rank, wait))
            rows.append((rank, (*wait.label, f"{_waits_for(wait, awaited)} on {wait.comm_name}")))
            rows += [(rank, [_unexpected(endpoint)]) for endpoint in wait.unexpected]
            if wait.label.derivative or any(endpoint.derivative for endpoint in wait.unexpected):
                hints.add(reports.TIE_HINT)
        for rank in set().union(*distinct) - {rank for rank, _ in waits}:
            if rank in self.ended:
                rows.append((rank, ["has ended (sys.exit, or the end of its script)"]))
            else:
                own = [(rank, wait.label) for wait in self.heartbeats.get(rank, Heartbeat()).waits]
                rows += own or [(rank, ["is not in a rankwise call, or cannot be reached"])]
        return reports.report(headline, rows, advice, *hints)


def _peer(endpoint: Endpoint) -> str:
    return "any rank" if endpoint.peer == ANY_SOURCE else f"rank {endpoint.peer}"


def _tag(endpoint: Endpoint) -> str:
    return "any tag" if endpoint.tag == ANY_TAG else f"tag {endpoint.tag}"


def _waits_for(wait: Wait, awaited: frozenset[int]) -> str:
    if wait.endpoints:
        return "waits to " + " and to ".join(
            f"{'send to' if endpoint.outgoing else 'receive from'} "
            f"{_peer(endpoint)} with {_tag(endpoint)}"
            for endpoint in wait.endpoints
        )
    number = f" in call {wait.number}" * (wait.phase == Phase.COLLECTIVE)
    return f"waits for {reports.ranks(awaited) if awaited else 'data that is on its way'}{number}"


def _unexpected(endpoint: Endpoint) -> str:
    kind = "derivative" if endpoint.derivative else "message"
    return f"has not received a {kind} that came from rank {endpoint.peer} with {_tag(endpoint)}"
