"""A table as CSV, Markdown or LaTeX. Whatever text it holds stays text."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import polars as pl

_LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*"},  # which the row before would take for its own options
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
}
MEASURES = ("mean", "low", "high", "change", "change_low", "change_high", "iqm", "percent_of_best", "score")
"""Columns that people read to two decimals. Any other number is shown in full."""


def as_csv(table: pl.DataFrame) -> str:
    """A spreadsheet would run text that starts like a formula, so that gets an apostrophe."""
    formula = r"^(\s*[=+\-@]|[\t\r])"
    safe = table.with_columns(pl.col(pl.String).str.replace(formula, "'${1}"))
    return safe.rename(lambda name: re.sub(formula, r"'\1", name)).write_csv()


def as_markdown(table: pl.DataFrame) -> str:
    header, *rows = cells(table, _markdown_text)
    rule = ["---:" if kind.is_numeric() else "---" for kind in table.dtypes]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def as_latex(table: pl.DataFrame) -> str:
    """It needs the package booktabs."""
    header, *rows = (" & ".join(row) + r" \\" for row in cells(table, _latex_text, "$-$"))
    columns = "".join("r" if kind.is_numeric() else "l" for kind in table.dtypes)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def cells(table: pl.DataFrame, escape: Callable[[str], str] = str, minus: str = "-") -> Iterator[list[str]]:
    """The header, and then each row, with every cell on one line."""

    def cell(column: str, value: Any) -> str:
        if isinstance(value, str):
            return escape(" ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", value).split()))
        text = "" if value is None else f"{value:.2f}" if column in MEASURES else str(value)
        return text.replace("-", minus)

    yield [cell(name, name) for name in table.columns]
    for row in table.iter_rows(named=True):
        yield [cell(*entry) for entry in row.items()]


def _markdown_text(text: str) -> str:
    """Python-Markdown, unlike CommonMark, takes no backslash before the marks that get entities."""
    marked = re.sub(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return re.sub(r"[&<>~$]", lambda found: f"&#{ord(found[0])};", marked)


def _latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))
