"""The episode viewer: one page, with its frames and texts inside."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from ops.data.viewer.sketch import sketch
from ops.data.views import ShardView
from ops.display.pages import picture_uri, render_page
from ops.envs.craftax.layout import game_constants, layout_of, names_of
from ops.envs.craftax.scenes import describe
from ops.envs.loading import load_environment
from ops.envs.settings import GAMES, OBSERVATION_SIZES, EnvSettings
from ops.llm.text.frames import as_pixels, replay_frames
from ops.randomness import evenly_spaced
from resources.errors import BadInput, CraftlineError
from resources.store.trajectories import Episode, Trajectories

# A dataset in a few numbers.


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


log = logging.getLogger(__name__)

USUAL_EPISODES = 5


def choose_episodes(views: Sequence[ShardView], typed: str | None) -> list[int]:
    """By default from worst to best, among the whole ones if there are any: a shard's end cuts some short."""
    returns = np.concatenate([view.index["return"] for view in views])
    if typed is None:
        is_whole = np.concatenate([view.index["end"] != "cut" for view in views])
        ranked = np.argsort(returns, kind="stable")
        ranked = ranked[is_whole[ranked]] if is_whole.any() else ranked
        return ranked[evenly_spaced(len(ranked), USUAL_EPISODES)].tolist()
    return numbers_in(typed, len(returns), "episodes")


def numbers_in(typed: str, count: int, option: str) -> list[int]:
    numbers: list[int] = []
    for part in typed.split(","):
        span = re.fullmatch(r"([0-9]{1,12})(?:-([0-9]{1,12}))?", part.strip())
        if not span or not int(span[1]) <= int(span[2] or span[1]) < count:
            raise BadInput(f"--{option}: {part!r} is not within 0-{count - 1}. Write as in 0-4,12.", field=option)
        numbers += range(int(span[1]), int(span[2] or span[1]) + 1)
    return numbers


def viewer_page(views: Sequence[ShardView], summary: dict[str, Any], numbers: Sequence[int], max_steps: int) -> str:
    """`numbers` counts episodes across the shards."""
    ends = np.cumsum([len(view.shard) for view in views])
    episodes = []
    for number in numbers:
        view = views[position := int(np.searchsorted(ends, number, side="right"))]
        episodes.append({"number": number, **_episode(view, int(number - ends[position]) + len(view.shard), max_steps)})
    return render_page(
        "data/viewer/viewer.html.jinja", rows=summary_rows(summary), episodes=episodes, gamma=views[0].gamma
    )


def _episode(view: ShardView, number: int, max_steps: int) -> dict[str, Any]:
    [annotated] = view.episodes(range(number, number + 1))
    whole = annotated.episode
    names = action_names(view.shard)
    environment = view.shard.environment
    shown = replace(whole, observations=whole.observations[: max_steps + 1], actions=whole.actions[:max_steps])
    frames, origin = episode_frames(view, shown)
    prompts = annotated.prompts
    if prompts is None and environment in OBSERVATION_SIZES:
        prompts = [scene.text for scene in describe(shown.observations[:-1], layout_of(environment))]
    texts: dict[str | None, int] = {}  # a held prompt is in the page once
    earned = np.cumsum(whole.rewards, dtype=float)
    labels = annotated.hidden_states
    steps = [
        {
            "frame": None if frames is None else picture_uri(frames[step]),
            "action": names[whole.actions[step]],
            "reward": float(whole.rewards[step]),
            "earned": earned[step],
            "to_go": annotated.return_to_go[step],
            "label": "none" if labels is None else "missing" if np.isnan(labels[step, 0]) else "present",
            "labelled_at": step - step % annotated.held_for,
            "prompt": texts.setdefault(prompts[step] if prompts else None, len(texts)),
            "generated": texts.setdefault(annotated.generated[step] if annotated.generated else None, len(texts)),
        }
        for step in range(len(shown))
    ]
    return {
        "source": view.artifact.manifest.name,
        "length": len(whole),
        "end": whole.end,
        "return": earned[-1],
        "frames": origin,
        "has_prompts": annotated.prompts is not None,
        "steps": steps,
        "texts": list(texts),
    }


def episode_frames(view: ShardView, episode: Episode) -> tuple[np.ndarray | None, str]:
    """With where they come from."""
    if view.shard.codec.frame_shape:
        return as_pixels(episode.observations), "The frame is the stored observation."
    if episode.key is not None:
        manifest = view.artifact.manifest
        try:
            env = load_environment(
                EnvSettings(**manifest.settings.get("game", manifest.settings)["env"]), manifest.locations
            )
            return replay_frames(env, [episode], every=1, slots=1)[0], "The frame is the game's own, by replay."
        except CraftlineError as error:
            log.warning("An episode of %s can't be replayed for its frames. %s", manifest.name, error.message)
    if view.shard.environment in OBSERVATION_SIZES:
        return sketch(episode.observations, view.shard.environment), "The frame is drawn from the observation."
    return None, "This environment gives no frames."
