"""Finds the first collective call on which the ranks' histories differ."""

from collections.abc import Mapping

from rankwise._monitor import reports
from rankwise._monitor.records import History, RecordedCall

HEADLINE = "the ranks disagree about"
_LOOP_HINT = (
    "Another likely cause is a loop that stops on a rank's own norm, as the solvers of jax.scipy, "
    "diffrax and optimistix do by default. Use rw.linalg, and guard with rw.assert_same."
)
_RULE = "Every rank has to make the same collective calls in the same order."


def explain(histories: Mapping[int, History], *, compared: bool = False) -> str | None:
    """The report, if there is a mismatch. `compared` says that the ranks have just found one.

    Otherwise calls that are only pending are left to the ranks, which raise an exception that the
    program may catch.
    """
    by_number: dict[int, dict[int, RecordedCall]] = {}
    for rank, history in histories.items():
        for number, call in history.calls.items():
            by_number.setdefault(number, {})[rank] = call
    last = {rank: max(history.calls, default=0) for rank, history in histories.items()}
    shortest = min(
        (last[rank] for rank, history in histories.items() if history.ended), default=None
    )

    agreed = 0
    for number, calls in sorted(by_number.items()):
        differ = len({call.digest for call in calls.values()}) > 1
        if differ and (compared or not all(call.pending for call in calls.values())):
            exact = len({call.signature_hash for call in calls.values()}) > 1
            return _report(histories, calls, number, number if exact else agreed + 1, last)
        if shortest is not None and number > shortest:
            return _report(histories, calls, number, number, last)
        if len(calls) == len(histories):
            agreed = number
    return None


def _report(
    histories: Mapping[int, History],
    calls: dict[int, RecordedCall],
    number: int,
    first: int,
    last: dict[int, int],
) -> str:
    def cells(rank: int) -> tuple[str, ...]:
        if rank in calls:
            return calls[rank].label
        if last[rank] > number:
            return ("has gone on, and no longer remembers this call",)
        if not histories[rank].ended:
            return ("has not come to this call",)
        return ("has ended without this call (sys.exit, the end of its script, or a free)",)

    comm_name = next(iter(histories.values())).comm_name
    rows = [(rank, cells(rank)) for rank in histories]
    if first < number:
        return reports.report(
            f"{HEADLINE} one of calls {first} to {number} on {comm_name}. The call itself has "
            f"left the record; this is call {number}.",
            rows,
            f"{_RULE} Run with RANKWISE_CHECK=1 to stop at the very call.",
        )
    derivative = {rank in calls and calls[rank].label.derivative for rank in histories}
    texts = {call.label.call for call in calls.values()}
    unlike = len({call.signature_hash for call in calls.values()}) > 1
    return reports.report(
        f"{HEADLINE} call {number} on {comm_name}.",
        rows,
        f"{_RULE} Look for a branch on the rank.",
        reports.TIE_HINT * (len(derivative) > 1),
        "A leaf is constant on some ranks only. Pass rw.tie(tree, a differentiated value) on all."
        * (len(texts) > 1 and any("constant leaves" in text for text in texts)),
        _LOOP_HINT
        * (len(calls) < len(histories) or len({c.label.place for c in calls.values()}) > 1),
        "A rank without data cannot pass None: pass an array with the others' shape and dtype."
        * (len({text.endswith(" of None") for text in texts}) > 1),
        "Pytrees need the same keys in the same order on all ranks."
        * (len(texts) > 1 and any("{" in text for text in texts)),
        "These calls differ in a detail that is not shown: a leaf's key or shape, or the counts."
        * (unlike and len(texts) == 1),
    )
