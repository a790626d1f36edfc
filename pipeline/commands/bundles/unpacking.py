"""`craftline import` takes a bundle into a home.

A bundle may come from a stranger. So all of it is checked before any of it is used, and none of its code is run.

A *bundle* is a zip file of an experiment with its *artifacts*, the built partitions of its assets, and its *index*
lists all that it holds. The *home* is the folder that holds the store of built artifacts, with Dagster's and MLflow's
records. An artifact's *fingerprint* names its folder there, and its *manifest* records its files and inputs. A *plan*
lists the artifacts that an experiment needs, or one *variant* of a sweep. A *catalogue* lists the pieces of an imported
dataset.
"""

import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from assets.experiment.assignments import SWEEP_PREFIX, VARIANTS_KEY, Assignment, from_file_text
from assets.experiment.sweeps import variants_of
from assets.experiment.users_files import SITE_SECTIONS, files_included_by, is_existing_path
from assets.planner.keeping import keep_imported_run
from assets.registry import KINDS
from assets.settings import Experiment
from ops.data.imports.catalogue import Catalogue
from ops.report.settings import PAGE
from ops.settings import flatten, safe_name
from pipeline.experiments import load_experiment
from resources.errors import BadInput, Damage
from resources.files import read_typed_text
from resources.home.garbage import Claim
from resources.home.last_plan import LastPlan, PlannedStep, PlanOwner
from resources.home.layout import Home
from resources.plugins import is_reference
from resources.store.artifact import Artifact
from resources.store.bundle_file import (
    EXPERIMENT,
    USERS_FILES,
    BundleIndex,
    damaged_bundle_error,
    escaping_path_error,
    require_inside,
    unpack,
)
from resources.store.manifest import MANIFEST, FileEntry, Manifest, content_digest, split_step_name

# A bundle may tell a home about a model at one commit, or about its traits, but never what a name such as `main` means.
_ACCEPTED_MODEL_KEY = re.compile(r".+@[0-9a-f]{40}|traits .+")


class ImportedBundle(NamedTuple):
    """An imported bundle is reported with these fields, which are also the keys of `craftline import --json`."""

    experiment: Path  # its file
    run: str  # its name in `craftline runs`
    artifacts: int
    added: int  # the artifacts that the home didn't have
    reports: list[Path]
    code: list[Path]  # its author's modules, which the user should read before running the experiment


def import_bundle(bundle: Path, home: Home, name: str | None) -> ImportedBundle:
    """Add a bundle's artifacts to the store, and keep its experiment in the home under `name` or its own name."""
    home.require_writable()
    with tempfile.TemporaryDirectory(prefix=".bundle-", dir=home.root) as draft:
        staging = Path(draft)
        index = unpack(bundle, staging)
        artifacts = [_check_artifact(place, index, staging, bundle) for place in index.artifacts]
        _require_safe_names(index, staging, bundle)
        _require_self_contained_experiment(index, staging, bundle)

        target = home.bundle(name or index.name)
        catalogues = _read_catalogues(Home(staging))
        keys = [(artifact.manifest.asset, artifact.manifest.fingerprint) for artifact in artifacts]
        with closing(Claim(home, keys)):  # so that `gc` deletes none before the plans that keep them are recorded
            new_artifacts = _artifacts_to_add(artifacts, home, bundle)
            _require_no_other_imports_so_named(catalogues, home, bundle)

            _install_experiment_files(index, staging, target)
            for artifact in new_artifacts:
                _publish(artifact, home, target)
            for import_name in catalogues.keys() - home.imports():
                catalogues[import_name].write(home, import_name)
            _remember_models(index, home)
            _remember_plans(index, home, target / EXPERIMENT)
            run = keep_imported_run(load_experiment(target / EXPERIMENT), home, dict(enumerate(index.plans.values())))

    return ImportedBundle(
        experiment=target / EXPERIMENT,
        run=run.name,
        artifacts=len(artifacts),
        added=len(new_artifacts),
        reports=[home.root / place / PAGE for place in index.artifacts if KINDS[place.parent.name].is_report],
        code=[target / file for file in index.users_files if file.endswith(".py")],
    )


def _check_artifact(place: PurePosixPath, index: BundleIndex, staging: Path, bundle: Path) -> Artifact:
    """Return the artifact at `place` in the bundle, if it is what its manifest says and its inputs are there too.

    Unpacking has already checked the files themselves against `index`.
    """
    folder = staging / place
    asset = folder.parent.name
    try:
        manifest = Manifest.read(folder)
    except (Damage, ValueError, KeyError) as error:
        raise damaged_bundle_error(bundle, f"the manifest of {asset!r} can't be read") from error

    refs = (manifest, *manifest.inputs)
    require_inside(bundle, [*manifest.files, *manifest.locations.values()])
    require_inside(bundle, (f"{ref.asset}/{ref.fingerprint}" for ref in refs))

    prefix = f"{place}/"
    files = {name.removeprefix(prefix): entry for name, entry in index.files.items() if name.startswith(prefix)}
    del files[MANIFEST]
    is_in_its_place = manifest.asset == asset and manifest.fingerprint == folder.name and asset in KINDS
    if not is_in_its_place or files != manifest.files or content_digest(files) != manifest.digest:
        raise damaged_bundle_error(bundle, f"{manifest.name!r} is not what its manifest says")

    staged_store = folder.parent.parent
    for ref in refs:
        if not (staged_store / ref.asset / ref.fingerprint).is_dir():
            raise damaged_bundle_error(bundle, f"it lacks {ref.name!r}")
    return Artifact(folder, manifest)


def _require_safe_names(index: BundleIndex, staging: Path, bundle: Path) -> None:
    """Refuse any name in the bundle that would lead out of its folder, once it is made part of a path in the home."""
    for name in (index.name, *index.plans, *Home(staging).imports()):
        try:
            safe_name(name)
        except ValueError:
            raise escaping_path_error(bundle, name) from None

    for fingerprints in index.plans.values():
        require_inside(bundle, (f"{step}/{fingerprint}" for step, fingerprint in fingerprints.items()))


def _require_self_contained_experiment(index: BundleIndex, staging: Path, bundle: Path) -> None:
    """Refuse an experiment that names a file outside the bundle, or that says where or when work is run."""
    if EXPERIMENT not in index.files:
        raise damaged_bundle_error(bundle, f"it has no {EXPERIMENT}")

    # The keys are checked before the file is loaded, since loading would follow `extends`.
    assignments = from_file_text(read_typed_text(staging / EXPERIMENT), bundle / EXPERIMENT)
    for key in _assigned_keys(assignments):
        section = key.removeprefix(SWEEP_PREFIX).partition(".")[0]
        if section == "extends" or section in SITE_SECTIONS:
            raise damaged_bundle_error(bundle, f"its experiment sets {key}, which no bundle does")

    for variant in variants_of(load_experiment(staging / EXPERIMENT)):
        for path in _files_named_by(variant):
            if not path.is_relative_to(staging):
                raise escaping_path_error(bundle, str(path))


def _assigned_keys(assignments: Iterable[Assignment]) -> Iterator[str]:
    """Yield every key that an experiment file sets, including those within a sweep's named variants."""
    for assignment in assignments:
        yield assignment.key
        if assignment.key == VARIANTS_KEY and isinstance(assignment.value, dict):
            for variant_assignments in assignment.value.values():
                yield from _assigned_keys(variant_assignments)


def _files_named_by(experiment: Experiment) -> Iterator[Path]:
    """Yield the modules, files and folders that the settings name, and the files that a template includes."""
    for key, value in flatten(experiment.model_dump(mode="json")).items():
        entries = value if isinstance(value, list) else [value]
        for entry in entries:
            if not isinstance(entry, str):
                continue
            if entry.startswith("/") and is_reference(entry):
                yield Path(entry.rpartition(":")[0])
            elif is_existing_path(entry):
                yield Path(entry)
                for included in files_included_by(key, Path(entry)).values():
                    yield included.resolve()


def _read_catalogues(home: Home) -> dict[str, Catalogue]:
    return {name: Catalogue.read(home, name) for name in home.imports()}


def _artifacts_to_add(artifacts: Iterable[Artifact], home: Home, bundle: Path) -> list[Artifact]:
    """Return the artifacts that the home lacks. Refuse the bundle if the home has another build of any."""
    new_artifacts = []
    for artifact in artifacts:
        manifest = artifact.manifest
        present = home.store.find(manifest.asset, manifest.fingerprint)
        if present is None:
            new_artifacts.append(artifact)
        elif present.manifest.digest != manifest.digest or present.manifest.inputs != manifest.inputs:
            raise _conflict(f"its own build of {manifest.name}, with other bytes", home, bundle)
    return new_artifacts


def _require_no_other_imports_so_named(catalogues: Mapping[str, Catalogue], home: Home, bundle: Path) -> None:
    for name in catalogues.keys() & home.imports():
        recipes_in_home = [shard.recipe for shard in Catalogue.read(home, name).shards]
        recipes_in_bundle = [shard.recipe for shard in catalogues[name].shards]
        if recipes_in_home != recipes_in_bundle:
            raise _conflict(f"another import named {name}", home, bundle)


def _conflict(what_home_has: str, home: Home, bundle: Path) -> BadInput:
    return BadInput(
        f"{home.root} has {what_home_has}. Nothing was imported. Give {bundle.name} a home of its own, with --home.",
        file=bundle,
        field="home",
    )


def _install_experiment_files(index: BundleIndex, staging: Path, target: Path) -> None:
    """Move the experiment file and its author's own files to `target`, unless the very same ones are there."""
    names = [EXPERIMENT, *index.users_files]
    if target.exists():
        for name in names:
            if not (target / name).is_file() or FileEntry.of(target / name) != index.files[name]:
                raise BadInput(
                    f"{target} holds another bundle, or an edited one. Give this one a --name.",
                    file=target,
                    field="name",
                )
        return

    # They are gathered first, so that `target` appears whole, by one rename.
    gathered = Path(tempfile.mkdtemp(dir=staging)) / target.name
    gathered.mkdir()
    for top_level_name in {name.partition("/")[0] for name in names}:
        shutil.move(staging / top_level_name, gathered)
    target.parent.mkdir(exist_ok=True)
    gathered.rename(target)


def _publish(artifact: Artifact, home: Home, target: Path) -> None:
    """Move an artifact into the store, with its manifest pointing at its author's files in `target`."""
    locations = {}
    for name, location in artifact.manifest.locations.items():
        is_in_bundle = location.startswith(f"{USERS_FILES}/")
        locations[name] = str(target / location) if is_in_bundle else location
    manifest = artifact.manifest.model_copy(update={"locations": locations})

    asset_folder = home.store.path(manifest.asset, "")
    asset_folder.mkdir(parents=True, exist_ok=True)
    home.store.publish(Artifact(artifact.path, manifest))


def _remember_models(index: BundleIndex, home: Home) -> None:
    """Add the bundle's models to what the home knows, so that `status` needs no hub. Nothing known is replaced."""
    known_models = home.models.read()
    new_models = {}
    for key, model in index.models.items():
        if _ACCEPTED_MODEL_KEY.fullmatch(key) and key not in known_models:
            new_models[key] = model
    home.models.update(new_models)


def _remember_plans(index: BundleIndex, home: Home, experiment_file: Path) -> None:
    """Record each variant's plan as a run would, so that `gc` keeps its artifacts."""
    for variant_name, fingerprints in index.plans.items():
        owner = PlanOwner.of(home, variant_name, str(experiment_file))
        owner.remember(fingerprints.values())

        entries = {}
        for step_name, fingerprint in fingerprints.items():
            asset, _ = split_step_name(step_name)
            entries[step_name] = PlannedStep(asset, (fingerprint,))
        for last_plan in (LastPlan(home.last_plan(variant_name)), owner.latest, owner.without_overrides):
            last_plan.update(entries, fingerprints.keys())
