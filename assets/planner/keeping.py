"""Whoever starts a run has the home keep it here, so that it is listed and can be named from then on.

A *run* is an experiment with one set of settings, files and model revisions. Starting it again, even on another machine
or only in part, makes no new one. A *plan* lists the steps of one *variant*, which is one combination of the values
that a sweep tries. The *home* is the folder that holds the store and Craftline's records.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime

from assets.experiment.kept_settings import copy_users_files, identity_of, settings_to_keep
from assets.experiment.sweeps import mixes_of, name_of, value_at
from assets.planner.plan import Plan
from assets.settings import Experiment
from resources.home.kept_runs import Fingerprints, KeptRun, NamedRun, RunRecord, find_run, locked_family, new_run_folder
from resources.home.layout import Home
from resources.models.revisions import hub_key


def keep_run(experiment: Experiment, home: Home, plans: Iterable[Plan]) -> NamedRun:
    """Keep the run that is starting. `plans` are those of some or all of its variants, and may be partial."""
    variant_names = _variant_names(experiment)
    planned = {}
    commits = {}
    for plan in plans:
        position = variant_names.index(plan.experiment.name) if variant_names else 0
        planned[position] = {node.name: step.fingerprint for node, step in plan.steps.items()}
        for section, commit in plan.revisions.items():
            settings = value_at(plan.experiment, section)
            commits[hub_key(settings.model, settings.revision)] = commit

    with locked_family(home, experiment.family) as earlier_runs:
        variant = _as_variant_of_its_sweep(experiment, home, planned)
        if variant:
            return variant

        record = _record_of(experiment, home, commits, only_paths=False)
        same_run = _find_same(record, planned, earlier_runs)
        if same_run is None:
            run = KeptRun(new_run_folder(home, experiment.family), record)
        else:  # it is being started again
            run = _started_again(same_run, record)
        run.save(planned)
    return NamedRun(run, None)


def keep_imported_run(experiment: Experiment, home: Home, planned: Mapping[int, Fingerprints]) -> KeptRun:
    """Keep a bundle's experiment as a run, unless the home has that run already. None of its code is run."""
    with locked_family(home, experiment.family) as earlier_runs:
        record = _record_of(experiment, home, commits={}, only_paths=True)  # its file has the models' revisions
        run = _find_same(record, planned, earlier_runs)
        if run is None:
            run = KeptRun(new_run_folder(home, experiment.family), record)
        run.save(planned)
    return run


def _record_of(experiment: Experiment, home: Home, commits: dict[str, str], *, only_paths: bool) -> RunRecord:
    settings = settings_to_keep(experiment)
    copies = copy_users_files(settings, home, only_paths=only_paths)
    return RunRecord(
        experiment=experiment.name,
        variants=_variant_names(experiment),
        identity=identity_of(settings, copies),
        source=experiment.source.name,
        overrides=list(experiment.source.overrides),
        last_started=datetime.now(UTC),
        settings=settings,
        copies=copies,
        commits=commits,
    )


def _variant_names(experiment: Experiment) -> list[str]:
    if not experiment.sweep:
        return []
    return [name_of(experiment.name, mix) for mix in mixes_of(experiment)]


def _as_variant_of_its_sweep(
    experiment: Experiment, home: Home, planned: Mapping[int, Fingerprints]
) -> NamedRun | None:
    """If the experiment is a kept sweep's variant, just as it was, add its steps to that run and return its name."""
    named = find_run(home, experiment.source.name) if experiment.source.planned else None
    if named is None or named.position is None or not planned:
        return None

    in_sweep = {named.position: planned[0]}
    if not named.run.agrees_with(in_sweep):
        return None
    named.run.save(in_sweep)
    return named


def _find_same(record: RunRecord, planned: Mapping[int, Fingerprints], runs: Sequence[KeptRun]) -> KeptRun | None:
    """Return the latest run with the same settings and steps. A model, an import or Craftline may change the steps."""
    for run in reversed(runs):
        if run.record.identity == record.identity and run.agrees_with(planned):
            return run
    return None


def _started_again(earlier: KeptRun, new: RunRecord) -> KeptRun:
    """Take where the files are and where work is run from the new start, and the run's origin from the first."""
    first = earlier.record
    unchanged = {
        "variants": first.variants,  # their names may hash where a file is
        "source": first.source,
        "overrides": first.overrides,
        "commits": first.commits | new.commits,
    }
    return KeptRun(earlier.folder, new.model_copy(update=unchanged))
