"""Plots that set the same players side by side: under conditions, and along a swept number."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ops.display.plot import Plot, estimates
from ops.policies.arms import ONLINE, arm_of
from ops.report.plots import COLOURS, PALETTE, draw_band, plain
from ops.settings import shown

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
