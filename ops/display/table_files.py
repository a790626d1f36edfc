"""A table can be written as CSV, Markdown or LaTeX. Whatever text it holds stays text, and is never run as markup."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import polars as pl

# People read these columns to two decimals. Any other number is shown in full.
_ROUNDED_COLUMNS = ("mean", "low", "high", "change", "change_low", "change_high", "iqm", "percent_of_best", "score")

_FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"
_CONTROL_CHARACTER = r"[\x00-\x1f\x7f-\x9f]"
_MARKDOWN_MARK = r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])"  # an underscore inside a word is no mark
_LATEX_ESCAPES = {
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


def as_csv(table: pl.DataFrame) -> str:
    """Return a table as CSV. Text that starts like a formula gets an apostrophe, since a spreadsheet would run it."""
    escaped = table.with_columns(pl.col(pl.String).str.replace(_FORMULA_START, "'${1}"))
    return escaped.rename(lambda name: re.sub(_FORMULA_START, r"'\1", name)).write_csv()


def as_markdown(table: pl.DataFrame) -> str:
    """Return a table as Markdown, with its numbers aligned to the right."""
    header, *rows = cell_texts(table, _escape_markdown)
    alignments = ["---:" if dtype.is_numeric() else "---" for dtype in table.dtypes]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, alignments, *rows))


def as_latex(table: pl.DataFrame) -> str:
    """Return a table as a LaTeX `tabular`, which needs the package booktabs."""
    header, *rows = [" & ".join(row) + r" \\" for row in cell_texts(table, _escape_latex, minus="$-$")]
    alignments = "".join("r" if dtype.is_numeric() else "l" for dtype in table.dtypes)
    lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def cell_texts(table: pl.DataFrame, escape: Callable[[str], str] = str, minus: str = "-") -> Iterator[list[str]]:
    """Yield the header and then each row as text, with every cell on one line.

    Strings go through `escape`, and `minus` is written for the sign of a negative number.
    """

    def text_of(column: str, value: Any) -> str:
        if value is None:
            return ""
        if isinstance(value, str):
            return escape(_on_one_line(value))
        digits = f"{value:.2f}" if column in _ROUNDED_COLUMNS else str(value)
        return digits.replace("-", minus)

    yield [text_of(column, column) for column in table.columns]
    for row in table.iter_rows(named=True):
        yield [text_of(column, value) for column, value in row.items()]


def _on_one_line(text: str) -> str:
    words = re.sub(_CONTROL_CHARACTER, " ", text).split()
    return " ".join(words)


def _escape_markdown(text: str) -> str:
    with_backslashes = re.sub(_MARKDOWN_MARK, r"\\\g<0>", text)
    # These get entities, since Python-Markdown, unlike CommonMark, takes no backslash before them.
    return re.sub(r"[&<>~$]", lambda match: f"&#{ord(match[0])};", with_backslashes)


def _escape_latex(text: str) -> str:
    escaped = text.translate(str.maketrans(_LATEX_ESCAPES))
    return re.sub("-(?=-)", "-{}", escaped)  # LaTeX would join hyphens into a dash
