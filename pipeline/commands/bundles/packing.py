"""`craftline bundle` packs an experiment with all its artifacts and the user's own files.

Before it writes the bundle, it checks that another home would plan the very same steps from it, and that none of its
files holds a secret.

A *bundle* is one zip file, which `craftline import` takes into another *home*, the folder that holds a store. A *step*
builds one partition of an asset. Its output in the store is an *artifact*, which is identified by a hash called its
*fingerprint*. A *plan* lists the steps of one *variant*, which is one combination of a sweep's values. A *catalogue*
lists the pieces of an imported dataset.
"""

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from assets.experiment.sweeps import variants_of
from assets.pinning import PinnedCode
from assets.planner.plan import Plan, make_plan
from assets.planner.sources import with_imports
from assets.planner.status import PlanStatus
from assets.settings import Experiment
from ops.data.imports.catalogue import Catalogue
from pipeline.commands.bundles.portable import FileRelocator, portable_settings
from pipeline.commands.bundles.secrets import SecretScanner
from pipeline.experiments import ExperimentLike, as_experiment, load_experiment
from resources.errors import BadInput
from resources.files import user_path
from resources.home.garbage import Claim
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from resources.store.artifact import Artifact
from resources.store.bundle_file import EXPERIMENT, BundleIndex, pack
from resources.store.manifest import MANIFEST
from resources.store.store import PUBLISHED, CachedStore

_EXPERIMENT_HEADER = "# Written by `craftline bundle`. Every setting that is not here has its default.\n"


class _Members(NamedTuple):
    """These are the bundle's files, each by its name in the bundle."""

    files: dict[str, Path]  # what is read to pack it
    origins: dict[str, Path | str]  # where the user can find it, if it holds a secret


def bundle(experiment: ExperimentLike, home: Path | str | None = None, *, output: Path | str | None = None) -> Path:
    """Pack a finished experiment for another home, and return the new file's path. The default is `NAME.zip`."""
    experiment = as_experiment(experiment, home)
    target = bundle_path(experiment, output)
    write_bundle(experiment, Home.at(home), target)
    return target


def bundle_path(experiment: Experiment, chosen: Path | str | None) -> Path:
    """Return the path that was chosen for an experiment's bundle, or else the default."""
    return user_path(chosen or f"{experiment.name}.zip", field="output")


def write_bundle(experiment: Experiment, home: Home, target: Path) -> BundleIndex:
    """Write the bundle of a finished experiment to a new file, and return the bundle's index."""
    _require_new_file(target)
    home.require_present()
    resolver = ModelResolver(home.models, online=False)
    plans = _plans_of(experiment, home, resolver)
    source_name = experiment.source.name

    with (
        closing(Claim(home, [key for plan in plans for key in plan.artifacts])),  # so that `gc` deletes none meanwhile
        tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as draft,
    ):
        artifacts = _fresh_artifacts(plans, home)

        # This folder is laid out like a home, and has all of the bundle but the artifacts' own files.
        staging = Path(draft) / "bundle"
        relocator = FileRelocator(staging, _current_locations(plans))
        _stage_experiment_file(experiment, plans, relocator, staging)
        _stage_catalogues(plans, home, relocator, staging)

        models = _models_used(resolver, plans)
        index = BundleIndex(name=experiment.name, models=models, plans=_plan_again_from(staging, models, plans))
        members = _stage_artifacts(artifacts, relocator, staging, source_name)
        _require_no_secret(index, members)

        draft_file = Path(draft) / "bundle.zip"
        index = pack(index, members.files, draft_file)
        draft_file.rename(target)
    return index


def _plans_of(experiment: Experiment, home: Home, resolver: ModelResolver) -> list[Plan]:
    pinned_code: PinnedCode = {}
    variants = [with_imports(variant, home) for variant in variants_of(experiment)]
    return [make_plan(variant, resolver, pinned_code=pinned_code) for variant in variants]


def _require_new_file(target: Path) -> None:
    if target.exists():
        problem = "is there already"
    elif not target.parent.is_dir():
        problem = "is in a folder that does not exist"
    else:
        return
    raise BadInput(f"{target} {problem}. Choose another with --output.", file=target, field="output")


def _fresh_artifacts(plans: Sequence[Plan], home: Home) -> list[Artifact]:
    """Return each artifact of the plans once, or refuse if any step is not fresh."""
    artifacts_by_path: dict[Path, Artifact] = {}
    store = CachedStore(home.root)
    for plan in plans:
        status = PlanStatus(plan, home, store=store)
        status.mark_changes_since_its_run()
        for state in status.states.values():
            if state.state != "fresh":
                raise BadInput(
                    f"{plan.experiment.name}: {state.name} is {state.state}. {plan.experiment.source.advice_to_run}"
                )
        artifacts_by_path |= {artifact.path: artifact for artifact in status.artifacts.values() if artifact}
    return list(artifacts_by_path.values())


def _current_locations(plans: Sequence[Plan]) -> dict[str, str]:
    """Return where each file that a recipe names by its content is today."""
    locations: dict[str, str] = {}
    for plan in plans:
        for step in plan.steps.values():
            locations.update(step.locations)
    return locations


def _stage_experiment_file(
    experiment: Experiment, plans: Sequence[Plan], relocator: FileRelocator, staging: Path
) -> None:
    """Write the bundle's experiment file. Making its settings also copies the user's files that they name."""
    settings = portable_settings(experiment, plans, relocator)
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None)
    staging.mkdir(exist_ok=True)
    (staging / EXPERIMENT).write_text(_EXPERIMENT_HEADER + text, "utf-8")


def _stage_catalogues(plans: Sequence[Plan], home: Home, relocator: FileRelocator, staging: Path) -> None:
    """Copy the catalogue of each import that the plans use, without this machine's paths."""
    import_names = {name for plan in plans for name in plan.experiment.dataset.import_names}
    for name in import_names:
        shards = [
            shard.model_copy(update={"locations": relocator.relocate_locations(shard.locations)})
            for shard in Catalogue.read(home, name).shards
        ]
        Catalogue(shards=shards).write(Home(staging), name)


def _stage_artifacts(
    artifacts: Iterable[Artifact], relocator: FileRelocator, staging: Path, source_name: str
) -> _Members:
    """Write the artifacts' manifests, and list all that is to be packed. Their other files are read from the store."""
    origins: dict[str, Path | str] = {**relocator.originals, EXPERIMENT: f"`craftline config {source_name}`"}
    files_in_store: dict[str, Path] = {}
    for artifact in artifacts:
        folder = f"{PUBLISHED}/{artifact.manifest.asset}/{artifact.manifest.fingerprint}"
        relocator.write_manifest(artifact.manifest, staging / folder)
        origins[f"{folder}/{MANIFEST}"] = artifact.path / MANIFEST
        for name in artifact.manifest.files:
            files_in_store[f"{folder}/{name}"] = artifact.verified_path(name)

    staged_files = {str(path.relative_to(staging)): path for path in sorted(staging.rglob("*")) if path.is_file()}
    return _Members(files=staged_files | files_in_store, origins=origins | files_in_store)


def _require_no_secret(index: BundleIndex, members: _Members) -> None:
    """Check all that is packed. The user's own files come first, since a secret elsewhere most likely came from one."""
    scanner = SecretScanner()
    for name in dict.fromkeys([*members.origins, *members.files]):
        scanner.check_text(name, "The name of one of the experiment's files")
        scanner.check_file(members.files[name], members.origins.get(name, name))
    scanner.check_text(index.model_dump_json(), "The name of the experiment, of a step or of a model")


def _models_used(resolver: ModelResolver, plans: Sequence[Plan]) -> dict[str, Any]:
    """Return what a home must remember of the plans' models to plan them offline.

    Models are keyed by commit, so that no name such as `main` comes to mean another model in the other home.
    """
    commits = {revision for plan in plans for revision in plan.revisions.values()}
    models = {}
    for key, model in resolver.learned.items():
        if model.get("revision") in commits:
            model_name = key.rpartition("@")[0]
            models[f"{model_name}@{model['revision']}"] = model
    for key, traits in resolver.traits_used.items():
        models[key] = asdict(traits)
    return models | resolver.thinking_used


def _plan_again_from(staging: Path, models: dict[str, Any], plans: Sequence[Plan]) -> dict[str, dict[str, str]]:
    """Plan as the other home will, with only what is in the bundle, and refuse if any fingerprint would change.

    Return each step's fingerprint, by the name of its variant and then by its own.
    """
    other_home = Home(staging)
    other_home.models.update(models)
    resolver = ModelResolver(other_home.models, online=False)
    other_home.models.path.unlink(missing_ok=True)  # the resolver has read it, and it is no file of the bundle

    fingerprints = {}
    new_plans = _plans_of(load_experiment(staging / EXPERIMENT), other_home, resolver)
    for new_plan, plan in zip(new_plans, plans, strict=True):
        new_steps = new_plan.steps
        for node, step in plan.steps.items():
            if node not in new_steps or new_steps[node].fingerprint != step.fingerprint:
                raise BadInput(
                    f"{plan.experiment.name}: {node.name} would be stale in another home, so nothing was packed. Keep "
                    "your modules beside the experiment file, and sweep models as named variants."
                )
        fingerprints[new_plan.experiment.name] = {node.name: step.fingerprint for node, step in new_steps.items()}
    return fingerprints
