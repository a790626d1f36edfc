"""The skills report's figures."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import polars as pl
from matplotlib import colormaps
from matplotlib.figure import Figure

from ops.display.plot import Plot
from ops.policies.card import CURVES
from ops.report.plots import draw_curve, plain
from ops.report.previews import Preview, as_image, as_verbatim
from ops.report.writing import Inputs
from ops.studies.skills.record import SkillRecord
from resources.store.artifact import Artifact
from resources.store.tables import read_table

FILLS = {"learned": "#bfe6db", "failed": "#f7d9c4"}


def plots_of(summary: dict[str, Any], inputs: Inputs) -> dict[str, Plot]:
    records = list(map(SkillRecord.read, skills := inputs("skill")))
    curves = {
        f"skill-{number}": success_plot(records[number], read_table(skill, CURVES))
        for number, skill in enumerate(skills)
        if CURVES in skill
    }
    return curves | ({"graph": graph} if (graph := graph_plot(records)) else {})


def graph_plot(records: Sequence[SkillRecord]) -> Plot | None:
    """A row for each depth, with an arrow from each skill that another builds on directly."""
    owners: dict[str, int] = {}
    needs: dict[int, set[int]] = {}
    depths: dict[int, int] = {}
    ancestors: dict[int, set[int]] = {}
    for number, record in enumerate(records):
        if record.name:
            used = {owners[task] for task in record.uses}
            implied = {older for one in used for older in ancestors[one]}
            ancestors[number] = used | implied
            needs[number] = used - implied
            depths[number] = max((depths[one] + 1 for one in used), default=0)
            owners |= dict.fromkeys(record.defines if record.status == "learned" else (), number)
    if not depths:
        return None
    widths = Counter(depths.values())
    placed: Counter[int] = Counter()
    places = {}
    for number, depth in depths.items():
        placed[depth] += 1
        places[number] = (placed[depth] / (widths[depth] + 1), depth)

    figure = Figure((max(8.5, 2 * max(widths.values())), 0.62 * len(widths)))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlim=(0, 1), ylim=(len(widths) - 0.5, -0.5))
    axes.set_axis_off()
    boxes = {}
    for number, place in places.items():
        record = records[number]
        style = {"boxstyle": "round,pad=0.35", "facecolor": FILLS[record.status], "edgecolor": "#555555"}
        label = f"{number}  {record.name}" + (" (failed)" if record.status == "failed" else "")
        boxes[number] = axes.text(*place, label, ha="center", va="center", fontsize=9, bbox=style).get_bbox_patch()
    for number, used in needs.items():
        for one in sorted(used):
            arrow = {"arrowstyle": "-|>", "color": "#555555", "patchA": boxes[one], "patchB": boxes[number]}
            axes.annotate("", places[number], places[one], arrowprops=arrow, zorder=4)
    edges = [(number, records[number].name, one) for number, used in needs.items() for one in sorted(used)]
    return Plot(figure, pl.DataFrame(edges, ["skill", "name", "builds_on"], orient="row"))


def success_plot(record: SkillRecord, curves: pl.DataFrame) -> Plot:
    """Lines are for the last version of the module, whose tasks `record` names. Tests are of every version."""
    figure = Figure((8.5, max(2.4, 0.5 + 0.2 * len(record.tasks))), layout="constrained")
    axes = plain(figure.subplots())
    last = curves.filter(pl.col("version") == pl.col("version").max())
    for position, label in enumerate(record.tasks):
        colour = colormaps["viridis"](0.85 * (1 - (position + 1) / len(record.tasks)))
        draw_curve(axes, last, f"past_task_{position}", colour).set_label(label)
    axes.plot([t.step for t in record.tests], [t.success for t in record.tests], "D", color="#d55e00", label="test")
    axes.set(xlabel="environment steps", ylabel="episodes past the task", ylim=(-0.03, 1.03), xlim=(0, None))
    figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    tests = pl.DataFrame({"step": [t.step for t in record.tests], "test": [t.success for t in record.tests]})
    return Plot(figure, pl.concat([last.select("step", "^past_task_.*$"), tests], how="diagonal_relaxed"))


def preview(artifact: Artifact) -> Preview:
    record = SkillRecord.read(artifact)
    shown: Preview = {"code": as_verbatim(record.validations[-1].code)} if record.validations else {}
    if CURVES in artifact:
        shown["curves"] = as_image(success_plot(record, read_table(artifact, CURVES)))
    return shown
