"""Tables and numbers, as plain text for a terminal."""

from collections.abc import Iterable, Sequence
from typing import Any


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Plain columns. Nothing is wrapped or shortened, so paths and fingerprints can be copied."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def number(value: float | None, form: str = ".2f") -> str:
    return "-" if value is None else format(value, form)


def figure(value: float) -> str:
    """Give two decimals, unless that would show a small number as zero."""
    return format(value, ".2g" if 0 < abs(value) < 0.005 else ".2f")


def span(interval: Sequence[float] | None) -> str:
    return f"{interval[0]:.2f} to {interval[1]:.2f}" if interval else "-"


def share(row: dict[str, Any] | None) -> str:
    if not row:
        return "-"
    return f"{row['mean']:.0%}" + (" ({:.0%} to {:.0%})".format(*row["interval"]) if row["interval"] else "")


def spread(row: dict[str, Any] | None) -> str:
    return f"{row['mean']:.2f}" + (f" ({span(row['interval'])})" if row["interval"] else "") if row else "-"
