"""`craftline gc`: what the home must keep, and freeing the rest."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ops.cluster.orders import Orders
from ops.plan.experiment import VARIANT_MARK, Experiment
from ops.plan.sweeps import variants_of
from pipeline.running import survey_of
from resources.claims import Key, frozen_claims
from resources.errors import BadInput, CraftlineError
from resources.home import Home
from resources.last_plan import LastPlan
from resources.store.garbage import IRREPLACEABLE, Garbage, discard, empty_trash, find_garbage

if TYPE_CHECKING:
    from resources.tracking import Tracker

ORDER_DAYS = 30
"""A job can outlive the run that sent it, but not by this long."""


@dataclass(frozen=True)
class Collection:
    garbage: list[Garbage]
    kept_experiments: list[str]
    unregistered: list[str]
    held_by_models: int  # the bytes that `unregister` would free as well


def collect(
    home: Home, keep: Sequence[Experiment], *, forget: Sequence[str], unregister: bool, delete: bool
) -> Collection:
    home.require_present()
    forgotten, tracker = _named(home, forget), _tracker(home)
    plans = [survey_of(variant, home).plan for experiment in keep for variant in variants_of(experiment)]
    wanted = {key for plan in plans for key in plan.artifacts}
    with frozen_claims(home) as claimed:
        kept = [name for name in home.experiments() if name not in forgotten]
        roots = {
            *wanted,
            *claimed,
            *_imported(home),
            *_ordered(home),
            *(key for name in kept for key in _planned(home, name)),
        }
        models = tracker.registered() if tracker else []
        pinned = [model.key for model in models if model.is_pinned]
        most = find_garbage(home.store, roots, pinned)
        garbage = most if unregister else find_garbage(home.store, roots, [model.key for model in models])
        paths = {item.path for item in garbage}
        spare = [model for model in models if home.store.path(*model.key) in paths]
        if delete:
            for name in forgotten:
                home.last_plan(name).path.unlink()
            if tracker:
                tracker.unregister(spare)
            discard(home.store, paths)
    if delete:
        empty_trash(home.store)
    held = sum(item.bytes for item in most if item.path not in paths)
    return Collection(garbage, kept, [f"{model.name}/{model.version}" for model in spare], held)


def _named(home: Home, names: Sequence[str]) -> set[str]:
    found, known = set(), home.experiments()
    for name in names:
        if not (matches := [own for own in known if own == name or own.startswith(name + VARIANT_MARK)]):
            raise BadInput(
                f"--forget: {name} has not run in this home. It has {', '.join(known) or 'none'}.", field="forget"
            )
        found.update(matches)
    return found


def _tracker(home: Home) -> "Tracker | None":
    if not os.environ.get("MLFLOW_TRACKING_URI") and not home.mlflow.exists():
        return None
    from resources.tracking import Tracker

    return Tracker(home)


def _planned(home: Home, experiment: str) -> Iterator[Key]:
    """Until a step is built, the build that it replaces stays too."""
    plan = LastPlan(home, experiment)
    if not plan.entries:
        raise BadInput(
            f"{plan.path} is damaged. Run {experiment} again, or pass --forget {experiment}.", file=plan.path
        )
    for entry in plan.current:
        is_built = home.store.path(entry.asset, entry.fingerprints[0]).is_dir()
        yield from ((entry.asset, fingerprint) for fingerprint in entry.fingerprints[: 1 if is_built else None])
        yield from entry.starts


def _imported(home: Home) -> Iterator[Key]:
    for folder in home.store.folders():
        if folder.parent.name in IRREPLACEABLE:
            yield folder.parent.name, folder.name


def _ordered(home: Home) -> Iterator[Key]:
    orders = Orders(home)
    for path in home.orders.glob("*/*.json"):
        with suppress(FileNotFoundError, CraftlineError):  # filled meanwhile, or of no use to any job
            is_recent = time.time() - path.stat().st_mtime < ORDER_DAYS * 86_400
            if is_recent and (order := orders.read(f"{path.parent.name}/{path.stem}")):
                step, _ = order
                yield step.asset, step.fingerprint
                yield from ((slot.asset, fingerprint) for slot, fingerprint in step.inputs)
                yield from step.starts
