"""A plot keeps a figure with the numbers that it shows. In a page it is a picture, and for a paper a set of files."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import matplotlib as mpl
import polars as pl
from matplotlib.figure import Figure

from ops.display.pages import data_uri
from ops.display.table_files import as_csv

# These leave out the date and the library's version, so that the same plot is the same bytes.
_METADATA_BY_FORMAT: dict[str, Any] = {"png": {"Software": None}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}


@dataclass(frozen=True)
class Plot:
    """A `Plot` is a figure and its numbers. As a string it is a data URI, so a page can use it as an image's `src`."""

    figure: Figure
    numbers: pl.DataFrame

    def __str__(self) -> str:
        return self._uri

    @cached_property
    def _uri(self) -> str:
        return figure_uri(self.figure)

    def files(self) -> dict[str, bytes]:
        """Return the figure as PNG, PDF and SVG, and the numbers as CSV, by file suffix."""
        files = {file_format: _encode(self.figure, file_format) for file_format in _METADATA_BY_FORMAT}
        files["csv"] = as_csv(self.numbers).encode()
        return files


def estimates_table(rows: Iterable[tuple[Mapping[str, Any], Mapping[str, Any]]]) -> pl.DataFrame:
    """Make a plot's table of numbers, which ends in the columns `mean`, `low` and `high`.

    Each of `rows` is a pair: the columns that tell the row apart, and an estimate with a `mean` and an `interval`.
    """
    table = []
    for key_columns, estimate in rows:
        low, high = estimate["interval"] or (None, None)
        table.append({**key_columns, "mean": estimate["mean"], "low": low, "high": high})
    return pl.DataFrame(table, infer_schema_length=None)


def figure_uri(figure: Figure) -> str:
    """Return a figure as the data URI of a PNG."""
    return data_uri(_encode(figure, "png"), "png")


def _encode(figure: Figure, file_format: str) -> bytes:
    file = io.BytesIO()
    with mpl.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "craftline"}):  # many journals refuse Type 3 fonts
        figure.savefig(file, format=file_format, dpi=130, metadata=_METADATA_BY_FORMAT[file_format])
    return file.getvalue()
