"""These functions format tables and numbers as plain text. In a terminal, a missing value is shown as a dash."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

PERCENT_OF_BEST = "% of best is the mean return as a percentage of the most that one episode of this game can earn."


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Lay text out in columns. Nothing is wrapped or shortened, so paths and fingerprints can be copied."""
    all_rows = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*all_rows, strict=True)]

    lines = []
    for row in all_rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def number(value: float | None, form: str = ".2f") -> str:
    """Format a number that may be missing."""
    return "-" if value is None else format(value, form)


def format_small_number(value: float) -> str:
    """Format a number with two decimals, unless that would show a small one as zero."""
    return format(value, ".2g" if 0 < abs(value) < 0.005 else ".2f")


def format_interval(interval: Sequence[float] | None) -> str:
    """Format an interval, as in "0.33 to 0.70"."""
    if not interval:
        return "-"
    low, high = interval
    return f"{low:.2f} to {high:.2f}"


def format_estimate(estimate: Mapping[str, Any] | None) -> str:
    """Format an estimate's `mean`, with its `interval` if it has one, as in "0.52 (0.33 to 0.70)"."""
    if not estimate:
        return "-"
    mean = f"{estimate['mean']:.2f}"
    if not estimate["interval"]:
        return mean
    return f"{mean} ({format_interval(estimate['interval'])})"


def format_share(estimate: Mapping[str, Any] | None) -> str:
    """Format an estimate's `mean` in percent, with its `interval` if it has one, as in "52% (33% to 70%)"."""
    if not estimate:
        return "-"
    mean = f"{estimate['mean']:.0%}"
    if not estimate["interval"]:
        return mean
    low, high = estimate["interval"]
    return f"{mean} ({low:.0%} to {high:.0%})"


def typeset_estimate(estimate: Mapping[str, Any] | None, *, is_difference: bool = False) -> str:
    """Format an estimate for a paper, with true minus signs and a plus before a lead. A missing one is blank."""
    if not estimate:
        return ""
    text = format_small_number(estimate["mean"])
    if is_difference and estimate["mean"] > 0:
        text = f"+{text}"
    if estimate["interval"]:
        low, high = estimate["interval"]
        text += f" ({format_small_number(low)} to {format_small_number(high)})"
    return re.sub(r"(?<!e)-", "−", text)


def format_confidence(confidence: float) -> str:
    """Format an interval's confidence, as in "95%" or "98.33%", with more digits where it would round to 100%."""
    percent = 100 * confidence
    digits = 4 if percent < 99.99 else 7
    return f"{percent:.{digits}g}%"


def answer_in_words(answer: str) -> str:
    """Return a stored answer as people read it. "Not shown" means that the data doesn't prove it, and hides nothing."""
    return "unproven" if answer == "not shown" else answer


def counted(count: int, noun: str) -> str:
    """Put a count before a regular noun, as in "1 world" or "1,024 worlds"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(words: Iterable[str]) -> str:
    """Join words as a sentence does, as in "a, b and c"."""
    *earlier, last = words
    return f"{', '.join(earlier)} and {last}" if earlier else last
