"""The agents' scores, and whether each small preset runs to a report."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from benchmarks.measuring import measure
from ops.display.text import span, table
from pipeline.cli.output import results_table
from pipeline.experiments import PRESETS

VARIANTS = {"PPO": (), "PPO-RNN": ("ppo.memory=256",), "PPO-RND": ("ppo.bonus=rnd",)}
PIXELS = (
    "env.name=Craftax-Classic-Pixels-v1",
    "ppo={total_steps: 32768, num_envs: 16, rollout_steps: 32, epochs: 2, width: 128, learning_rate: 1e-3}",
    "evaluation={episodes: 64, max_steps: 1000}",
)
HEADER = ("agent", "mean return", "95% interval", "% of best", "late training return", "dungeon")


def million(folder: Path) -> None:
    print(table(HEADER, [_scores(name, folder, "craftax-1m", *settings)[0] for name, settings in VARIANTS.items()]))


def pixels(folder: Path) -> None:
    print(table(HEADER, _scores("PPO from frames", folder, "ppo-smoke", *PIXELS)))


def presets(folder: Path) -> None:
    for preset in (name for name in PRESETS if name.endswith("-smoke")):
        run = measure("run", preset, "--home", folder)
        summary = json.loads(Path(run.document["report"], "summary.json").read_text())
        print(f"{preset}: {run.seconds:.0f} s\n{results_table(summary)}\n", flush=True)


def _scores(name: str, folder: Path, preset: str, *settings: str) -> list[tuple[str, ...]]:
    """A row for PPO, and one for random play."""
    only = ("--assets=evaluation", "--partitions=ppo/0,random/0")
    run = measure("backfill", preset, *only, *(f"--set={setting}" for setting in settings), "--home", folder)
    paths = {row["partition"]: Path(row["path"]) for row in run.document["assets"]}
    curves = pl.read_parquet(paths[None] / "curves.parquet")
    late = curves.tail(len(curves) // 10).drop_nulls()
    trained = [
        format(np.average(late[column], weights=late["episodes"]), form) if column in late else "-"
        for column, form in (("episode_return", ".2f"), ("reached_dungeon", ".1%"))
    ]
    return [(name, *_evaluated(paths["ppo/0"]), *trained), ("random", *_evaluated(paths["random/0"]), "-", "-")]


def _evaluated(evaluation: Path) -> tuple[Any, ...]:
    from ops.evaluation.results import Results
    from ops.evaluation.statistics import t_interval
    from resources.store.artifact import Artifact

    measures = (results := Results.read(Artifact.open(evaluation))).measures()
    return f"{measures['mean']:.2f}", span(t_interval(results.returns)), f"{measures['percent_of_best']:.2f}"
