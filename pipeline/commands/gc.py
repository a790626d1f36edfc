"""`craftline gc`: what the home must keep, and freeing the rest."""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from assets.experiment.sweeps import variants_of
from assets.planner.status import status_of
from assets.settings import VARIANT_MARK, Experiment
from pipeline.executors.executor import PendingSteps
from pipeline.experiments import PRESETS, load_experiment
from resources.errors import BadInput, CraftlineError
from resources.files import list_folder, user_path
from resources.home.garbage import IRREPLACEABLE, Garbage, Key, discard, empty_trash, find_garbage, frozen_claims
from resources.home.last_plan import LastPlan, Owner
from resources.home.layout import Home, Record

if TYPE_CHECKING:
    from resources.tracking.mlflow_tracker import Tracker

log = logging.getLogger(__name__)

ORDER_DAYS = 30
"""A job can outlive the run that sent it, but not by this long."""


@dataclass(frozen=True)
class Collection:
    garbage: list[Garbage]
    owners: dict[Path, list[str]]  # of each piece of garbage, the experiments that once planned it
    kept_experiments: list[str]
    unregistered: list[str]
    held_by_models: int  # the bytes that `unregister` would free as well


def collect(
    home: Home, keep: Sequence[Experiment], *, forget: Sequence[str], unregister: bool, delete: bool
) -> Collection:
    home.require_present()
    tracker = _tracker(home)
    wanted = {key for experiment in keep for key in _wanted(home, experiment)}
    with frozen_claims(home) as claimed:
        owners = Owner.all(home)
        current = [owner for owner in owners if owner.plan_files]
        unreadable = set(home.experiments()) - {owner.name for owner in current}
        forgotten = _named(current, set(forget) - unreadable)
        kept = [owner for owner in current if owner not in forgotten]
        names = list(dict.fromkeys(owner.name for owner in kept))
        for name in {*names, *(unreadable - set(forget))} & set(home.experiments()):
            _require_intact(LastPlan(home.last_plan(name)), name)
        roots = {
            *wanted,
            *claimed,
            *_imported(home),
            *_ordered(home),
            *(key for owner in kept for path in owner.plan_files for key in _planned(home, path, owner.name)),
            *_planned_by_files(home, kept),
        }
        models = tracker.registered() if tracker else []
        pinned = [model.key for model in models if model.is_pinned]
        most = find_garbage(home.store, roots, pinned)
        garbage = most if unregister else find_garbage(home.store, roots, [model.key for model in models])
        paths = {item.path for item in garbage}
        spare = [model for model in models if home.store.path(*model.key) in paths]
        if delete:
            for name in {*unreadable, *(owner.name for owner in forgotten)} - set(names):
                home.last_plan(name).path.unlink(missing_ok=True)
            for owner in forgotten:
                for path in owner.plan_files:
                    path.unlink()
            if tracker:
                tracker.unregister(spare)
            discard(home.store, paths)
    if delete:
        empty_trash(home.store)
    held = sum(item.bytes for item in most if item.path not in paths)
    planned = {str(owner): owner.ever_planned for owner in owners}
    whose = {item.path: [name for name, own in planned.items() if item.fingerprint in own] for item in garbage}
    return Collection(garbage, whose, names, [f"{model.name}/{model.version}" for model in spare], held)


def _named(owners: Sequence[Owner], names: Iterable[str]) -> list[Owner]:
    """A name stands for every file that has it, and for its sweep's variants. A file stands for itself alone."""
    found = []
    for name in names:
        matches = [own for own in owners if name in (own.name, own.name.partition(VARIANT_MARK)[0])]
        if not (matches := matches or [own for own in owners if own.source == str(user_path(name))]):
            known = ", ".join(map(str, owners)) or "none"
            raise BadInput(f"--forget: {name} has not run in this home. It has {known}.", field="forget")
        found += matches
    return found


def _wanted(home: Home, experiment: Experiment) -> list[Key]:
    plans = (status_of(variant, home, with_unread=True).plan for variant in variants_of(experiment))
    return [key for plan in plans for key in plan.artifacts]


def _planned_by_files(home: Home, owners: Sequence[Owner]) -> Iterator[Key]:
    """As they now stand. A file that was only ever run with `--set` has no recorded plan of its own."""
    names: dict[str, set[str]] = {}
    for owner in owners:
        names.setdefault(owner.source, set()).update((owner.name, owner.name.partition(VARIANT_MARK)[0]))
    for source in (source for source in names if source in PRESETS or Path(source).is_file()):
        try:
            if (experiment := load_experiment(source)).name in names[source]:
                yield from _wanted(home, experiment)
        except BadInput as error:
            log.warning("Only the recorded plans of %s are kept, since it can't be planned: %s", source, error.message)


def _tracker(home: Home) -> "Tracker | None":
    if not os.environ.get("MLFLOW_TRACKING_URI") and not home.mlflow.exists():
        return None
    from resources.tracking.mlflow_tracker import Tracker

    return Tracker(home)


def _require_intact(plan: LastPlan, name: str) -> None:
    if not plan.entries:
        raise BadInput(f"{plan.path} is damaged. Run {name} again, or pass --forget {name}.", file=plan.path)


def _planned(home: Home, path: Path, name: str) -> Iterator[Key]:
    """Until a step is built, the build that it replaces stays too."""
    plan = LastPlan(Record(path))
    _require_intact(plan, name)
    for entry in plan.current:
        is_built = home.store.path(entry.asset, entry.fingerprints[0]).is_dir()
        yield from ((entry.asset, fingerprint) for fingerprint in entry.fingerprints[: 1 if is_built else None])
        yield from entry.starts


def _imported(home: Home) -> Iterator[Key]:
    for folder in home.store.folders():
        if folder.parent.name in IRREPLACEABLE:
            yield folder.parent.name, folder.name


def _ordered(home: Home) -> Iterator[Key]:
    pending = PendingSteps(home)
    for path in list_folder(home.pending_steps, "*/*.json"):
        with suppress(FileNotFoundError, CraftlineError):  # filled meanwhile, or of no use to any job
            is_recent = time.time() - path.stat().st_mtime < ORDER_DAYS * 86_400
            if is_recent and (order := pending.read(f"{path.parent.name}/{path.stem}")):
                step, _ = order
                yield step.asset, step.fingerprint
                yield from ((node.asset, fingerprint) for node, fingerprint in step.inputs)
                yield from step.starts
