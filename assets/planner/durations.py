"""How long a step will take, from the manifests of the steps in the store that are most like it."""

import math
import statistics
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from assets.planner.plan import Step
from assets.registry import GRAPH
from ops.settings import flatten
from resources.errors import Damage
from resources.store.manifest import Manifest
from resources.store.store import ArtifactStore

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
