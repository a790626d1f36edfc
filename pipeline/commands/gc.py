"""`craftline gc` works out what a home must keep, and frees the rest.

The *roots* are the artifacts that something still needs: an experiment's plan, an import, a running command or a job
that is yet to run. They are kept with all that they were made from, and so are MLflow's registered models. An *owner*
is an experiment's name as one file or preset has it, with the plans that it has recorded in the home.

The *home* is the folder that holds the store. A *step* builds one partition of an asset. Its output in the store is an
*artifact*, which is identified by a hash called its *fingerprint*. An artifact's *key* is its asset and its
fingerprint. A *plan* lists an experiment's steps, and a *claim* marks the artifacts that a running command is using.
"""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from assets.experiment.sweeps import variants_of
from assets.pinning import PinnedCode
from assets.planner.plan import make_plan
from assets.planner.selection import Selection, used_assets
from assets.planner.sources import with_imports
from assets.registry import KINDS
from assets.settings import VARIANT_MARK, Experiment
from pipeline.executors.executor import PendingSteps
from pipeline.experiments import PRESETS, is_preset_or_file, load_experiment, run_called
from resources.errors import BadInput, CraftlineError
from resources.files import list_folder, user_path
from resources.home.garbage import (
    IRREPLACEABLE,
    ArtifactKey,
    Garbage,
    discard,
    empty_trash,
    find_garbage,
    frozen_claims,
)
from resources.home.kept_runs import KeptRun, is_numbered_name
from resources.home.last_plan import LastPlan, PlanOwner
from resources.home.layout import Home, Record
from resources.models.revisions import ModelResolver
from resources.store.manifest import split_step_name
from resources.store.store import CachedStore

if TYPE_CHECKING:
    from resources.tracking.mlflow_tracker import Tracker

log = logging.getLogger(__name__)

_MAX_PENDING_SECONDS = 30 * 86_400  # a job can outlive the run that sent it, but not by this long


@dataclass(frozen=True)
class GarbageReport:
    """The report says what `gc` has freed, or would free, and what it keeps."""

    garbage: list[Garbage]
    planned_by: dict[Path, list[str]]  # for each piece of garbage, the experiments that once planned it
    kept_experiments: list[str]
    runs_losing_reports: list[str]  # of those that stay listed
    unregistered: list[str]  # MLflow's model versions, as NAME/VERSION
    held_by_models: int  # the bytes that `unregister` would free as well

    @property
    def total_bytes(self) -> int:
        """Deleting the garbage frees this many bytes."""
        return sum(item.bytes for item in self.garbage)


class _OwnerChoice(NamedTuple):
    """The choice says whose recorded plans still count, once `--forget` has been applied."""

    kept: list[PlanOwner]
    forgotten: list[PlanOwner]
    unreadable_names: set[str]  # of experiments whose last plan is damaged, and so has no owner
    forgotten_runs: list[KeptRun]
    forgotten_plans: set[Path]  # the files in which kept owners have recorded a forgotten run

    @property
    def kept_names(self) -> list[str]:
        """Each name is here once, though several files may share it."""
        return list(dict.fromkeys(owner.name for owner in self.kept))


def collect_garbage(
    home: Home, keep: Sequence[Experiment], *, forget: Sequence[str], unregister: bool, delete: bool
) -> GarbageReport:
    """Find what nothing in the home needs, and remove it if `delete` is set.

    `keep` are experiments to keep even if they haven't run here, and `forget` names those to keep no longer. With
    `unregister`, a registered model is kept only if it is pinned, as by an alias in MLflow.
    """
    home.require_present()
    tracker = _tracker_if_any(home)
    requested = {key for experiment in keep for key in _keys_planned_now(home, experiment)}

    # No command can claim an artifact between our finding that it is garbage and our discarding it.
    with frozen_claims(home) as claimed:
        owners = PlanOwner.all(home)
        runs = KeptRun.all(home)
        choice = _choose_owners(home, owners, runs, forget)
        roots = requested | claimed | _roots_recorded_in(home, choice)

        models = tracker.registered_versions() if tracker else []
        store = CachedStore(home.root)
        garbage_if_unregistered = find_garbage(store, roots, [model.key for model in models if model.is_pinned])
        garbage = garbage_if_unregistered
        if models and not unregister:
            garbage = find_garbage(store, roots, [model.key for model in models])
        garbage_paths = {item.path for item in garbage}
        runs_losing_reports = _runs_losing_reports(runs, garbage_paths, choice.forgotten_runs)
        dropped_models = [model for model in models if home.store.path(*model.key) in garbage_paths]

        if delete:
            _delete_forgotten_plans(home, choice)
            if tracker:
                tracker.unregister(dropped_models)
            discard(home.store, garbage_paths)
    if delete:
        empty_trash(home.store)  # which is slow, and so is done after the claims are free again

    return GarbageReport(
        garbage=garbage,
        planned_by=_who_planned(garbage, owners),
        kept_experiments=choice.kept_names,
        runs_losing_reports=runs_losing_reports,
        unregistered=[f"{model.name}/{model.version}" for model in dropped_models],
        held_by_models=sum(item.bytes for item in garbage_if_unregistered if item.path not in garbage_paths),
    )


def _tracker_if_any(home: Home) -> "Tracker | None":
    """Connect to MLflow, unless the home has never used it."""
    if not os.environ.get("MLFLOW_TRACKING_URI") and not home.mlflow.exists():
        return None
    from resources.tracking.mlflow_tracker import Tracker

    return Tracker(home)


def _choose_owners(
    home: Home, owners: Sequence[PlanOwner], runs: Sequence[KeptRun], forget: Sequence[str]
) -> _OwnerChoice:
    """Split the owners into kept and forgotten. Refuse a damaged plan that is not forgotten: its needs are unknown."""
    remembered = [owner for owner in owners if owner.plan_files]  # the others were forgotten before
    unreadable_names = set(home.experiments()) - {owner.name for owner in remembered}

    run_names = {name for name in forget if is_numbered_name(name) and not is_preset_or_file(name)}
    forgotten_runs = [_run_to_forget(name, home) for name in run_names]
    forgotten_plans = set(_plans_only_of(forgotten_runs, runs, remembered))

    forgotten = [owner for owner in remembered if forgotten_plans.issuperset(owner.plan_files)]
    for name in set(forget) - unreadable_names - run_names:
        forgotten += _owners_called(name, remembered)
        forgotten_runs += [run for run in runs if _is_run_of(name, run)]
    kept = [owner for owner in remembered if owner not in forgotten]

    names_to_keep = {owner.name for owner in kept} | (unreadable_names - set(forget))
    for name in names_to_keep & set(home.experiments()):
        _require_intact(LastPlan(home.last_plan(name)), name)
    return _OwnerChoice(kept, forgotten, unreadable_names, forgotten_runs, forgotten_plans)


def _run_to_forget(name: str, home: Home) -> KeptRun:
    named = run_called(name, home)
    assert named  # a numbered name that is no run's is refused
    if named.position is not None:
        raise BadInput(f"--forget: {name} is a variant. Forget its whole sweep, {named.run.name}.", field="forget")
    return named.run


def _is_run_of(name_or_file: str, run: KeptRun) -> bool:
    return name_or_file == run.record.experiment or str(user_path(name_or_file)) == run.record.source


def _plans_only_of(
    forgotten: Sequence[KeptRun], runs: Sequence[KeptRun], owners: Sequence[PlanOwner]
) -> Iterator[Path]:
    """Yield the owners' plans that hold a forgotten run's steps, unless a run that stays relies on that plan."""
    if not forgotten:
        return
    forgotten_plans = _plans_of(forgotten)
    other_plans = _plans_of([run for run in runs if run not in forgotten])
    names = {name for run in forgotten for name in (run.record.experiment, *run.record.variants)}
    plan_files = [file for owner in owners if owner.name in names for file in owner.plan_files]

    # A plan can hold several runs, since after a partial one it still has the other steps of the run before.
    forgotten_steps = set().union(*forgotten_plans)
    for plan_file in plan_files:
        recorded = {entry.fingerprints[0] for entry in LastPlan(Record(plan_file)).current}
        holds_a_forgotten_run = any(plan <= recorded for plan in forgotten_plans)
        holds_more_of_another = any(plan <= recorded and plan - forgotten_steps for plan in other_plans)
        if holds_a_forgotten_run and not holds_more_of_another and recorded not in other_plans:
            yield plan_file


def _plans_of(runs: Iterable[KeptRun]) -> list[set[str]]:
    """Return the fingerprints of each variant of each run."""
    return [set(steps.values()) for run in runs for steps in run.fingerprints().values()]


def _runs_losing_reports(
    runs: Sequence[KeptRun], garbage_paths: set[Path], forgotten_runs: Sequence[KeptRun]
) -> list[str]:
    lost_reports = {path.name for path in garbage_paths if _is_report(path.parent.name)}
    names = []
    for run in runs:
        loses_one = any(lost_reports.intersection(steps.values()) for steps in run.fingerprints().values())
        if loses_one and run not in forgotten_runs:
            names.append(run.name)
    return names


def _is_report(asset: str) -> bool:
    return asset in KINDS and KINDS[asset].is_report


def _owners_called(name_or_file: str, owners: Sequence[PlanOwner]) -> list[PlanOwner]:
    """Return the owners that an argument of `--forget` means.

    A name stands for every file that has it, and for its sweep's variants. A file stands for itself alone.
    """
    matches = [owner for owner in owners if name_or_file in _names_of(owner)]
    if not matches:
        matches = [owner for owner in owners if owner.source == str(user_path(name_or_file))]
    if not matches:
        known = ", ".join(map(str, owners)) or "none"
        raise BadInput(f"--forget: {name_or_file} has not run in this home. It has {known}.", field="forget")
    return matches


def _names_of(owner: PlanOwner) -> set[str]:
    """Return the owner's name, and that of its sweep if it is a variant."""
    return {owner.name, owner.name.partition(VARIANT_MARK)[0]}


def _require_intact(plan: LastPlan, name: str) -> None:
    if not plan.entries:
        raise BadInput(f"{plan.path} is damaged. Run {name} again, or pass --forget {name}.", file=plan.path)


def _roots_recorded_in(home: Home, choice: _OwnerChoice) -> set[ArtifactKey]:
    """Return the artifacts that the home's imports, pending jobs and kept experiments need."""
    roots = set(_imported_keys(home))
    roots.update(_pending_keys(home))
    for owner in choice.kept:
        for plan_file in set(owner.plan_files) - choice.forgotten_plans:
            roots.update(_keys_in_recorded_plan(home, plan_file, owner.name))
    owners_with_files = [owner for owner in choice.kept if owner.without_overrides.path not in choice.forgotten_plans]
    roots.update(_keys_in_current_files(home, owners_with_files))
    return roots


def _imported_keys(home: Home) -> Iterator[ArtifactKey]:
    """Yield every imported shard and checkpoint, since the store may hold the only copy."""
    for folder in home.store.folders():
        if folder.parent.name in IRREPLACEABLE:
            yield folder.parent.name, folder.name


def _pending_keys(home: Home) -> Iterator[ArtifactKey]:
    """Yield each step that waits for a job or a worker, with its inputs and the checkpoints that it starts from."""
    pending_steps = PendingSteps(home)
    for path in list_folder(home.pending_steps, "*/*.json"):
        with suppress(FileNotFoundError, CraftlineError):  # it was built meanwhile, or is of no use to any job
            if time.time() - path.stat().st_mtime >= _MAX_PENDING_SECONDS:
                continue
            pending = pending_steps.read(f"{path.parent.name}/{path.stem}")
            if pending is None:
                continue
            step = pending.step
            yield step.asset, step.fingerprint
            for node, fingerprint in step.inputs:
                yield node.asset, fingerprint
            yield from step.starts


def _keys_in_recorded_plan(home: Home, plan_file: Path, name: str) -> Iterator[ArtifactKey]:
    """Yield a plan's steps, the checkpoints that they start from, and the earlier build of any that is unbuilt."""
    plan = LastPlan(Record(plan_file))
    _require_intact(plan, name)
    for entry in plan.current:
        planned_fingerprint, *replaced_fingerprints = entry.fingerprints
        yield entry.asset, planned_fingerprint
        if not home.store.path(entry.asset, planned_fingerprint).is_dir():
            for fingerprint in replaced_fingerprints:
                yield entry.asset, fingerprint
        yield from entry.starts


def _keys_in_current_files(home: Home, owners: Sequence[PlanOwner]) -> Iterator[ArtifactKey]:
    """Yield what the owners' files plan as they now stand.

    The recorded plans are not enough, since a file that was only ever run with `--set` has none of its own.
    """
    names_by_source: dict[str, set[str]] = {}
    for owner in owners:
        names_by_source.setdefault(owner.source, set()).update(_names_of(owner))

    for source, names in names_by_source.items():
        if source not in PRESETS and not Path(source).is_file():
            continue
        try:
            experiment = load_experiment(source)
            if experiment.name in names:
                yield from _keys_planned_now(home, experiment)
        except BadInput as error:
            log.warning("Only the recorded plans of %s are kept, since it can't be planned: %s", source, error.message)


def _keys_planned_now(home: Home, experiment: Experiment) -> list[ArtifactKey]:
    keys: list[ArtifactKey] = []
    for steps in experiment.source.planned.values():  # a kept run's, which today's plan may no longer match
        for step, fingerprint in steps.items():
            asset, _ = split_step_name(step)
            keys.append((asset, fingerprint))

    models = ModelResolver(home.models, online=False)
    pinned_code: PinnedCode = {}
    for variant in variants_of(experiment):
        resolved = with_imports(variant, home)
        every_asset = Selection(used_assets(resolved))  # one that nothing reads may be stored all the same
        keys += make_plan(resolved, models, selection=every_asset, pinned_code=pinned_code).artifacts
    return keys


def _delete_forgotten_plans(home: Home, choice: _OwnerChoice) -> None:
    """Delete the forgotten runs and plans, and each name's last plan unless another file still has that name."""
    forgotten_names = choice.unreadable_names | {owner.name for owner in choice.forgotten}
    for name in forgotten_names - set(choice.kept_names):
        home.last_plan(name).path.unlink(missing_ok=True)
    for owner in choice.forgotten:
        for plan_file in owner.plan_files:
            plan_file.unlink()
    for plan_file in choice.forgotten_plans:
        plan_file.unlink(missing_ok=True)
    for run in choice.forgotten_runs:
        run.forget()


def _who_planned(garbage: Iterable[Garbage], owners: Iterable[PlanOwner]) -> dict[Path, list[str]]:
    fingerprints_by_owner = {str(owner): owner.ever_planned for owner in owners}
    planned_by = {}
    for item in garbage:
        planned_by[item.path] = [
            owner for owner, fingerprints in fingerprints_by_owner.items() if item.fingerprint in fingerprints
        ]
    return planned_by
