"""Finds the first collective call on which the ranks' logs differ."""

from collections.abc import Mapping

from rankwise._monitor import layout
from rankwise._monitor.records import Entry, Log

HEADLINE = "the ranks disagree about"
_RULE = "Every rank has to make the same collective calls in the same order."


def explain(logs: Mapping[int, Log], *, compared: bool = False) -> str | None:
    """The report, if there is a mismatch. `compared` says that the ranks have just found one.

    Otherwise calls that are only pending are left to the ranks, which raise an exception that the
    program may catch.
    """
    by_number: dict[int, dict[int, Entry]] = {}
    for rank, log in logs.items():
        for number, entry in log.entries.items():
            by_number.setdefault(number, {})[rank] = entry
    last = {rank: max(log.entries, default=0) for rank, log in logs.items()}
    shortest = min((last[rank] for rank, log in logs.items() if log.ended), default=None)

    agreed = 0
    for number, entries in sorted(by_number.items()):
        differ = len({entry.digest for entry in entries.values()}) > 1
        if differ and (compared or not all(entry.pending for entry in entries.values())):
            exact = len({entry.signature_hash for entry in entries.values()}) > 1
            return _report(logs, entries, number, number if exact else agreed + 1, last)
        if shortest is not None and number > shortest:
            return _report(logs, entries, number, number, last)
        if len(entries) == len(logs):
            agreed = number
    return None


def _report(
    logs: Mapping[int, Log],
    entries: dict[int, Entry],
    number: int,
    first: int,
    last: dict[int, int],
) -> str:
    def cells(rank: int) -> tuple[str, ...]:
        if rank in entries:
            return entries[rank].line
        if last[rank] > number:
            return ("has gone on, and no longer remembers this call",)
        if not logs[rank].ended:
            return ("has not come to this call",)
        return ("has ended without this call (sys.exit, the end of its script, or a free)",)

    title = next(iter(logs.values())).title
    rows = [(rank, cells(rank)) for rank in logs]
    if first < number:
        return layout.report(
            f"{HEADLINE} one of calls {first} to {number} on {title}. The call itself has left the "
            f"record; this is call {number}.",
            rows,
            f"{_RULE} Run with RANKWISE_CHECK=1 to stop at the very call.",
        )
    derivative = {rank in entries and entries[rank].line.derivative for rank in logs}
    unlike = len({entry.signature_hash for entry in entries.values()}) > 1
    return layout.report(
        f"{HEADLINE} call {number} on {title}.",
        rows,
        f"{_RULE} Look for a branch on the rank.",
        layout.TIE_HINT * (len(derivative) > 1),
        "These calls differ in a detail that is not shown: the shape of a leaf, or the counts."
        * (unlike and len({entry.line.call for entry in entries.values()}) == 1),
    )
