"""These benchmarks measure the scores of PPO's agents, and whether each small preset runs to a report."""

from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.measuring import as_set_options, read_summary, run_craftline
from ops.display.text import format_interval, table
from pipeline.commands.run import results_table
from pipeline.experiments import PRESETS
from resources.store.manifest import Manifest

_PPO_VARIANTS = {"PPO": (), "PPO-RNN": ("ppo.memory=256",), "PPO-RND": ("ppo.bonus=rnd",)}
_FROM_FRAMES = (
    "env.name=Craftax-Classic-Pixels-v1",
    "ppo={total_steps: 32768, num_envs: 16, rollout_steps: 32, epochs: 2, width: 128, learning_rate: 1e-3}",
    "evaluation={episodes: 64, max_steps: 1000}",
)
_HEADER = ("agent", "mean return", "95% interval", "% of best", "late training return", "dungeon", "minutes")


def classic(folder: Path) -> None:
    """Print the scores of the preset `classic-1m`, for three seeds."""
    _score_three_seeds("classic-1m", folder)


def million(folder: Path) -> None:
    """Print the scores of the preset `craftax-1m`, for three seeds."""
    _score_three_seeds("craftax-1m", folder)


def teacher(folder: Path) -> None:
    """Print the scores of the preset `craftax-teacher`, for three seeds. Each takes about an hour."""
    _score_three_seeds("craftax-teacher", folder)


def _score_three_seeds(preset: str, folder: Path) -> None:
    rows = []
    for seed in range(3):
        ppo_row, random_row = _train_and_score(f"{preset}, seed {seed}", folder, preset, f"seed={seed}")
        rows.append(ppo_row)
        print(table(_HEADER, [*rows, random_row]), end="\n\n", flush=True)


def plain(folder: Path) -> None:
    """Print the scores of PPO, PPO-RNN and PPO-RND with no encoder, in the preset `craftax-1m-plain`."""
    rows = []
    for name, overrides in _PPO_VARIANTS.items():
        ppo_row, _ = _train_and_score(name, folder, "craftax-1m-plain", *overrides)
        rows.append(ppo_row)
    print(table(_HEADER, rows))


def pixels(folder: Path) -> None:
    """Print the score of PPO that learns from frames, beside that of random play."""
    print(table(_HEADER, _train_and_score("PPO from frames", folder, "ppo-smoke", *_FROM_FRAMES)))


def presets(folder: Path) -> None:
    """Run each preset whose name ends in `-smoke`, and print its time and its results."""
    for preset in PRESETS:
        if preset.endswith("-smoke"):
            run = run_craftline("run", preset, "--home", folder)
            results = results_table(read_summary(run.document["report"]))
            print(f"{preset}: {run.seconds:.0f} s\n{results}\n", flush=True)


def _train_and_score(name: str, folder: Path, preset: str, *overrides: str) -> list[tuple[str, ...]]:
    """Train and evaluate a preset's PPO agent. Return its row of the table, and the row of random play."""
    selection = ("--assets=evaluation", "--partitions=ppo/0,random/0")
    run = run_craftline("backfill", preset, *selection, *as_set_options(overrides), "--home", folder)
    paths = {row["partition"]: Path(row["path"]) for row in run.document["assets"]}
    ppo_policy = paths[None]  # the only asset here without partitions
    minutes = Manifest.read(ppo_policy).timings.seconds / 60

    ppo_row = (name, *_evaluation_cells(paths["ppo/0"]), *_late_training_cells(ppo_policy), f"{minutes:.1f}")
    random_row = ("random", *_evaluation_cells(paths["random/0"]), "-", "-", "-")
    return [ppo_row, random_row]


def _late_training_cells(ppo_policy: Path) -> tuple[str, str]:
    """Return the mean return, and the share of episodes that reached the dungeon, in the last tenth of training."""
    curves = pl.read_parquet(ppo_policy / "curves.parquet")
    late = curves.tail(len(curves) // 10).drop_nulls()

    def mean_of(column: str, number_format: str) -> str:
        if column not in late:
            return "-"
        return format(np.average(late[column], weights=late["episodes"]), number_format)

    return mean_of("episode_return", ".2f"), mean_of("reached_dungeon", ".1%")


def _evaluation_cells(evaluation: Path) -> tuple[str, str, str]:
    """Return an evaluation's mean return, its interval, and its percentage of the best possible return."""
    from ops.evaluation.results import Results
    from ops.evaluation.statistics import t_interval
    from resources.store.artifact import Artifact

    results = Results.read(Artifact.open(evaluation))
    measures = results.measures()
    return f"{measures['mean']:.2f}", format_interval(t_interval(results.returns)), f"{measures['percent_of_best']:.2f}"
