"""The look of a report."""

import itertools
from collections.abc import Iterable, Sequence

TIE_HINT = (
    "A rank has skipped a derivative that the others take. If its operand is a constant or a mere "
    "placeholder, make it depend on the differentiated values with rw.tie."
)


def ranks(numbers: Iterable[int]) -> str:
    """For instance "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(set(numbers))
    runs = [list(run) for _, run in itertools.groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    spans = [f"{run[0][1]}-{run[-1][1]}" if run[1:] else str(run[0][1]) for run in runs]
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(spans[:8])}{', ...' * (len(spans) > 8)}"


def report(headline: str, rows: Iterable[tuple[int, Sequence[str]]], *advice: str) -> str:
    """Ranks with the same cells share a row."""
    grouped: dict[tuple[str, ...], list[int]] = {}
    for rank, cells in sorted(rows, key=lambda row: row[0]):
        grouped.setdefault(tuple(cells), []).append(rank)
    table = [(ranks(numbers), *cells) for cells, numbers in grouped.items()]
    # A row's last cell sets no width, so a remark that stands alone leaves the columns narrow.
    columns = itertools.zip_longest(*(row[:-1] for row in table[:24]), fillvalue="")
    widths = [max(map(len, column)) for column in columns]
    lines = ["  " + "   ".join([*map(str.ljust, row[:-1], widths), row[-1]]) for row in table[:24]]
    if table[24:]:
        lines.append(f"  and {len(table[24:])} more rows")
    return "\n".join([f"rankwise: {headline}", *lines, *filter(None, advice)])
