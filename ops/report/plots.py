"""The studies share these plots, and the pieces that their own are drawn with.

First come plots of estimates, then plots of training, then the thumbnails of Dagster's UI, and last the pieces.

A *player* is whatever chose the actions: an *arm*, which is one of the agents that the study compares, or a *reference*
such as random play, which gives the returns a scale. A *condition* is a change that trained policies meet only in
evaluation, such as another game. A *sweep* runs an experiment with several values of some keys. A `Plot` is a way to
draw a figure in any `PlotStyle`, with the table of numbers that it shows. Heights are in lines of text.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from matplotlib.typing import ColorType

from ops.display.names import DisplayNames
from ops.display.plot import Plot, PlotStyle, estimates_table, figure_uri
from ops.display.text import format_confidence
from ops.evaluation.comparison import ONE_CLAIM
from ops.policies.arms import ARMS, ONLINE, arm_of
from ops.settings import format_value

EstimateRow = Mapping[str, Any]
"""Such a row has a `mean`, an `interval` or None, and perhaps `seed_means`. Each study adds keys of its own."""

TrainingCurves = Mapping[str, Sequence[pl.DataFrame]]
"""Each arm has a table for each training seed. Its first column is `step`, and the others are what training logged."""

_COLOURS = {
    **{arm.name: arm.colour for arm in ARMS.values()},
    "ppo": "#333333",
    "llm": "#999933",
    "skills": "#999933",
    "random": "#888888",
}
_PALETTE = tuple(dict.fromkeys(_COLOURS.values()))  # for names that have no colour above

# Each panel's title, by the column that it shows.
_PPO_PANELS = {"episode_return": "Return of training episodes", "entropy": "Entropy", "value_loss": "Value loss"}
_AWR_PANELS = {
    "negative_log_likelihood": "Training negative log-likelihood",
    "explained_variance": "Training explained variance",
    "effective_sample_share": "Effective sample size, share",
    "validation_negative_log_likelihood": "Held-out negative log-likelihood",
    "validation_explained_variance": "Held-out explained variance",
    "clipped_share": "Clipped weights, share",
}
_MOST_LEARNER_PANELS = 12  # for a user's own learner
_CONDITIONS_ACROSS = 4
_LABELS_SHARE = 0.45  # of the width, at most, for the names of rows
_MOST_SWEEP_TICKS = 8  # with more values than this, they don't each get a tick
_LOG_RATIO = 20  # from the least swept value to the greatest, at which the axis turns logarithmic


def interval_plot(
    rows: Mapping[str, EstimateRow],
    label: str,
    *,
    mark_zero: bool = False,
    confidence: float = ONE_CLAIM.confidence,
) -> Plot:
    """Draw each named row as a diamond at its mean, a line for its interval, and a ring for each seed.

    A row has the colour of its `player`, or else of the first word of its name.
    """

    def draw(style: PlotStyle) -> Figure:
        names, row_height = _row_names(rows, style)
        figure = style.figure(3.5 + row_height * len(rows))
        axes = style_axes(figure.subplots())
        for position, (name, row) in enumerate(rows.items()):
            player = row.get("player", name.split()[0])
            colour = _COLOURS.get(arm_of(player), _COLOURS["ppo"])
            _draw_estimate(axes, position, row, row.get("seed_means", []), colour, style)

        if mark_zero:
            axes.axvline(0, color="black", linewidth=0.8)
        axes.set_yticks(range(len(rows)), names, parse_math=False)
        axes.set(xlabel=style.wrapped(label, 1 - _LABELS_SHARE), ylim=(len(rows) - 0.5, -0.5))
        has_seeds = any(row.get("seed_means") for row in rows.values())
        _add_legend_of_marks(figure, style, rows.values(), confidence, has_seeds=has_seeds)
        return figure

    return Plot(draw, estimates_table(({"name": name}, row) for name, row in rows.items()))


def conditions_plot(conditions: Mapping[str, Mapping[str, EstimateRow]]) -> Plot:
    """Draw each player's mean return, in a panel for each condition, all on one scale."""
    players = list(next(iter(conditions.values())))
    numbers = []
    for condition, rows in conditions.items():
        numbers += [({"condition": condition, "player": player}, row) for player, row in rows.items()]

    def draw(style: PlotStyle) -> Figure:
        names, row_height = _row_names(players, style)
        across = style.panels_across(len(conditions), _CONDITIONS_ACROSS)
        down = math.ceil(len(conditions) / across)
        figure = style.figure(1.5 + down * (3.5 + row_height * len(players)))
        for panel, (condition, rows) in enumerate(conditions.items()):
            first_axes = figure.axes[0] if panel > 0 else None
            axes = style_axes(figure.add_subplot(down, across, panel + 1, sharex=first_axes))
            for player, row in rows.items():
                _draw_estimate(axes, players.index(player), row, [], _colour_among(player, players), style)

            is_leftmost = panel % across == 0
            axes.set_yticks(range(len(players)), names if is_leftmost else [], parse_math=False)
            axes.set_ylim(len(players) - 0.5, -0.5)
            axes.set_title(style.wrapped(style.names.of(condition), 0.65 / across))

        figure.supxlabel("mean return")
        _add_legend_of_marks(figure, style, [row for _, row in numbers], ONE_CLAIM.confidence, has_seeds=False)
        return figure

    return Plot(draw, estimates_table(numbers))


def _row_names(names: Iterable[str], style: PlotStyle) -> tuple[list[str], float]:
    """Return the text beside each row, and the height of a row."""
    texts = [style.wrapped(style.names.within(name), _LABELS_SHARE) for name in names]
    most_lines = max(text.count("\n") + 1 for text in texts)
    spacing = 0.1 if style.width < 5 else 0.8  # a column of a paper has no room to spare
    return texts, most_lines + spacing


def _draw_estimate(
    axes: Axes, position: int, row: EstimateRow, seed_means: Sequence[float], colour: str, style: PlotStyle
) -> None:
    if row["interval"]:
        axes.plot(row["interval"], [position] * 2, color=colour, linewidth=0.2 * style.text_size)
    ring_size = 0.5 * style.text_size
    axes.plot(
        seed_means, [position] * len(seed_means), "o", color=colour, markerfacecolor="white", markersize=ring_size
    )
    axes.plot(row["mean"], position, "D", color=colour, markersize=0.6 * style.text_size)


def _add_legend_of_marks(
    figure: Figure, style: PlotStyle, rows: Iterable[EstimateRow], confidence: float, *, has_seeds: bool
) -> None:
    colour = _COLOURS["ppo"]
    size = 0.5 * style.text_size
    marks = {"mean": Line2D([], [], color=colour, linestyle="", marker="D", markersize=size)}
    if any(row["interval"] for row in rows):
        marks[f"{format_confidence(confidence)} interval"] = Line2D([], [], color=colour)
    if has_seeds:
        ring = Line2D([], [], color=colour, linestyle="", marker="o", markersize=size, markerfacecolor="white")
        marks["one seed"] = ring
    style.add_legend(figure, marks, renames=False)


def curves_plot(curves: Mapping[str, Sequence[EstimateRow]]) -> Plot:
    """Draw evaluated returns against each point's training `step`. Each name starts with that of its player.

    PPO counts environment steps and offline learners count gradient steps, so each kind has a panel.
    """
    names_by_unit: dict[str, list[str]] = {}
    for name in curves:
        is_ppo = name.split()[0] == "ppo" or name.startswith(ONLINE)
        names_by_unit.setdefault("environment steps" if is_ppo else "gradient steps", []).append(name)

    def draw(style: PlotStyle) -> Figure:
        figure = style.figure(15)
        [panels] = figure.subplots(1, len(names_by_unit), sharey=True, squeeze=False)
        lines = {}
        for axes, (unit, names) in zip(panels, names_by_unit.items(), strict=True):
            for name in names:
                colour = _COLOURS.get(arm_of(name))
                lines[name] = _draw_line_in_band(axes, curves[name], "step", _line_format(name), color=colour)
            _abbreviate_x_ticks(axes)
            style_axes(axes).set_xlabel(unit)
        panels[0].set_ylabel("mean return")
        style.add_legend(figure, lines)
        return figure

    return Plot(draw, _series_numbers(curves, "step"))


def _line_format(player: str) -> str:
    """Return a dashed line for an online arm, since it has its offline arm's colour."""
    return ".--" if player.startswith(ONLINE) else ".-"


def bands_plot(series: Mapping[str, Sequence[EstimateRow]], across: str, xlabel: str, ylabel: str) -> Plot:
    """Draw each named series as a line in a band. `across` is the key of its points that goes on the x axis."""

    def draw(style: PlotStyle) -> Figure:
        figure = style.figure(17)
        axes = figure.subplots()
        lines = draw_bands(axes, series, across)
        _abbreviate_x_ticks(axes)
        axes.set(xlabel=xlabel, ylabel=ylabel)
        style.add_legend(figure, {name: line for name, line in zip(series, lines, strict=True) if series[name]})
        return figure

    return Plot(draw, _series_numbers(series, across))


def sweep_plot(points: Sequence[EstimateRow], key: str, label: str, *, mark_zero: bool = False) -> Plot:
    """Draw each `player`'s curve against the `value` of a swept key, in a panel for each `group` of the other keys."""
    groups = list(dict.fromkeys(point["group"] for point in points))
    players = list(dict.fromkeys(point["player"] for point in points))
    values = sorted({point["value"] for point in points})

    def draw(style: PlotStyle) -> Figure:
        across = style.panels_across(len(groups), most=2 if len(groups) == 4 else 3, least_width=2.2)
        down = math.ceil(len(groups) / across)
        figure = style.figure(3 + 14 * down)

        lines: dict[str, Line2D] = {}  # one of each player, for the legend
        for panel, group in enumerate(groups):
            first_axes = figure.axes[0] if panel > 0 else None
            axes = style_axes(figure.add_subplot(down, across, panel + 1, sharey=first_axes))
            for player in players:
                curve = [point for point in points if point["group"] == group and point["player"] == player]
                curve.sort(key=lambda point: point["value"])
                colour = _colour_among(player, players)
                lines[player] = _draw_line_in_band(axes, curve, "value", _line_format(player), color=colour)
            if mark_zero:
                axes.axhline(0, color="black", linewidth=0.8)
            _mark_swept_values(axes, values)
            axes.set_title(style.wrapped(group, 0.8 / across))

        _zoom_to_the_data(figure.axes[0], points, with_zero=mark_zero)
        figure.supxlabel(key)
        figure.supylabel(label)
        style.add_legend(figure, lines)
        return figure

    numbers = [({"group": point["group"], "player": point["player"], key: point["value"]}, point) for point in points]
    return Plot(draw, estimates_table(numbers))


def condition_title(condition: str | None, changes: str = "") -> Callable[[DisplayNames], str]:
    """Return a plot's title, which names the condition that it shows and says what that `changes`."""
    if condition is None:
        return lambda names: "Under no condition: played as in training"
    return lambda names: f"Under the condition {names.of(condition)}" + (f", with {changes}" if changes else "")


def _mark_swept_values(axes: Axes, sorted_values: Sequence[float]) -> None:
    least = sorted_values[0]
    greatest = sorted_values[-1]
    if least > 0 and greatest / least >= _LOG_RATIO:
        axes.set_xscale("log")
        axes.minorticks_off()
    if len(sorted_values) <= _MOST_SWEEP_TICKS:
        axes.set_xticks(sorted_values, [format_value(value) for value in sorted_values])


def _zoom_to_the_data(axes: Axes, points: Sequence[EstimateRow], *, with_zero: bool) -> None:
    """Narrow the y axis, since a band over three seeds can be far wider than the data, which it would squash."""
    heights = [0] if with_zero else []
    for point in points:
        heights += [point["mean"], *point.get("seed_means", ())]
    padding = 0.5 * np.ptp(heights)
    if padding:
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, min(heights) - padding), min(high, max(heights) + padding))


def _series_numbers(series: Mapping[str, Sequence[EstimateRow]], x_key: str) -> pl.DataFrame:
    numbers = []
    for name, points in series.items():
        numbers += [({"name": name, x_key: point[x_key]}, point) for point in points]
    return estimates_table(numbers)


def _colour_among(player: str, players: Sequence[str]) -> str:
    """Return the player's usual colour if all `players` have one. A further study's players get theirs by position."""
    if all(arm_of(name) in _COLOURS for name in players):
        return _COLOURS[arm_of(player)]
    return _PALETTE[players.index(player) % len(_PALETTE)]


def ppo_plot(curves: TrainingCurves) -> Plot:
    """Draw PPO's return, entropy and value loss, with a line for each seed of each arm, or the one line of `ppo`."""
    return _training_plot(curves, _PPO_PANELS, "environment steps")


def awr_plot(curves: TrainingCurves) -> Plot:
    """Draw offline training, with a line for each seed of each arm. A user's own learner shows what it logged."""
    return _training_plot(curves, _offline_panels(curves), "gradient steps")


def _training_plot(curves: TrainingCurves, panels: Mapping[str, str], unit: str) -> Plot:
    """Draw a panel for each logged column. `panels` has their titles."""

    def draw(style: PlotStyle) -> Figure:
        across = style.panels_across(len(panels), most=3)
        down = math.ceil(len(panels) / across)
        figure = style.figure(2 + 11 * down)

        lines = {}  # one of each arm, for the legend
        for number, (column, title) in enumerate(panels.items(), start=1):
            axes = _style_training_panel(figure.add_subplot(down, across, number), style.wrapped(title, 0.95 / across))
            for arm, tables in curves.items():
                for table in tables:
                    lines[arm] = draw_curve(axes, table, column, _COLOURS[arm])
        figure.supxlabel(unit)
        style.add_legend(figure, lines)
        return figure

    return Plot(draw, _training_numbers(curves, panels))


def _style_training_panel(axes: Axes, title: str) -> Axes:
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.ticklabel_format(axis="y", style="plain", useOffset=False)  # or an offset would run into the title

    # Every report draws many panels. With these places given, matplotlib need not measure the ticks to find them.
    axes.set_title(title, y=1)
    axes.xaxis.set_label_coords(0.5, 0)
    axes.yaxis.set_label_coords(0, 0.5)
    return style_axes(axes)


def _offline_panels(curves: TrainingCurves) -> dict[str, str]:
    """Return each panel's title, by the column that it shows."""
    first_tables = [tables[0] for tables in curves.values()]
    is_awr = all(_AWR_PANELS.keys() <= set(table.columns) for table in first_tables)
    if is_awr:
        return _AWR_PANELS
    logged = list(dict.fromkeys(column for table in first_tables for column in table.columns[1:]))
    return {column: column.replace("_", " ") for column in logged[:_MOST_LEARNER_PANELS]}


def floors_plot(curves: pl.DataFrame) -> Plot | None:
    """Draw the share of training episodes that reached each of Craftax's floors. Return None if none ever did."""
    reached = [column for column in curves.columns if column.startswith("reached_") and curves[column].sum()]
    if not reached:
        return None

    def draw(style: PlotStyle) -> Figure:
        figure = style.figure(12)
        axes = style_axes(figure.subplots())
        lines = {}
        for number, column in enumerate(reached):
            lines[column.replace("_", " ")] = draw_curve(axes, curves, column, f"C{number}")
        axes.set(xlabel="environment steps", ylabel="share of episodes")
        style.add_legend(figure, lines)
        return figure

    return Plot(draw, curves.select("step", *reached))


def _training_numbers(curves: TrainingCurves, columns: Iterable[str]) -> pl.DataFrame:
    """Stack the plotted columns of all the tables. The column `run` counts each arm's seeds from 0."""
    parts = []
    for arm, tables in curves.items():
        for run, table in enumerate(tables):
            logged = [column for column in columns if column in table]
            parts.append(table.select(pl.lit(arm).alias("arm"), pl.lit(run).alias("run"), "step", *logged))
    return pl.concat(parts, how="diagonal_relaxed")


def histogram(values: Sequence[float], label: str) -> str:
    """Draw a thumbnail of how a value is spread over episodes, and return it as a data URI."""
    figure, axes = _thumbnail(xlabel=label, ylabel="episodes")
    axes.hist(values, bins=20, color=_COLOURS["baseline"])
    return figure_uri(figure)


def likelihood_plot(curves: pl.DataFrame) -> str:
    """Draw a thumbnail of the first number that offline training logged, and return it as a data URI.

    For AWR that is the negative log-likelihood. Its held-out twin is drawn too, if there is one.
    """
    column = curves.columns[1]
    figure, axes = _thumbnail(xlabel="gradient steps", ylabel=column.replace("_", " ").replace("$", r"\$"))
    lines = {"training": draw_curve(axes, curves, column, _COLOURS["baseline"])}
    if f"validation_{column}" in curves:
        lines["held out"] = draw_curve(axes, curves, f"validation_{column}", _COLOURS["real"])
    axes.legend(lines.values(), lines.keys(), frameon=False, loc="lower left")
    return figure_uri(figure)


def frame_image(frame: np.ndarray) -> str:
    """Draw a thumbnail of a (H, W, 3) frame with sharp pixels, and return it as a data URI."""
    figure = Figure((2.5, 2.5 * frame.shape[0] / frame.shape[1]))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(frame, interpolation="nearest")
    axes.set_axis_off()
    return figure_uri(figure)


def _thumbnail(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    """Make a small figure with fixed margins. A run draws dozens, and fitting margins would take most of the time."""
    figure = Figure((5, 2.4))
    axes = style_axes(figure.add_axes((0.15, 0.2, 0.82, 0.75)))
    axes.set(xlabel=xlabel, ylabel=ylabel)
    return figure, axes


def style_axes(axes: Axes) -> Axes:
    """Give axes the style of all the plots, with a faint grid and no box, and return them."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6")
    axes.set_axisbelow(True)
    return axes


def draw_curve(axes: Axes, curves: pl.DataFrame, column: str, colour: ColorType) -> Line2D:
    """Draw one column of a training log against its `step`. A column that the log lacks gives an empty line."""
    points = curves.select("step", column).drop_nulls() if column in curves else pl.DataFrame({"step": [], column: []})
    _abbreviate_x_ticks(axes)
    marker = "." if len(points) < 10 else ""
    [line] = axes.plot(points["step"], points[column], color=colour, linewidth=1.1, marker=marker)
    return line


def draw_bands(axes: Axes, series: Mapping[str, Sequence[EstimateRow]], across: str) -> list[Line2D]:
    """Draw each series as a line of its means, in a band of its intervals, and return the lines.

    `across` is the key of its points that goes on the x axis. Every point must have `seed_means`.
    """
    lines = []
    seed_means = []
    for number, points in enumerate(series.values()):
        style = ".-" if len(points) < 30 else "-"
        lines.append(_draw_line_in_band(axes, points, across, style, color=_PALETTE[number % len(_PALETTE)]))
        for point in points:
            seed_means += point["seed_means"]

    # A band over three seeds can be far wider than the data, which it would squash.
    padding = 0.15 * np.ptp(seed_means) if seed_means else 0
    if padding:
        axes.set_ylim(min(seed_means) - padding, max(seed_means) + padding)
    style_axes(axes)
    return lines


def _draw_line_in_band(axes: Axes, points: Sequence[EstimateRow], x_key: str, style: str, **options: Any) -> Line2D:
    """Draw the points' means, and shade their intervals. A point that has no interval leaves a gap in the band."""
    xs = [point[x_key] for point in points]
    [line] = axes.plot(xs, [point["mean"] for point in points], style, **options)

    intervals = [point["interval"] or (np.nan, np.nan) for point in points]
    lows, highs = np.reshape(intervals, (-1, 2)).T
    axes.fill_between(xs, lows, highs, color=line.get_color(), alpha=0.12, linewidth=0)
    return line


def _abbreviate_x_ticks(axes: Axes) -> None:
    """Write large numbers of steps as in "20k" or "1M", and few enough for a narrow panel."""
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
