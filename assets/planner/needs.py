"""How many labels, and how much disk, files and time, the missing part of a plan will take."""

import math
import statistics
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from assets.main.sizes import TYPICAL_EPISODE, steps_in
from assets.planner.plan import AssetPartition, Plan, Step
from assets.planner.status import PlanStatus
from assets.registry import GRAPH
from assets.spec import Sizing
from ops.policies.arms import LABEL_SOURCES, UNTRAINED, live_labels_of
from ops.settings import flatten
from resources.errors import Damage
from resources.store.label_cache import MOST_FILES
from resources.store.manifest import Manifest
from resources.store.store import ArtifactStore

# How long a step will take, from the manifests of the steps in the store that are most like it.


MOST_MANIFESTS = 100  # of each asset
_DECISIVE = ("env.name", "labeller.backend", "labeller.model", "llm.model")  # no time carries over a change of these
_IMMATERIAL = ("shard", "seed", "training_seed")


class Durations:
    def __init__(self, store: ArtifactStore) -> None:
        self._store = store
        self._precedents: dict[str, list[tuple[dict[str, Any], float]]] = {}
        self._rates: dict[str, float | None] = {}

    def seconds_for(self, step: Step, labels: int) -> float | None:
        """None if nothing like it has been built. `labels` is how many its shard has."""
        settings = {key: value for key, value in flatten(step.settings).items() if key not in _IMMATERIAL}
        if (kind := f"{step.asset} {settings}") not in self._rates:
            self._rates[kind] = self._rate(step.asset, settings)
        rate = self._rates[kind]
        return None if rate is None else rate * _work(step.asset, settings | {"labels": labels})

    def _rate(self, asset: str, settings: Mapping[str, Any]) -> float | None:
        """The median of those with the fewest other settings."""
        by_distance: dict[int, list[float]] = {}
        for theirs, rate in self._precedents_of(asset):
            if all(theirs.get(key) == settings.get(key) for key in _DECISIVE):
                changed = {key for key, value in settings.items() if theirs.get(key) != value}
                by_distance.setdefault(len(changed - set(GRAPH[asset].scales_with)), []).append(rate)
        return statistics.median(by_distance[min(by_distance)]) if by_distance else None

    def _precedents_of(self, asset: str) -> list[tuple[dict[str, Any], float]]:
        """Each one's settings, and its seconds for a unit of work."""
        if asset not in self._precedents:
            found = self._precedents[asset] = []
            for fingerprint in sorted(self._store.fingerprints(asset))[:MOST_MANIFESTS]:
                with suppress(Damage):
                    manifest = Manifest.read(self._store.path(asset, fingerprint))
                    settings = flatten(manifest.settings)
                    labels = manifest.summary.get("labels") or manifest.summary.get("generations")
                    if not manifest.summary.get("resumed_at_step"):  # its time is only that of its last part
                        found.append((settings, manifest.timings.seconds / _work(asset, settings | {"labels": labels})))
        return self._precedents[asset]


def _work(asset: str, amounts: Mapping[str, Any]) -> float:
    return math.prod(amounts.get(key) or 1 for key in GRAPH[asset].scales_with)


BYTES_OF_SMALL_FILES = 20_000


@dataclass(frozen=True)
class Needs:
    """Labels are counted where they take a pass of the model, trained or not."""

    labels: int  # exact where the prompts exist; repeats are not taken off
    evaluation_labels_at_most: int  # if every episode ran to the cap
    disk_bytes: int  # in the store, with MLflow's copies of checkpoints, and without the label cache
    online_labels: int = 0
    untrained_labels: int = 0  # the part of `labels` that is for that control
    seconds: int = 0  # one step after another, for those that are like a step in the store
    untimed_steps: int = 0  # the others
    label_cache_bytes: int = 0  # at most, for the dataset's labels
    files: int = 0  # and folders, in the store and the label cache


def estimate_needs(status: PlanStatus, durations: Durations, counted: Collection[str] = ()) -> Needs:
    """Leaves out the steps whose fingerprints are `counted` already."""
    plan, experiment = status.plan, status.plan.experiment
    steps = [step for node, step in plan.steps.items() if status.states[node].state != "fresh"]
    steps = [step for step in steps if step.fingerprint not in counted]
    live = [step for step in steps if step.asset.startswith("evaluation") and _runs_model(step.settings["player"])]
    computed = [step for step in steps if not step.settings.get("kept")]
    labels_in = partial(_labels, plan, status)
    stored = {
        labels: sum(labels_in(step.node.partition) for step in computed if step.asset == labels.states)
        for labels in LABEL_SOURCES
        if labels.runs_model
    }
    times = [
        durations.seconds_for(step, labels_in(step.node.partition) if "labels" in GRAPH[step.asset].scales_with else 0)
        for step in steps
    ]
    sizings = [(GRAPH[step.asset], Sizing(experiment, step.node.partition, step.settings, labels_in)) for step in steps]
    of_models = {labels.states for labels in stored}
    cached = sum(kind.size(of) for kind, of in sizings if kind.name in of_models and not of.settings.get("kept"))
    cached = min(cached, experiment.execution.label_cache_bytes)
    return Needs(
        label_cache_bytes=cached,
        files=sum(2 + kind.files(of) for kind, of in sizings) + (cached and min(MOST_FILES, 3 * sum(stored.values()))),
        seconds=math.ceil(sum(filter(None, times))),
        untimed_steps=times.count(None),
        labels=sum(stored.values()),
        untrained_labels=stored[UNTRAINED],
        evaluation_labels_at_most=sum(map(_live_labels, live)),
        disk_bytes=sum(BYTES_OF_SMALL_FILES + kind.size(of) for kind, of in sizings),
        online_labels=sum(step.asset == "online_policy" and _runs_model(step.settings["arm"]) for step in steps)
        * (experiment.online.total_steps // experiment.labeller.every),
    )


def _live_labels(evaluation: Step) -> int:
    settings, changed = evaluation.settings["evaluation"], evaluation.settings.get("condition", {})
    limit = changed.get("env", evaluation.settings["env"])["time_limit"]
    longest = min(settings["max_steps"], limit or settings["max_steps"])
    every = changed.get("every") or evaluation.settings["labeller"]["every"]
    each = {"zeroed": 0, "stale": 1}.get(changed.get("labels"), -(-longest // every))
    return evaluation.settings.get("points", 1) * settings["episodes"] * each


def _runs_model(player: str) -> bool:
    return (labels := live_labels_of(player)) is not None and labels.runs_model


def _labels(plan: Plan, status: PlanStatus, shard: str | None) -> int:
    if prompts := status.present.get(AssetPartition("prompts", shard)):
        return int(prompts.manifest.summary["prompts"] or 0)
    dataset, every = plan.experiment.dataset, plan.experiment.labeller.every
    episodes = steps_in(plan.experiment, shard) / TYPICAL_EPISODE + dataset.num_envs / 2
    # Each episode starts with a label, which adds half of one on average.
    return round((steps_in(plan.experiment, shard) + episodes * (every - 1) / 2) / every)
