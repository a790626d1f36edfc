"""A figure with the numbers that it shows. In a page it is a picture, and for a paper it is a set of files."""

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

# Without a date, the same plot is the same bytes.
_METADATA: dict[str, Any] = {"png": {"Software": None}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}


@dataclass(frozen=True)
class Plot:
    figure: Figure
    numbers: pl.DataFrame

    def __str__(self) -> str:
        return self._uri

    @cached_property
    def _uri(self) -> str:
        return figure_uri(self.figure)

    def files(self) -> dict[str, bytes]:
        """By suffix."""
        return {form: _saved(self.figure, form) for form in _METADATA} | {"csv": as_csv(self.numbers).encode()}


def estimates(rows: Iterable[tuple[Mapping[str, Any], Mapping[str, Any]]]) -> pl.DataFrame:
    """From what tells each row apart, and its `mean` and `interval`."""
    ends = ("low", "high")
    table = [
        {**keys, "mean": row["mean"], **dict(zip(ends, row["interval"] or (None, None), strict=True))}
        for keys, row in rows
    ]
    return pl.DataFrame(table, infer_schema_length=None)


def figure_uri(figure: Figure) -> str:
    return data_uri(_saved(figure, "png"), "png")


def _saved(figure: Figure, form: str) -> bytes:
    file = io.BytesIO()
    with mpl.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "craftline"}):  # many journals refuse Type 3 fonts
        figure.savefig(file, format=form, dpi=130, metadata=_METADATA[form])
    return file.getvalue()
