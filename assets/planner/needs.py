"""These estimates say how many labels, and how much disk, GPU memory and time, the missing part of a plan will take.

`--dry-run` and `craftline doctor` use them. A *plan* lists an experiment's *steps*, each of which builds one partition
of an asset. A step is *fresh* if the store has its up-to-date output, whose *manifest* records its settings and the
time that it took. A *label* is the vector, such as a hidden state, that a model gives for one moment of a game. A
*shard* is one piece of the dataset, with a number of episodes. A *player* is an agent that is evaluated.
"""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

from assets.main.sizes import TYPICAL_EPISODE_STEPS, steps_in
from assets.planner.gpu_memory import StageMemory, estimate_gpu_memory, largest_of_each_stage
from assets.planner.plan import AssetPartition, Step
from assets.planner.status import PlanStatus
from assets.registry import GRAPH
from assets.spec import Partition, Sizing
from ops.llm.labels.settings import LEXICAL_BACKEND
from ops.policies.arms import LABEL_SOURCES, UNTRAINED
from ops.settings import flatten
from resources.errors import Damage
from resources.store.label_cache import MOST_FILES
from resources.store.manifest import Manifest
from resources.store.store import ArtifactStore

_SMALL_FILE_BYTES_PER_ARTIFACT = 20_000
_FIXED_FILES_PER_ARTIFACT = 2  # its folder and its manifest
_CACHE_FILES_PER_LABEL = 3  # at most, with folders
_STATES_FROM_A_MODEL = [labels.states for labels in LABEL_SOURCES if labels.runs_model]
_ASSETS_THAT_PLAY_EPISODES = ("evaluation", "evaluation_condition", "evaluation_curve", "steering", "video")

_MAX_MANIFESTS_PER_ASSET = 100
# A step's time says nothing about one that differs in any of these keys.
_KEYS_THAT_MUST_MATCH = ("env.name", "labeller.backend", "labeller.model", "writer.model", "llm.model")
_KEYS_WITH_NO_EFFECT_ON_TIME = ("shard", "seed", "training_seed")


@dataclass(frozen=True)
class Needs:
    """`Needs` holds what a run would take. A label counts if it takes a pass of the model, trained or not."""

    labels: int  # for the dataset; exact where the prompts exist, though repeated prompts are not taken off
    evaluation_labels_at_most: int  # if every episode ran to its limit
    disk_bytes: int  # in the store, with MLflow's copies of checkpoints, and without the label cache
    online_labels: int = 0  # for training online
    untrained_labels: int = 0  # the part of `labels` that is for the control `untrained`
    seconds: int = 0  # one step after another, for the steps that are like one in the store
    untimed_steps: int = 0  # the number of other steps
    label_cache_bytes: int = 0  # at most, for the dataset's labels
    files: int = 0  # and folders, in the store and the label cache
    writer_calls: int = 0  # to `labeller.writer`, without those whose replies are kept
    writer_tokens: int = 0  # read and written
    writer_calls_in_play: int = 0  # the part of each that is for evaluation and online training
    writer_tokens_in_play: int = 0
    gpu_stages: tuple[StageMemory, ...] = ()  # the memory that a GPU must have for each, were the run to use one


def combined_needs(needs: Sequence[Needs]) -> Needs:
    """Return what a sweep needs, from what its variants do. All but GPU memory adds up."""
    amounts = [field.name for field in fields(Needs) if field.name != "gpu_stages"]
    totals = {name: sum(getattr(variant, name) for variant in needs) for name in amounts}
    gpu_stages = largest_of_each_stage(stage for variant in needs for stage in variant.gpu_stages)
    return Needs(**totals, gpu_stages=gpu_stages)


class _TimedBuild(NamedTuple):
    settings: dict[str, Any]  # by dotted key
    seconds_per_unit: float  # of work, as `_units_of_work` counts it


class Durations:
    """`Durations` estimates how long a step will take, from the manifests of the stored steps that are most like it."""

    def __init__(self, store: ArtifactStore) -> None:
        self._store = store
        self._builds_by_asset: dict[str, list[_TimedBuild]] = {}
        self._seconds_per_unit: dict[str, float | None] = {}  # cached, since all of an asset's shards are alike

    def seconds_for(self, step: Step, labels: int) -> float | None:
        """Estimate the seconds for a step whose shard has so many `labels`, or return None if none like it is built."""
        settings = flatten(step.settings)
        for key in _KEYS_WITH_NO_EFFECT_ON_TIME:
            settings.pop(key, None)

        cache_key = f"{step.asset} {settings}"
        if cache_key not in self._seconds_per_unit:
            self._seconds_per_unit[cache_key] = self._estimate_seconds_per_unit(step.asset, settings)
        seconds_per_unit = self._seconds_per_unit[cache_key]
        if seconds_per_unit is None:
            return None
        return seconds_per_unit * _units_of_work(step.asset, settings, labels)

    def _estimate_seconds_per_unit(self, asset: str, settings: Mapping[str, Any]) -> float | None:
        """Return the median over the builds that differ from `settings` in the fewest keys, amounts of work aside."""
        if asset not in self._builds_by_asset:
            self._builds_by_asset[asset] = self._read_builds(asset)

        times_by_distance: dict[int, list[float]] = {}
        for build in self._builds_by_asset[asset]:
            if all(build.settings.get(key) == settings.get(key) for key in _KEYS_THAT_MUST_MATCH):
                changed_keys = {key for key, value in settings.items() if build.settings.get(key) != value}
                distance = len(changed_keys - set(GRAPH[asset].scales_with))
                times_by_distance.setdefault(distance, []).append(build.seconds_per_unit)

        if not times_by_distance:
            return None
        return statistics.median(times_by_distance[min(times_by_distance)])

    def _read_builds(self, asset: str) -> list[_TimedBuild]:
        builds = []
        for fingerprint in sorted(self._store.fingerprints(asset))[:_MAX_MANIFESTS_PER_ASSET]:
            try:
                manifest = Manifest.read(self._store.path(asset, fingerprint))
            except Damage:
                continue
            if manifest.summary.get("resumed_at_step"):
                continue  # its time is only that of its last part

            settings = flatten(manifest.settings)
            summary = manifest.summary
            labels = summary.get("labels") or summary.get("generations") or summary.get("writings")
            builds.append(_TimedBuild(settings, manifest.timings.seconds / _units_of_work(asset, settings, labels)))
        return builds


def _units_of_work(asset: str, settings: dict[str, Any], labels: Any) -> float:
    """Return the product of the amounts that the asset's time scales with, such as its steps or its labels."""
    amounts = settings | {"labels": labels}
    return math.prod(amounts.get(key) or 1 for key in GRAPH[asset].scales_with)


def estimate_needs(status: PlanStatus, durations: Durations, counted: Collection[str] = ()) -> Needs:
    """Estimate what it takes to build the steps that are not fresh.

    Steps whose fingerprints are in `counted` are left out, so that a sweep counts a shared step once.
    """
    steps = steps_to_build(status, counted)
    # Labels that are kept from an import take no pass of the model, and don't enter the cache.
    labelling = [step for step in steps if step.asset in _STATES_FROM_A_MODEL and not step.settings.get("kept")]
    untrained = [step for step in labelling if step.asset == UNTRAINED.states]

    labels = sum(labels_in(status, step.node.partition) for step in labelling)
    cache_bytes = min(_total_bytes(status, labelling), status.plan.experiment.execution.label_cache_bytes)
    cache_files = min(MOST_FILES, _CACHE_FILES_PER_LABEL * labels) if cache_bytes else 0
    times = [_seconds_for(step, status, durations) for step in steps]

    return Needs(
        labels=labels,
        untrained_labels=sum(labels_in(status, step.node.partition) for step in untrained),
        evaluation_labels_at_most=_labels_from_a_model(
            step for step in steps if step.asset.startswith(("evaluation", "steering"))
        ),
        online_labels=_labels_from_a_model(step for step in steps if step.asset == "online_policy"),
        disk_bytes=_total_bytes(status, steps) + _SMALL_FILE_BYTES_PER_ARTIFACT * len(steps),
        label_cache_bytes=cache_bytes,
        files=_total_files(status, steps) + cache_files,
        seconds=math.ceil(sum(seconds for seconds in times if seconds is not None)),
        untimed_steps=times.count(None),
        gpu_stages=estimate_gpu_memory(status.plan.experiment, {step.asset for step in steps}),
    )


def steps_to_build(status: PlanStatus, counted: Collection[str]) -> list[Step]:
    """Return the steps that are not fresh, without those whose fingerprints are in `counted`."""
    return [
        step
        for node, step in status.plan.steps.items()
        if status.states[node].state != "fresh" and step.fingerprint not in counted
    ]


def _sizing(status: PlanStatus, step: Step) -> Sizing:
    return Sizing(status.plan.experiment, step.node.partition, step.settings, partial(labels_in, status))


def _total_bytes(status: PlanStatus, steps: Sequence[Step]) -> int:
    return sum(GRAPH[step.asset].size(_sizing(status, step)) for step in steps)


def _total_files(status: PlanStatus, steps: Sequence[Step]) -> int:
    return sum(_FIXED_FILES_PER_ARTIFACT + GRAPH[step.asset].files(_sizing(status, step)) for step in steps)


def _seconds_for(step: Step, status: PlanStatus, durations: Durations) -> float | None:
    scales_with_labels = "labels" in GRAPH[step.asset].scales_with
    labels = labels_in(status, step.node.partition) if scales_with_labels else 0
    return durations.seconds_for(step, labels)


def labels_in(status: PlanStatus, shard: Partition) -> int:
    """Return the number of labels in a shard. It is exact if the shard's prompts are stored, and else an estimate."""
    prompts = status.artifacts.get(AssetPartition("prompts", shard))
    if prompts:
        return int(prompts.manifest.summary["prompts"] or 0)

    experiment = status.plan.experiment
    every = experiment.labeller.every
    env_steps = steps_in(experiment, shard)
    episodes = env_steps / TYPICAL_EPISODE_STEPS + experiment.dataset.num_envs / 2
    # Each episode starts with a label, which adds half of one on average.
    return round((env_steps + episodes * (every - 1) / 2) / every)


def labels_made_in_play(step: Step, episode_steps: int | None = None, *, of_prompts: bool = False) -> int:
    """Return the labels that a step's policy needs in play, if its episodes last `episode_steps` or to the limit.

    With `of_prompts`, only those count that are made from a prompt about the game.
    """
    settings = step.settings
    if step.asset == "online_policy":
        return settings["online"]["total_steps"] // settings["labeller"]["every"]
    if step.asset not in _ASSETS_THAT_PLAY_EPISODES:
        return 0

    condition = settings.get("condition", {})
    kind = condition.get("labels")
    if kind == "zeroed" or (kind == "garbage" and of_prompts):
        return 0

    episodes = settings["evaluation"]["episodes"] * settings.get("points", 1)  # a curve evaluates several checkpoints
    limits = [settings["evaluation"]["max_steps"], condition.get("env", settings["env"])["time_limit"], episode_steps]
    if step.asset == "steering":
        episodes *= len(settings["steering"]["behaviours"]) + 1
        limits.append(settings["steering"]["steps"])
    if step.asset == "video":
        episodes = 1
        limits.append(settings["steps"])

    if kind == "stale":  # the first label is kept throughout
        return episodes
    every = condition.get("every") or settings["labeller"]["every"]
    return episodes * math.ceil(min(limit for limit in limits if limit) / every)


def _labels_from_a_model(steps: Iterable[Step]) -> int:
    """Return the most labels that a model, trained or not, makes for the policies that play in these steps."""
    labels = 0
    for step in steps:
        labeller = step.settings.get("labeller")
        if labeller and labeller.get("backend") != LEXICAL_BACKEND:
            labels += labels_made_in_play(step)
    return labels
