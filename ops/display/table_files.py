"""A table can be written as CSV, Markdown or LaTeX. Whatever text it holds stays text, and is never run as markup."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import polars as pl

from ops.display.markup import escape_latex, escape_markdown, on_one_line
from ops.display.text import table as plain_table

# People read these columns to two decimals. Any other number is shown in full.
_ROUNDED_COLUMNS = (
    *("mean", "low", "high", "change", "change_low", "change_high", "lead", "lead_low", "lead_high"),
    *("iqm", "percent_of_best", "score"),
)

_FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"


@dataclass(frozen=True)
class TextTable:
    """A `TextTable` is a table for people, whose cells are text. A negative number in it has a true minus sign."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    alignments: str  # "l" or "r" for each column
    title: str = ""
    notes: Sequence[str] = ()  # short lines that go under it

    @classmethod
    def of(cls, table: pl.DataFrame, minus: str = "−") -> Self:
        """Format a frame, with its numbers aligned to the right."""
        header, *rows = cell_texts(table, minus)
        return cls(header, rows, "".join("r" if dtype.is_numeric() else "l" for dtype in table.dtypes))

    def as_text(self) -> str:
        """Return the table for a terminal."""
        header, *rows = self._cells(str)
        lines = [self.title, plain_table(header, rows), *self.notes]
        return "".join(f"{line}\n" for line in lines if line).replace("−", "-")

    def as_markdown(self) -> str:
        """Return the table as Markdown, with its title and its notes as paragraphs."""
        header, *rows = self._cells(escape_markdown)
        rules = ["---:" if alignment == "r" else "---" for alignment in self.alignments]
        paragraphs = ["\n".join(f"| {' | '.join(row)} |" for row in (header, rules, *rows))]
        if self.title:
            paragraphs.insert(0, f"**{escape_markdown(self.title)}**")
        if self.notes:
            paragraphs.append(escape_markdown(" ".join(self.notes)))
        return "\n\n".join(paragraphs) + "\n"

    def as_latex(self) -> str:
        """Return the table as one LaTeX `tabular`, which needs the package booktabs."""
        header, *rows = [" & ".join(row) + r" \\" for row in self._cells(escape_latex)]
        across = rf"\multicolumn{{{len(self.header)}}}{{l}}"

        lines = [rf"\begin{{tabular}}{{{self.alignments}}}"]
        if self.title:
            lines.append(rf"{across}{{\textbf{{{escape_latex(self.title)}}}}} \\")
        lines += [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        lines += [rf"{across}{{\footnotesize {escape_latex(note)}}} \\" for note in self.notes]
        return "\n".join([*lines, r"\end{tabular}", ""])

    def _cells(self, escape: Callable[[str], str]) -> list[list[str]]:
        return [[escape(on_one_line(cell)) for cell in row] for row in (self.header, *self.rows)]


def as_csv(table: pl.DataFrame) -> str:
    """Return a table as CSV. Text that starts like a formula gets an apostrophe, since a spreadsheet would run it."""
    escaped = table.with_columns(pl.col(pl.String).str.replace(_FORMULA_START, "'${1}"))
    return escaped.rename(lambda name: re.sub(_FORMULA_START, r"'\1", name)).write_csv()


def as_markdown(table: pl.DataFrame) -> str:
    """Return a table as Markdown, with its numbers aligned to the right."""
    return TextTable.of(table, minus="-").as_markdown()


def as_latex(table: pl.DataFrame) -> str:
    """Return a table as a LaTeX `tabular`, which needs the package booktabs."""
    return TextTable.of(table).as_latex()


def cell_texts(table: pl.DataFrame, minus: str = "-") -> Iterator[list[str]]:
    """Yield the header and then each row as text, with every cell on one line.

    `minus` is written for the sign of a negative number.
    """

    def text_of(column: str, value: Any) -> str:
        if value is None:
            return ""
        if isinstance(value, str):
            return on_one_line(value)
        digits = f"{value:.2f}" if column in _ROUNDED_COLUMNS else str(value)
        return digits.replace("-", minus)

    yield [text_of(column, column) for column in table.columns]
    for row in table.iter_rows(named=True):
        yield [text_of(column, value) for column, value in row.items()]
