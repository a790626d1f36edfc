"""The plots that studies share, and the thumbnails of Dagster's UI, which are data URIs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from ops.display.plot import Plot, estimates, figure_uri
from ops.policies.arms import ARMS, ONLINE, arm_of
from ops.settings import shown

COLOURS = {
    **{arm.name: arm.colour for arm in ARMS.values()},
    "ppo": "#333333",
    "llm": "#999933",
    "skills": "#999933",
    "random": "#888888",
}
PALETTE = tuple(dict.fromkeys(COLOURS.values()))
PPO_PANELS = {"episode_return": "Return of training episodes", "entropy": "Entropy", "value_loss": "Value loss"}
_SPLITS = {"": COLOURS["baseline"], "validation_": COLOURS["real"]}
MOST_PANELS = 12  # of a user's own learner
AWR_PANELS = {
    "negative_log_likelihood": "Training negative log-likelihood",
    "explained_variance": "Training explained variance",
    "effective_sample_share": "Effective sample size, share",
    "validation_negative_log_likelihood": "Held-out negative log-likelihood",
    "validation_explained_variance": "Held-out explained variance",
    "clipped_share": "Clipped weights, share",
}


def interval_plot(rows: Mapping[str, Mapping[str, Any]], label: str, *, mark_zero: bool = False) -> Plot:
    """A mean and an interval for each row, with a ring for each seed."""
    figure = Figure((8.5, 0.75 + 0.36 * len(rows)), layout="constrained")
    axes = plain(figure.subplots())
    for position, (name, row) in enumerate(rows.items()):
        colour = COLOURS.get(arm_of(row.get("player", name.split()[0])), COLOURS["ppo"])
        if row["interval"]:
            axes.plot(row["interval"], [position] * 2, color=colour, linewidth=2)
        seeds = row.get("seed_means", [])
        axes.plot(seeds, [position] * len(seeds), "o", color=colour, markerfacecolor="white", markersize=5)
        axes.plot(row["mean"], position, "D", color=colour, markersize=7)
    if mark_zero:
        axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [name.replace(" - ", " − ") for name in rows])
    axes.set(xlabel=label, ylim=(len(rows) - 0.5, -0.5))
    return Plot(figure, estimates(({"name": name}, row) for name, row in rows.items()))


def ppo_plot(curves: Mapping[str, Sequence[pl.DataFrame]]) -> Plot:
    """A line for each seed of each arm, or the one line of `ppo`."""
    figure = Figure((8.5, 2.5 + 0.3 * (len(curves) > 1)), layout="constrained")
    for axes, (column, title) in zip(figure.subplots(1, 3), PPO_PANELS.items(), strict=True):
        lines = _draw_arms(axes, curves, column, title)
        axes.set_xlabel("environment steps")
    if len(curves) > 1:
        figure.legend(lines, curves, loc="outside upper center", ncols=7, frameon=False)
    return Plot(figure, _lines(curves, PPO_PANELS))


def floors_plot(curves: pl.DataFrame) -> Plot | None:
    """None if the game has no floors, or none was reached."""
    reached = [column for column in curves.columns if column.startswith("reached_") and curves[column].sum()]
    if not reached:
        return None
    figure = Figure((8.5, 2.3), layout="constrained")
    axes = plain(figure.subplots())
    lines = [draw_curve(axes, curves, column, f"C{number}") for number, column in enumerate(reached)]
    axes.legend(lines, [column.replace("_", " ") for column in reached], frameon=False, fontsize=8)
    axes.set(xlabel="environment steps", ylabel="share of episodes")
    return Plot(figure, curves.select("step", *reached))


def awr_plot(curves: Mapping[str, Sequence[pl.DataFrame]]) -> Plot:
    """A line for each seed of each arm."""
    logged = dict.fromkeys(column for seeds in curves.values() for column in seeds[0].columns[1:])
    is_awr = all(AWR_PANELS.keys() <= set(seeds[0].columns) for seeds in curves.values())
    panels = AWR_PANELS if is_awr else {column: column.replace("_", " ") for column in list(logged)[:MOST_PANELS]}
    figure = Figure((8.5, 0.6 + 2.2 * (rows := -(-len(panels) // 3))), layout="constrained")
    for number, (column, title) in enumerate(panels.items(), start=1):
        lines = _draw_arms(figure.add_subplot(rows, min(len(panels), 3), number), curves, column, title)
    figure.supxlabel("gradient steps", fontsize=10)
    figure.legend(lines, curves, loc="outside upper center", ncols=7, frameon=False)
    return Plot(figure, _lines(curves, panels))


def _lines(curves: Mapping[str, Sequence[pl.DataFrame]], columns: Iterable[str]) -> pl.DataFrame:
    """`run` counts each arm's seeds from 0."""
    parts = (
        own.select(pl.lit(arm).alias("arm"), pl.lit(run).alias("run"), "step", *filter(own.__contains__, columns))
        for arm, seeds in curves.items()
        for run, own in enumerate(seeds)
    )
    return pl.concat(parts, how="diagonal_relaxed")


def _points(series: Mapping[str, Sequence[Mapping[str, Any]]], across: str) -> pl.DataFrame:
    return estimates(({"name": name, across: row[across]}, row) for name, points in series.items() for row in points)


def curves_plot(curves: Mapping[str, Sequence[Mapping[str, Any]]]) -> Plot:
    """Evaluated returns along training. PPO counts its steps differently, so it has its own panel."""
    panels: dict[str, list[str]] = {}
    for name in curves:
        is_ppo = name.split()[0] == "ppo" or name.startswith(ONLINE)
        panels.setdefault("environment steps" if is_ppo else "gradient steps", []).append(name)
    figure = Figure((8.5, 3.2), layout="constrained")
    for axes, (unit, names) in zip(
        figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels.items(), strict=True
    ):
        for name in names:
            steps, means, intervals = ([point[key] for point in curves[name]] for key in ("step", "mean", "interval"))
            [line] = axes.plot(steps, means, ".-", color=COLOURS.get(arm_of(name)), label=name)
            draw_band(axes, steps, intervals, line.get_color())
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        plain(axes).set(xlabel=unit, ylabel="mean return")
        axes.legend(frameon=False, fontsize=8)
    return Plot(figure, _points(curves, "step"))


def draw_band(axes: Axes, places: Sequence[float], intervals: Sequence[Any], colour: Any) -> None:
    """A point that has no interval leaves a gap."""
    ends = np.reshape([interval or (np.nan, np.nan) for interval in intervals], (-1, 2))
    axes.fill_between(places, *ends.T, color=colour, alpha=0.12, linewidth=0)


def draw_bands(axes: Axes, series: Mapping[str, Sequence[Mapping[str, Any]]], across: str) -> list[Any]:
    """For each name, the means of its points against their `across`, in a band of their intervals."""
    lines = []
    for number, points in enumerate(series.values()):
        places, means, intervals = ([point[key] for point in points] for key in (across, "mean", "interval"))
        lines += axes.plot(places, means, ".-" if len(points) < 30 else "-", color=PALETTE[number % len(PALETTE)])
        draw_band(axes, places, intervals, lines[-1].get_color())
    # A band over three seeds can be far wider than the data, which it would squash.
    seeds = [mean for points in series.values() for point in points for mean in point["seed_means"]]
    if seeds and (margin := 0.15 * np.ptp(seeds)):
        axes.set_ylim(min(seeds) - margin, max(seeds) + margin)
    plain(axes)
    return lines


def bands_plot(series: Mapping[str, Sequence[Mapping[str, Any]]], across: str, xlabel: str, ylabel: str) -> Plot:
    figure = Figure((8.5, 3), layout="constrained")
    lines = draw_bands(axes := figure.subplots(), series, across)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set(xlabel=xlabel, ylabel=ylabel)
    if shown := {name: line for (name, points), line in zip(series.items(), lines, strict=True) if points}:
        figure.legend(shown.values(), shown, loc="outside right upper", frameon=False, fontsize=9)
    return Plot(figure, _points(series, across))


def histogram(values: Sequence[float], label: str) -> str:
    figure, axes = _thumbnail(label, "episodes")
    axes.hist(values, bins=20, color=COLOURS["baseline"])
    return figure_uri(figure)


def likelihood_plot(curves: pl.DataFrame) -> str:
    """For a user's own learner, the first number that it tracks."""
    column = curves.columns[1]
    figure, axes = _thumbnail("gradient steps", column.replace("_", " ").replace("$", r"\$"))
    lines = [
        draw_curve(axes, curves, part + column, colour) for part, colour in _SPLITS.items() if part + column in curves
    ]
    axes.legend(lines, ["training", "held out"][: len(lines)], frameon=False, loc="lower left")
    return figure_uri(figure)


def frame_image(frame: np.ndarray) -> str:
    figure = Figure((2.5, 2.5 * frame.shape[0] / frame.shape[1]))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(frame, interpolation="nearest")
    axes.set_axis_off()
    return figure_uri(figure)


def _draw_arms(axes: Axes, curves: Mapping[str, Sequence[pl.DataFrame]], column: str, title: str) -> list[Any]:
    """Returns one line of each arm, for a legend."""
    lines = [[draw_curve(axes, seed, column, COLOURS[arm]) for seed in seeds] for arm, seeds in curves.items()]
    plain(axes).set_title(title, fontsize=10, parse_math=False)
    return [own[0] for own in lines]


def draw_curve(axes: Axes, curves: pl.DataFrame, column: str, colour: Any) -> Any:
    points = curves.select("step", column).drop_nulls() if column in curves else pl.DataFrame({"step": [], column: []})
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    marker = "." if len(points) < 10 else ""
    return axes.plot(points["step"], points[column], color=colour, linewidth=1.1, marker=marker)[0]


def _thumbnail(across: str, up: str) -> tuple[Figure, Axes]:
    """With fixed margins. A run draws dozens, and working margins out would take most of the time."""
    figure = Figure((5, 2.4))
    axes = plain(figure.add_axes((0.15, 0.2, 0.82, 0.75)))
    axes.set(xlabel=across, ylabel=up)
    return figure, axes


def plain(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6")
    axes.set_axisbelow(True)
    return axes


# Plots that set the same players side by side: under conditions, and along a swept number.


PANELS_ACROSS = 4
LOG_RATIO = 20  # from the least swept value to the greatest, at which the axis turns logarithmic


def conditions_plot(conditions: Mapping[str, Mapping[str, Any]]) -> Plot:
    """A panel for each condition, on one scale."""
    players = list(next(iter(conditions.values())))
    down = -(-len(conditions) // PANELS_ACROSS)
    figure = Figure((8.5, down * (0.9 + 0.3 * len(players))), layout="constrained")
    for number, (name, rows) in enumerate(conditions.items()):
        first = figure.axes[0] if number else None
        axes = plain(figure.add_subplot(down, min(len(conditions), PANELS_ACROSS), number + 1, sharex=first))
        for player, row in rows.items():
            place, colour = players.index(player), _colour(player, players)
            axes.plot(row["interval"] or [], [place] * len(row["interval"] or []), color=colour, linewidth=2)
            axes.plot(row["mean"], place, "D", color=colour, markersize=6)
        axes.set_yticks(range(len(players)), [] if number % PANELS_ACROSS else players)
        axes.set_ylim(len(players) - 0.5, -0.5)
        axes.set_title(name, fontsize=10)
    figure.supxlabel("mean return", fontsize=10)
    keyed = (
        ({"condition": name, "player": player}, row) for name, own in conditions.items() for player, row in own.items()
    )
    return Plot(figure, estimates(keyed))


def sweep_plot(points: Sequence[Mapping[str, Any]], key: str, label: str, *, mark_zero: bool = False) -> Plot:
    """A panel for each `group` of the other swept keys, with each `player`'s curve against the `value`, in a band."""
    groups, players = (list(dict.fromkeys(point[name] for point in points)) for name in ("group", "player"))
    values = sorted({point["value"] for point in points})
    across = 2 if len(groups) == 4 else min(len(groups), 3)
    figure = Figure((8.5, 0.9 + 2.6 * (down := -(-len(groups) // across))), layout="constrained")
    lines: dict[str, Line2D] = {}
    for number, group in enumerate(groups):
        axes = plain(figure.add_subplot(down, across, number + 1, sharey=figure.axes[0] if number else None))
        for player in players:
            own = sorted((p for p in points if (p["group"], p["player"]) == (group, player)), key=lambda p: p["value"])
            places, means, intervals = ([point[name] for point in own] for name in ("value", "mean", "interval"))
            style = "--" if player.startswith(ONLINE) else "-"
            [lines[player]] = axes.plot(places, means, f".{style}", color=_colour(player, players))
            draw_band(axes, places, intervals, lines[player].get_color())
        if mark_zero:
            axes.axhline(0, color="black", linewidth=0.8)
        if values[0] > 0 and values[-1] / values[0] >= LOG_RATIO:
            axes.set_xscale("log")
            axes.minorticks_off()
        if len(values) <= 8:
            axes.set_xticks(values, list(map(shown, values)))
        axes.set_title(group, fontsize=9, parse_math=False, wrap=True)
    # A band over three seeds can be far wider than the data, which it would squash.
    seen = [mean for point in points for mean in (point["mean"], *point.get("seed_means", ()), *[0] * mark_zero)]
    if margin := 0.5 * np.ptp(seen):
        low, high = figure.axes[0].get_ylim()
        figure.axes[0].set_ylim(max(low, min(seen) - margin), min(high, max(seen) + margin))
    figure.supxlabel(key, fontsize=10)
    figure.supylabel(label, fontsize=10)
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=min(len(lines), 6), frameon=False)
    return Plot(figure, estimates(({"group": p["group"], "player": p["player"], key: p["value"]}, p) for p in points))


def _colour(player: str, players: Sequence[str]) -> str:
    """A further study's players have none of their own."""
    if all(arm_of(own) in COLOURS for own in players):
        return COLOURS[arm_of(player)]
    return PALETTE[players.index(player) % len(PALETTE)]
