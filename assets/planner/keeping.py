"""Whoever starts a run has the home keep it here, so that it is listed and can be named from then on.

A *run* is an experiment with one set of settings, files and model revisions. Starting it again, even on another machine
or only in part, makes no new one. A *plan* lists the steps of one *variant*, which is one combination of the values
that a sweep tries. The *home* is the folder that holds the store and Craftline's records.
"""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from assets.experiment.kept_settings import copy_users_files, identity_of, settings_to_keep
from assets.experiment.sweeps import mixes_of, name_of, value_at
from assets.planner.plan import Plan
from assets.settings import Experiment
from resources.home.kept_runs import Fingerprints, KeptRun, RunRecord, locked_family, new_run_folder
from resources.home.layout import Home
from resources.models.revisions import hub_key


def keep_run(experiment: Experiment, home: Home, plans: Iterable[Plan]) -> KeptRun:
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
    return keep_steps_as_run(experiment, home, planned, commits)


def keep_steps_as_run(
    experiment: Experiment, home: Home, planned: Mapping[int, Fingerprints], commits: dict[str, str]
) -> KeptRun:
    """Keep a run whose steps are known, by each variant's position. `commits` are by `MODEL@REVISION`."""
    settings = settings_to_keep(experiment)
    copies = copy_users_files(settings, home)
    record = RunRecord(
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

    with locked_family(home, experiment.family) as earlier_runs:
        same_runs = [earlier for earlier in earlier_runs if _is_same_run(earlier.record, record)]
        if same_runs:
            run = _started_again(same_runs[-1], record)
        else:
            run = KeptRun(new_run_folder(home, experiment.family), record)
        run.save(planned)
    return run


def _variant_names(experiment: Experiment) -> list[str]:
    if not experiment.sweep:
        return []
    return [name_of(experiment.name, mix) for mix in mixes_of(experiment)]


def _is_same_run(earlier: RunRecord, new: RunRecord) -> bool:
    """Compare settings and models. A run that stopped before a model was needed has no commit for it yet."""
    shared_models = earlier.commits.keys() & new.commits.keys()
    has_same_models = all(earlier.commits[model] == new.commits[model] for model in shared_models)
    return earlier.identity == new.identity and has_same_models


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
