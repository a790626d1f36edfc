"""The studies share these plots, and the pieces that their own are drawn with.

First come plots of estimates, then plots of training, then the thumbnails of Dagster's UI, and last the pieces.

A *player* is whatever chose the actions: an *arm*, which is one of the agents that the study compares, or a *reference*
such as random play, which gives the returns a scale. A *condition* is a change that trained policies meet only in
evaluation, such as another game. A *sweep* runs an experiment with several values of some keys. A `Plot` is a figure
with the table of numbers that it shows.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from matplotlib.typing import ColorType

from ops.display.plot import Plot, estimates_table, figure_uri
from ops.policies.arms import ARMS, ONLINE, arm_of
from ops.settings import format_value

EstimateRow = Mapping[str, Any]
"""Such a row has a `mean`, an `interval` or None, and perhaps `seed_means`. Each study adds keys of its own."""

TrainingCurves = Mapping[str, Sequence[pl.DataFrame]]
"""Each arm has a table for each training seed. Its first column is `step`, and the others are what training logged."""

_WIDTH = 8.5  # of every figure in a page, in inches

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
_MOST_SWEEP_TICKS = 8  # with more values than this, they don't each get a tick
_LOG_RATIO = 20  # from the least swept value to the greatest, at which the axis turns logarithmic


def interval_plot(rows: Mapping[str, EstimateRow], label: str, *, mark_zero: bool = False) -> Plot:
    """Draw each named row as a diamond at its mean, a line for its interval, and a ring for each seed.

    A row has the colour of its `player`, or else of the first word of its name.
    """
    figure = Figure((_WIDTH, 0.75 + 0.36 * len(rows)), layout="constrained")
    axes = style_axes(figure.subplots())
    for position, (name, row) in enumerate(rows.items()):
        player = row.get("player", name.split()[0])
        colour = _COLOURS.get(arm_of(player), _COLOURS["ppo"])
        if row["interval"]:
            axes.plot(row["interval"], [position] * 2, color=colour, linewidth=2)
        seed_means = row.get("seed_means", [])
        axes.plot(seed_means, [position] * len(seed_means), "o", color=colour, markerfacecolor="white", markersize=5)
        axes.plot(row["mean"], position, "D", color=colour, markersize=7)

    if mark_zero:
        axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [name.replace(" - ", " − ") for name in rows])
    axes.set(xlabel=label, ylim=(len(rows) - 0.5, -0.5))
    return Plot(figure, estimates_table(({"name": name}, row) for name, row in rows.items()))


def conditions_plot(conditions: Mapping[str, Mapping[str, EstimateRow]]) -> Plot:
    """Draw each player's mean return, in a panel for each condition, all on one scale."""
    players = list(next(iter(conditions.values())))
    panels_across = min(len(conditions), _CONDITIONS_ACROSS)
    panels_down = math.ceil(len(conditions) / _CONDITIONS_ACROSS)
    figure = Figure((_WIDTH, panels_down * (0.9 + 0.3 * len(players))), layout="constrained")

    numbers = []
    for panel, (condition, rows) in enumerate(conditions.items()):
        first_axes = figure.axes[0] if panel > 0 else None
        axes = style_axes(figure.add_subplot(panels_down, panels_across, panel + 1, sharex=first_axes))
        for player, row in rows.items():
            position = players.index(player)
            colour = _colour_among(player, players)
            interval = row["interval"] or []
            axes.plot(interval, [position] * len(interval), color=colour, linewidth=2)
            axes.plot(row["mean"], position, "D", color=colour, markersize=6)
            numbers.append(({"condition": condition, "player": player}, row))

        is_leftmost = panel % _CONDITIONS_ACROSS == 0
        axes.set_yticks(range(len(players)), players if is_leftmost else [])
        axes.set_ylim(len(players) - 0.5, -0.5)
        axes.set_title(condition, fontsize=10)

    figure.supxlabel("mean return", fontsize=10)
    return Plot(figure, estimates_table(numbers))


def curves_plot(curves: Mapping[str, Sequence[EstimateRow]]) -> Plot:
    """Draw evaluated returns against each point's training `step`. Each name starts with that of its player.

    PPO counts environment steps and offline learners count gradient steps, so each kind has a panel.
    """
    names_by_unit: dict[str, list[str]] = {}
    for name in curves:
        is_ppo = name.split()[0] == "ppo" or name.startswith(ONLINE)
        names_by_unit.setdefault("environment steps" if is_ppo else "gradient steps", []).append(name)

    figure = Figure((_WIDTH, 3.2), layout="constrained")
    [panels] = figure.subplots(1, len(names_by_unit), sharey=True, squeeze=False)
    for axes, (unit, names) in zip(panels, names_by_unit.items(), strict=True):
        for name in names:
            _draw_line_in_band(axes, curves[name], "step", ".-", color=_COLOURS.get(arm_of(name)), label=name)
        _abbreviate_x_ticks(axes)
        style_axes(axes).set(xlabel=unit, ylabel="mean return")
        axes.legend(frameon=False, fontsize=8)
    return Plot(figure, _series_numbers(curves, "step"))


def bands_plot(series: Mapping[str, Sequence[EstimateRow]], across: str, xlabel: str, ylabel: str) -> Plot:
    """Draw each named series as a line in a band. `across` is the key of its points that goes on the x axis."""
    figure = Figure((_WIDTH, 3), layout="constrained")
    axes = figure.subplots()
    lines = draw_bands(axes, series, across)
    _abbreviate_x_ticks(axes)
    axes.set(xlabel=xlabel, ylabel=ylabel)

    drawn_lines = {name: line for name, line in zip(series, lines, strict=True) if series[name]}
    if drawn_lines:
        figure.legend(drawn_lines.values(), drawn_lines.keys(), loc="outside right upper", frameon=False, fontsize=9)
    return Plot(figure, _series_numbers(series, across))


def sweep_plot(points: Sequence[EstimateRow], key: str, label: str, *, mark_zero: bool = False) -> Plot:
    """Draw each `player`'s curve against the `value` of a swept key, in a panel for each `group` of the other keys."""
    groups = list(dict.fromkeys(point["group"] for point in points))
    players = list(dict.fromkeys(point["player"] for point in points))
    values = sorted({point["value"] for point in points})
    panels_across = 2 if len(groups) == 4 else min(len(groups), 3)
    panels_down = math.ceil(len(groups) / panels_across)
    figure = Figure((_WIDTH, 0.9 + 2.6 * panels_down), layout="constrained")

    lines: dict[str, Line2D] = {}  # one of each player, for the legend
    for panel, group in enumerate(groups):
        first_axes = figure.axes[0] if panel > 0 else None
        axes = style_axes(figure.add_subplot(panels_down, panels_across, panel + 1, sharey=first_axes))
        for player in players:
            curve = [point for point in points if point["group"] == group and point["player"] == player]
            curve.sort(key=lambda point: point["value"])
            style = ".--" if player.startswith(ONLINE) else ".-"
            lines[player] = _draw_line_in_band(axes, curve, "value", style, color=_colour_among(player, players))
        if mark_zero:
            axes.axhline(0, color="black", linewidth=0.8)
        _mark_swept_values(axes, values)
        axes.set_title(group, fontsize=9, parse_math=False, wrap=True)

    _zoom_to_the_data(figure.axes[0], points, with_zero=mark_zero)
    figure.supxlabel(key, fontsize=10)
    figure.supylabel(label, fontsize=10)
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=min(len(lines), 6), frameon=False)

    numbers = [({"group": point["group"], "player": point["player"], key: point["value"]}, point) for point in points]
    return Plot(figure, estimates_table(numbers))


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
    has_legend = len(curves) > 1
    figure = Figure((_WIDTH, 2.8 if has_legend else 2.5), layout="constrained")
    for axes, (column, title) in zip(figure.subplots(1, 3), _PPO_PANELS.items(), strict=True):
        lines = _draw_training_panel(axes, curves, column, title)
        axes.set_xlabel("environment steps")
    if has_legend:
        figure.legend(lines, curves.keys(), loc="outside upper center", ncols=7, frameon=False)
    return Plot(figure, _training_numbers(curves, _PPO_PANELS))


def awr_plot(curves: TrainingCurves) -> Plot:
    """Draw offline training, with a line for each seed of each arm. A user's own learner shows what it logged."""
    panels = _offline_panels(curves)
    panels_across = min(len(panels), 3)
    panels_down = math.ceil(len(panels) / 3)
    figure = Figure((_WIDTH, 0.6 + 2.2 * panels_down), layout="constrained")
    for number, (column, title) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(panels_down, panels_across, number)
        lines = _draw_training_panel(axes, curves, column, title)
    figure.supxlabel("gradient steps", fontsize=10)
    figure.legend(lines, curves.keys(), loc="outside upper center", ncols=7, frameon=False)
    return Plot(figure, _training_numbers(curves, panels))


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

    figure = Figure((_WIDTH, 2.3), layout="constrained")
    axes = style_axes(figure.subplots())
    lines = [draw_curve(axes, curves, column, f"C{number}") for number, column in enumerate(reached)]
    axes.legend(lines, [column.replace("_", " ") for column in reached], frameon=False, fontsize=8)
    axes.set(xlabel="environment steps", ylabel="share of episodes")
    return Plot(figure, curves.select("step", *reached))


def _draw_training_panel(axes: Axes, curves: TrainingCurves, column: str, title: str) -> list[Line2D]:
    """Draw one column for every seed of every arm. Return one line of each arm, for a legend."""
    legend_lines = []
    for arm, tables in curves.items():
        lines = [draw_curve(axes, table, column, _COLOURS[arm]) for table in tables]
        legend_lines.append(lines[0])
    style_axes(axes).set_title(title, fontsize=10, parse_math=False)
    return legend_lines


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
    """Write large numbers of steps as in "20k" or "1M"."""
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
