"""A dataset in a few numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from ops.data.views import ShardView
from ops.envs.craftax.layout import game_constants, names_of
from ops.envs.settings import GAMES
from resources.store.trajectories import Trajectories


def summarise_dataset(views: Sequence[ShardView]) -> dict[str, Any]:
    first = max((view.shard for view in views), key=lambda shard: shard.action_count)
    index = pl.concat(view.index.select("length", "end", "return") for view in views)
    counts = sum(np.bincount(view.shard.actions[:], minlength=first.action_count) for view in views)
    labels = [view.labels for view in views if view.labels]
    present = sum(len(own.vectors) for own in labels)
    return {
        "environment": first.environment,
        "observation_shape": first.codec.shape,
        "shards": len(views),
        "steps": int(index["length"].sum()),
        "episodes": len(index),
        "ends": {end: int((index["end"] == end).sum()) for end in ("terminated", "truncated", "cut")},
        "repeated_last_observations": sum(view.shard.repeated_endings for view in views),
        "lengths": _spread(index["length"]),
        "reward": views[0].reward,
        "finished_returns": _spread(index.filter(pl.col("end") != "cut")["return"]),
        "actions": dict(zip(action_names(first), np.asarray(counts).tolist(), strict=True)),
        "labels": present,
        "missing_labels": sum(len(own.is_present) for own in labels) - present,
        "bytes": sum(entry.size for view in views for entry in view.artifact.manifest.files.values()),
    }


def summary_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """For people."""

    def spread(values: dict[str, float] | None) -> str:
        return (
            "mean {mean:.4g}, median {median:.4g}, from {min:.4g} to {max:.4g}".format(**values) if values else "none"
        )

    commonest = sorted(summary["actions"].items(), key=lambda pair: -pair[1])[:5]
    ends = ", ".join(f"{count:,} {end}" for end, count in summary["ends"].items())
    return [
        ("game", f"{summary['environment']}, observed as {' × '.join(map(str, summary['observation_shape']))}"),
        ("steps", f"{summary['steps']:,}"),
        ("shards", f"{summary['shards']:,}, in {summary['bytes'] / 1e6:,.1f} MB"),
        ("episodes", f"{summary['episodes']:,}: {ends}"),
        ("without a last observation", f"{summary['repeated_last_observations']:,}"),
        ("length", spread(summary["lengths"])),
        ("reward", summary["reward"]),
        ("return, if finished", spread(summary["finished_returns"])),
        ("commonest actions", ", ".join(f"{name} {count / summary['steps']:.0%}" for name, count in commonest)),
        ("labels", f"{summary['labels']:,}, and {summary['missing_labels']:,} missing"),
    ]


def action_names(shard: Trajectories) -> Sequence[str]:
    if game := GAMES.get(shard.environment):
        return names_of(game_constants(game.symbolic).Action)
    return [str(number) for number in range(shard.action_count)]


def _spread(values: pl.Series) -> dict[str, float] | None:
    if not len(numbers := values.to_numpy().astype(float)):
        return None
    return {"mean": numbers.mean(), "median": np.median(numbers), "min": numbers.min(), "max": numbers.max()}
