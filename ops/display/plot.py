"""A plot keeps a way to draw a figure, with the numbers that it shows, so that it can be drawn at any width.

In a page it is two pictures, one of them for a phone. For a paper it is a set of files.
"""

import io
import math
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import matplotlib as mpl
import polars as pl
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from ops.display.names import DisplayNames
from ops.display.pages import data_uri
from ops.display.table_files import as_csv
from resources.errors import BadInput

# These leave out the date and the library's version, so that the same plot is the same bytes.
_METADATA_BY_FORMAT: dict[str, Any] = {"png": {"Software": None}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}

# Widths are in inches.
PAGE_WIDTH = 8.5
_PHONE_WIDTH = 3.4
_LEAST_WIDTH = 2
_GREATEST_WIDTH = 20
_INCHES_BY_UNIT = {"": 1, "in": 1, "cm": 1 / 2.54, "mm": 1 / 25.4, "pt": 1 / 72.27}  # LaTeX's point

_SCREEN_DPI = 130
_PHONE_DPI = 200
_PRINT_DPI = 300
_CHARACTER_WIDTH = 0.6  # on average, as a share of the text's size
_LEGEND_MARK = 5  # the room for an entry's mark and spacing, in characters


@dataclass(frozen=True)
class PlotStyle:
    """A `PlotStyle` says how wide a figure is, in inches, and what its agents are called. Text sizes follow."""

    width: float = PAGE_WIDTH
    names: DisplayNames = field(default_factory=DisplayNames)

    @property
    def text_size(self) -> int:
        """All of a figure's text has this size, in points."""
        if self.width < 5:
            return 8
        return 9 if self.width < 7.5 else 10

    @property
    def line_height(self) -> float:
        """A line of text takes this many inches. Heights are counted in lines, so that they follow the text."""
        return 1.3 * self.text_size / 72

    def characters_in(self, share: float) -> int:
        """Return about how many characters fit in a share of the width."""
        return max(int(share * self.width * 72 / (_CHARACTER_WIDTH * self.text_size)), 1)

    def wrapped(self, text: str, share: float) -> str:
        """Break text into lines that fit in a share of the width."""
        return textwrap.fill(text, self.characters_in(share))

    def panels_across(self, panel_count: int, most: int, least_width: float = 1.6) -> int:
        """Return how many panels to put side by side: up to `most`, and each at least `least_width` inches wide."""
        return max(min(panel_count, most, int(self.width / least_width)), 1)

    def figure(self, lines: float) -> Figure:
        """Make an empty figure that is as high as so many lines of text. A legend and a title add their own room."""
        return Figure((self.width, lines * self.line_height), layout="constrained")

    def add_legend(self, figure: Figure, handles: Mapping[str, Artist], *, renames: bool = True) -> None:
        """Put a legend above a figure, in as many columns as fit. `handles` are by name."""
        labels = [self.wrapped(self.names.within(name) if renames else name, 0.85) for name in handles]
        if not labels:
            return
        room = self.characters_in(1)
        column_widths = [min(len(label), room) + _LEGEND_MARK for label in labels]
        columns = len(labels) if sum(column_widths) <= room else max(room // max(column_widths), 1)

        legend = figure.legend(
            list(handles.values()),
            labels,
            loc="outside upper center",
            ncols=columns,
            frameon=False,
            fontsize=self.text_size,
            handlelength=1.8,
            handletextpad=0.4,
            columnspacing=1.2,
            labelspacing=0.3,
            borderpad=0,
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
        rows = math.ceil(len(labels) / columns) + "".join(labels).count("\n")
        figure.set_figheight(figure.get_figheight() + (rows + 0.5) * self.line_height)


def parse_width(width: float | str) -> float:
    """Return a width in inches, from a number of them or from a length such as "8.5cm" or "241pt"."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(in|cm|mm|pt|)", str(width).strip().lower())
    inches = float(match[1]) * _INCHES_BY_UNIT[match[2]] if match else 0
    if not _LEAST_WIDTH <= inches <= _GREATEST_WIDTH:
        raise BadInput(
            f"The width {width} must be a length from {_LEAST_WIDTH} to {_GREATEST_WIDTH} inches, as in 3.25in, 8.5cm "
            "or 241pt. In LaTeX, \\the\\columnwidth prints a column's.",
            field="width",
        )
    return inches


@dataclass(frozen=True, repr=False)
class Plot:
    """A `Plot` has a `figure` and its `numbers`. As a string it is a data URI, which a page can use as a `src`."""

    draw: Callable[[PlotStyle], Figure]
    numbers: pl.DataFrame
    title: Callable[[DisplayNames], str] = lambda names: ""
    style: PlotStyle = field(default_factory=PlotStyle)

    def styled(self, style: PlotStyle) -> Self:
        """Return the same plot, at another width or with other names."""
        return replace(self, style=style)

    def titled(self, title: Callable[[DisplayNames], str]) -> Self:
        """Return the same plot, with a line above it that says what it is about."""
        return replace(self, title=title)

    @cached_property
    def figure(self) -> Figure:
        """The matplotlib figure is drawn when it is first needed."""
        figure = self.draw(self.style)
        _add_title(figure, self.title(self.style.names), self.style)
        _set_text_style(figure, self.style.text_size)

        layout = figure.get_layout_engine()
        if layout:  # fitting the margins once saves a whole trial drawing for each format
            layout.execute(figure)
            figure.set_layout_engine(None)
        return figure

    @cached_property
    def phone_uri(self) -> str:
        """On a phone, a page shows this data URI, of the plot drawn so narrow that its text stays readable."""
        narrow = self.styled(replace(self.style, width=_PHONE_WIDTH))
        return data_uri(_encode(narrow.figure, "png", _PHONE_DPI), "png")

    def files(self) -> dict[str, bytes]:
        """Return the figure as PNG, PDF and SVG, and the numbers as CSV, by file suffix."""
        dpi = _SCREEN_DPI if self.style.width == PAGE_WIDTH else _PRINT_DPI
        files = {file_format: _encode(self.figure, file_format, dpi) for file_format in _METADATA_BY_FORMAT}
        files["csv"] = as_csv(self.numbers).encode()
        return files

    def __str__(self) -> str:
        return self._uri

    def __repr__(self) -> str:
        return f"<Plot of {len(self.numbers)} rows, {self.style.width:g} inches wide>"

    def _repr_png_(self) -> bytes:
        return _encode(self.figure, "png")

    @cached_property
    def _uri(self) -> str:
        return figure_uri(self.figure)


def _add_title(figure: Figure, title: str, style: PlotStyle) -> None:
    """Put a title above a figure. It goes into the legend if there is one, since the two would overlap."""
    if not title:
        return
    wrapped = style.wrapped(title, 0.95)
    if figure.legends:
        figure.legends[0].set_title(wrapped, prop=FontProperties(size=style.text_size))
        figure.legends[0].get_title().set(parse_math=False, multialignment="center")
    else:
        figure.suptitle(wrapped)
    figure.set_figheight(figure.get_figheight() + (wrapped.count("\n") + 1) * style.line_height)


def _set_text_style(figure: Figure, size: int) -> None:
    """Give all titles, labels and ticks one size. Matplotlib's settings won't do, since threads share them."""
    texts = list(figure.texts)
    for axes in figure.axes:
        axes.tick_params(labelsize=size)
        texts += [axes.title, axes.xaxis.label, axes.yaxis.label, axes.xaxis.offsetText, axes.yaxis.offsetText]
        texts += axes.texts
    for text in texts:
        text.set(fontsize=size, parse_math=False)  # a user's $ is no formula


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


def _encode(figure: Figure, file_format: str, dpi: int = _SCREEN_DPI) -> bytes:
    file = io.BytesIO()
    with mpl.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "craftline"}):  # many journals refuse Type 3 fonts
        figure.savefig(file, format=file_format, dpi=dpi, metadata=_METADATA_BY_FORMAT[file_format])
    return file.getvalue()
