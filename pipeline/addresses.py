"""An address such as `demo@2:real/0` names one artifact of an experiment, so that nobody has to look for its folder.

Before the colon is a run, a preset or a file. After it is a policy, as in `real/0`, `online_real/0` or `ppo`, or any
step as `status` names it, such as `report` or `trajectories[0]`.

An *artifact* is the folder that a *step* leaves in the store, and a *checkpoint* is one that holds a trained policy. A
*run* is an experiment as it was once started, which the *home*, the folder that holds the store, keeps under a name.
"""

from pathlib import Path

from assets.experiment.sweeps import variants_of
from assets.planner.status import status_of
from assets.registry import POLICY_LOADERS
from ops.policies.arms import ONLINE
from ops.settings import closest_match
from pipeline.experiments import is_preset_or_file, load_experiment, run_called
from resources.errors import BadInput
from resources.files import user_path
from resources.home.kept_runs import NamedRun
from resources.home.layout import Home
from resources.store.manifest import MANIFEST, split_step_name

_MOST_POLICIES_LISTED = 12

_FolderByStep = dict[str, Path | None]  # None if the step is not built


def is_address(source: Path | str) -> bool:
    """Say whether an argument is an address. A path that exists is none, even with a colon in it."""
    return ":" in str(source) and not user_path(source).exists()


def names_an_artifact(source: Path | str) -> bool:
    """Say whether an argument is an address, or the path of an artifact's folder."""
    return is_address(source) or (user_path(source) / MANIFEST).is_file()


def find_artifact(source: Path | str, home: Home) -> Path:
    """Return the folder of the artifact at an address. Anything else is taken to be the folder's path."""
    if not is_address(source):
        _refuse_whole_experiment(str(source), home)
        return Path(source)

    experiment, _, wanted = str(source).rpartition(":")
    named_run = run_called(experiment, home)
    folders = _recorded_folders(named_run, home) if named_run else _planned_folders(experiment, home)

    steps_by_policy = _steps_by_policy(folders)
    step = steps_by_policy.get(wanted, wanted)
    if step not in folders:
        guess = closest_match(wanted, [*steps_by_policy, *folders])
        policies = ", ".join(list(steps_by_policy)[:_MOST_POLICIES_LISTED]) or "none"
        raise BadInput(f"{experiment} has no {wanted}. Did you mean {guess}? Its policies include: {policies}.")

    folder = folders[step]
    if folder is None:
        raise BadInput(f"{home.root} lacks {step} of {experiment}. Run `craftline run {experiment}` first.")
    return folder


def _refuse_whole_experiment(source: str, home: Home) -> None:
    if user_path(source).exists():
        return
    if is_preset_or_file(source) or run_called(source, home):
        raise BadInput(f"{source} is a whole experiment. Name a part of it, as in {source}:real/0 or {source}:ppo.")


def _recorded_folders(named: NamedRun, home: Home) -> _FolderByStep:
    """Return the folders of the steps as the run planned them, whatever has changed since."""
    variants = named.run.record.variants
    if named.position is None and len(variants) > 1:
        raise BadInput(f"{named.name} is a sweep. Name one of its variants, such as {named.run.numbered(variants[0])}.")

    folders: _FolderByStep = {}
    for step, fingerprint in named.run.fingerprints().get(named.position or 0, {}).items():
        asset, _ = split_step_name(step)
        folder = home.store.path(asset, fingerprint)
        folders[step] = folder if folder.is_dir() else None
    return folders


def _planned_folders(source: str, home: Home) -> _FolderByStep:
    """Return the folders of the steps that a file or a preset has now, as far as they are up to date."""
    variants = variants_of(load_experiment(source, home=home.root))
    if len(variants) > 1:
        raise BadInput(f"{source} is a sweep. Name one of its variants, as `craftline runs` lists them.")
    states = status_of(variants[0], home).states.values()
    return {state.name: state.path if state.state == "fresh" else None for state in states}


def _steps_by_policy(folders: _FolderByStep) -> dict[str, str]:
    """Return the name of each checkpoint's step, by the name that reports give its policy."""
    steps = {}
    for step in folders:
        asset, partition = split_step_name(step)
        if asset not in POLICY_LOADERS:
            continue
        if partition is None:
            steps[asset.removesuffix("_policy")] = step
        elif asset == "online_policy":
            steps[ONLINE + partition] = step
        elif "/" in partition:  # a skill's partition is a number, which means little without its asset
            steps[partition] = step
    return steps
