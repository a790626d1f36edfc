"""The viewer sums a dataset up, and shows some of its episodes on one page that holds all its frames and texts.

This is the work behind `craftline inspect`. A dataset is stored in pieces called *shards*, and each `ShardView` reads
one, with its returns, prompts and labels. A *label* is a language model's hidden state for one step's prompt. An
episode is *cut* if its shard ended before it did.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
import polars as pl

from ops.data.viewer.sketch import sketch
from ops.data.views import AnnotatedEpisode, ShardView
from ops.display.pages import picture_uri, render_page
from ops.envs.craftax.constants import enum_names, game_constants
from ops.envs.craftax.layout import layout_of
from ops.envs.craftax.scenes import describe
from ops.envs.loading import load_environment
from ops.envs.settings import CRAFTAX_GAMES, OBSERVATION_SIZES, EnvSettings
from ops.llm.text.frames import as_pixels, replay_frames
from ops.randomness import evenly_spaced
from resources.errors import BadInput, CraftlineError
from resources.store.trajectories import Episode, Trajectories

log = logging.getLogger(__name__)

_DEFAULT_EPISODE_COUNT = 5
_COMMONEST_ACTION_COUNT = 5


class Distribution(TypedDict):
    """A distribution sums up one number of each episode, such as its length."""

    mean: float
    median: float
    min: float
    max: float


class DatasetSummary(TypedDict):
    """The summary is what `craftline inspect --json` prints about a dataset."""

    environment: str
    observation_shape: tuple[int, ...]
    shards: int
    steps: int
    episodes: int
    ends: dict[str, int]  # how many episodes are terminated, truncated and cut
    repeated_last_observations: int  # episodes whose source lacked the last observation
    lengths: Distribution | None
    reward: str  # as in the setting `returns.reward`
    finished_returns: Distribution | None  # of the episodes that are not cut
    actions: dict[str, int]  # how often each was taken
    labels: int
    missing_labels: int
    bytes: int


def summarise_dataset(views: Sequence[ShardView]) -> DatasetSummary:
    """Count the steps, episodes, actions and labels of these shards."""
    # An imported shard may know only of the actions that were taken in it.
    example = max((view.shard for view in views), key=lambda shard: shard.action_count)
    action_counts = np.zeros(example.action_count, int)
    for view in views:
        action_counts += np.bincount(view.shard.actions[:], minlength=example.action_count)

    labels_by_shard = [view.labels for view in views if view.labels]
    present_labels = sum(len(labels.vectors) for labels in labels_by_shard)
    expected_labels = sum(len(labels.is_present) for labels in labels_by_shard)

    index = pl.concat(view.index.select("length", "end", "return") for view in views)
    return DatasetSummary(
        environment=example.environment,
        observation_shape=example.codec.shape,
        shards=len(views),
        steps=int(index["length"].sum()),
        episodes=len(index),
        ends={end: int((index["end"] == end).sum()) for end in ("terminated", "truncated", "cut")},
        repeated_last_observations=sum(view.shard.repeated_endings for view in views),
        lengths=_distribution_of(index["length"]),
        reward=views[0].reward,
        finished_returns=_distribution_of(index.filter(pl.col("end") != "cut")["return"]),
        actions=dict(zip(_action_names(example), action_counts.tolist(), strict=True)),
        labels=present_labels,
        missing_labels=expected_labels - present_labels,
        bytes=sum(file.size for view in views for file in view.artifact.manifest.files.values()),
    )


def summary_rows(summary: DatasetSummary) -> list[tuple[str, str]]:
    """Return the summary as rows of a name and a text, for a person to read."""
    shape = " × ".join(map(str, summary["observation_shape"]))
    ends = ", ".join(f"{count:,} {end}" for end, count in summary["ends"].items())
    commonest = sorted(summary["actions"].items(), key=lambda name_and_count: -name_and_count[1])
    shares = [f"{name} {count / summary['steps']:.0%}" for name, count in commonest[:_COMMONEST_ACTION_COUNT]]
    return [
        ("game", f"{summary['environment']}, observed as {shape}"),
        ("steps", f"{summary['steps']:,}"),
        ("shards", f"{summary['shards']:,}, in {summary['bytes'] / 1e6:,.1f} MB"),
        ("episodes", f"{summary['episodes']:,}: {ends}"),
        ("without a last observation", f"{summary['repeated_last_observations']:,}"),
        ("length", _distribution_text(summary["lengths"])),
        ("reward", summary["reward"]),
        ("return, if finished", _distribution_text(summary["finished_returns"])),
        ("commonest actions", ", ".join(shares)),
        ("labels", f"{summary['labels']:,}, and {summary['missing_labels']:,} missing"),
    ]


def _distribution_of(column: pl.Series) -> Distribution | None:
    if column.is_empty():
        return None
    values = column.to_numpy().astype(float)
    return Distribution(mean=values.mean(), median=np.median(values), min=values.min(), max=values.max())


def _distribution_text(distribution: Distribution | None) -> str:
    if distribution is None:
        return "none"
    return "mean {mean:.4g}, median {median:.4g}, from {min:.4g} to {max:.4g}".format(**distribution)


def _action_names(shard: Trajectories) -> Sequence[str]:
    """Return the names of Craftax's actions, or the numbers of another game's."""
    if shard.environment in CRAFTAX_GAMES:
        return enum_names(game_constants(CRAFTAX_GAMES[shard.environment].symbolic).Action)
    return [str(number) for number in range(shard.action_count)]


def choose_episodes(views: Sequence[ShardView], typed: str | None) -> list[int]:
    """Return the numbers that the user typed for `--episodes`, or else those of a few episodes from worst to best.

    Episodes are numbered across the shards. One that a shard's end cut short is only a part of a game, so it is chosen
    only if there are too few others. A recorded game is a shard of its own, and counts however it ended.
    """
    returns = np.concatenate([view.index["return"] for view in views])
    if typed is not None:
        return parse_number_ranges(typed, len(returns), "episodes")

    worst_first = np.argsort(returns, kind="stable")
    is_part = np.concatenate([(view.index["end"] == "cut") & (len(view.index) > 1) for view in views])[worst_first]
    chosen = _spread_over(worst_first[~is_part], _DEFAULT_EPISODE_COUNT)
    chosen += _spread_over(worst_first[is_part], _DEFAULT_EPISODE_COUNT - len(chosen))
    return worst_first[np.isin(worst_first, chosen)].tolist()


def _spread_over(numbers: np.ndarray, count: int) -> list[int]:
    return numbers[evenly_spaced(len(numbers), min(count, len(numbers)))].tolist()


def parse_number_ranges(typed: str, count: int, option: str) -> list[int]:
    """Parse a list such as `0-4,12`, whose numbers must be below `count`. An error names the command's `option`."""
    numbers: list[int] = []
    for part in typed.split(","):
        span = _parse_span(part)
        if not span or span.stop > count:
            raise BadInput(f"--{option}: {part!r} is not within 0-{count - 1}. Write as in 0-4,12.", field=option)
        numbers += span
    return numbers


def _parse_span(text: str) -> range:
    """Return the numbers in `3` or `3-7`. The range is empty if the text is malformed, or runs backwards."""
    match = re.fullmatch(r"([0-9]{1,12})(?:-([0-9]{1,12}))?", text.strip())
    if match is None:
        return range(0)
    first = int(match[1])
    last = int(match[2]) if match[2] else first
    return range(first, last + 1)


def viewer_page(views: Sequence[ShardView], summary: DatasetSummary, numbers: Sequence[int], max_steps: int) -> str:
    """Return the viewer's HTML, with the first `max_steps` steps of these episodes, numbered across the shards."""
    first_numbers = np.cumsum([0, *(len(view.shard) for view in views)])
    episodes = []
    for number in numbers:
        shard_number = int(np.searchsorted(first_numbers, number, side="right")) - 1
        number_in_shard = int(number - first_numbers[shard_number])
        episodes.append({"number": number, **_episode_json(views[shard_number], number_in_shard, max_steps)})

    return render_page(
        "data/viewer/viewer.html.jinja",
        rows=summary_rows(summary),
        episodes=episodes,
        episode_count=summary["episodes"],
        gamma=views[0].gamma,
    )


def _episode_json(view: ShardView, number: int, max_steps: int) -> dict[str, Any]:
    """Return what the page's script shows of one episode."""
    [annotated] = view.episodes(range(number, number + 1))
    episode = annotated.episode
    shown = replace(episode, observations=episode.observations[: max_steps + 1], actions=episode.actions[:max_steps])
    action_names = _action_names(view.shard)
    frames, frames_origin = episode_frames(view, shown)
    returns_so_far = np.cumsum(episode.rewards, dtype=float)

    prompts = annotated.prompts
    if prompts is None and view.shard.environment in OBSERVATION_SIZES:
        scenes = describe(shown.observations[:-1], layout_of(view.shard.environment))
        prompts = [scene.text for scene in scenes]

    # Steps refer to texts by number, so that a prompt which is held for many steps is in the page once.
    text_numbers: dict[str | None, int] = {}

    def text_number(texts: Sequence[str | None] | None, step: int) -> int:
        text = texts[step] if texts else None
        return text_numbers.setdefault(text, len(text_numbers))

    steps = []
    for step in range(len(shown)):
        step_json = {
            "frame": None if frames is None else picture_uri(frames[step]),
            "action": action_names[episode.actions[step]],
            "reward": float(episode.rewards[step]),
            "earned": returns_so_far[step],
            "to_go": annotated.return_to_go[step],
            "label": _label_state(annotated, step),
            "labelled_at": step - step % annotated.held_for,
            "prompt": text_number(prompts, step),
            "generated": text_number(annotated.generated, step),
        }
        steps.append(step_json)

    return {
        "source": view.artifact.manifest.name,
        "length": len(episode),
        "end": episode.end,
        "return": returns_so_far[-1],
        "frames": frames_origin,
        "has_prompts": annotated.prompts is not None,
        "steps": steps,
        "texts": list(text_numbers),
    }


def _label_state(annotated: AnnotatedEpisode, step: int) -> str:
    if annotated.hidden_states is None:
        return "none"
    return "missing" if np.isnan(annotated.hidden_states[step, 0]) else "present"


def episode_frames(view: ShardView, episode: Episode) -> tuple[np.ndarray | None, str]:
    """Return the episode's (N, H, W, 3) uint8 frames if it can have any, and a sentence on where they come from."""
    if view.shard.codec.frame_shape:
        return as_pixels(episode.observations), "The frame is the stored observation."

    if episode.key is not None:
        manifest = view.artifact.manifest
        recipe_with_env = manifest.settings.get("game", manifest.settings)  # a recorded game has it one level down
        try:
            env = load_environment(EnvSettings(**recipe_with_env["env"]), manifest.locations)
            return replay_frames(env, [episode], every=1, slots=1)[0], "The frame is the game's own, by replay."
        except CraftlineError as error:
            log.warning("An episode of %s can't be replayed for its frames. %s", manifest.name, error.message)

    if view.shard.environment in OBSERVATION_SIZES:  # a symbolic Craftax game
        return sketch(episode.observations, view.shard.environment), "The frame is drawn from the observation."
    return None, "This environment gives no frames."
