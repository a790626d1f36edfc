"""Taking a bundle into a home. All of it is checked before any of it is used, and none of its code is run."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from assets.experiment.assignments import NAMED, SWEEP, from_file_text
from assets.experiment.sweeps import variants_of
from assets.registry import KINDS
from assets.settings import Experiment
from ops.data.imports.catalogue import Catalogue
from ops.report.settings import PAGE
from ops.settings import flatten, safe_name
from pipeline.commands.bundles.portable import OF_A_SITE, included_by, is_path
from pipeline.experiments import load_experiment
from resources.errors import BadInput, Damage
from resources.files import read_typed_text
from resources.home.garbage import Claim
from resources.home.last_plan import Entry, LastPlan, Owner
from resources.home.layout import Home
from resources.plugins import is_reference
from resources.store.artifact import Artifact
from resources.store.bundle_file import EXPERIMENT, USERS_FILES, Index, damaged, leaving, require_inside, unpack
from resources.store.manifest import MANIFEST, FileEntry, Manifest, content_digest

_MODEL_KEY = re.compile(r".+@[0-9a-f]{40}|traits .+")


class Unpacked(NamedTuple):
    experiment: Path
    artifacts: int
    added: int
    reports: list[Path]
    code: list[Path]


def import_bundle(bundle: Path, home: Home, name: str | None) -> Unpacked:
    home.require_writable()
    with tempfile.TemporaryDirectory(prefix=".bundle-", dir=home.root) as draft:
        index = unpack(bundle, staged := Path(draft))
        artifacts = [_checked(path, index, staged, bundle) for path in index.artifacts]
        _require_plain(index, staged, bundle)
        target = home.bundle(name or index.name)
        catalogues = {own: Catalogue.read(Home(staged), own) for own in Home(staged).imports()}
        with closing(Claim(home, [(own.manifest.asset, own.manifest.fingerprint) for own in artifacts])):
            new = [artifact for artifact in artifacts if _is_new(artifact.manifest, home, bundle)]
            _require_free_names(catalogues, home, bundle)
            _keep_own_files(index, staged, target)
            for artifact in new:
                locations = {key: _anchored(own, target) for key, own in artifact.manifest.locations.items()}
                home.store.path(artifact.manifest.asset, "").mkdir(parents=True, exist_ok=True)
                home.store.publish(
                    Artifact(artifact.path, artifact.manifest.model_copy(update={"locations": locations}))
                )
            for own in catalogues.keys() - home.imports():
                catalogues[own].write(home, own)
            _remember(index, home, target / EXPERIMENT)
    reports = [home.root / path / PAGE for path in index.artifacts if KINDS[path.parent.name].is_report]
    code = [target / own for own in index.users_files if own.endswith(".py")]
    return Unpacked(target / EXPERIMENT, len(artifacts), len(new), reports, code)


def _checked(place: PurePosixPath, index: Index, staged: Path, bundle: Path) -> Artifact:
    """Return the artifact at `place` in the bundle. Unpacking has checked the files against `index`."""
    folder = staged / place
    try:
        manifest = Manifest.read(folder)
    except (Damage, ValueError, KeyError) as error:
        raise damaged(bundle, f"the manifest of {folder.parent.name!r} can't be read") from error
    refs = (manifest, *manifest.inputs)
    require_inside(bundle, [*manifest.files, *manifest.locations.values()])
    require_inside(bundle, (f"{ref.asset}/{ref.fingerprint}" for ref in refs))
    prefix = f"{place}/"
    files = {name.removeprefix(prefix): entry for name, entry in index.files.items() if name.startswith(prefix)}
    del files[MANIFEST]
    is_in_place = (manifest.asset, manifest.fingerprint) == (
        folder.parent.name,
        folder.name,
    ) and manifest.asset in KINDS
    if not is_in_place or files != manifest.files or content_digest(files) != manifest.digest:
        raise damaged(bundle, f"{manifest.name!r} is not what its manifest says")
    if lacking := next((ref for ref in refs if not (folder.parents[1] / ref.asset / ref.fingerprint).is_dir()), None):
        raise damaged(bundle, f"it lacks {lacking.name!r}")
    return Artifact(folder, manifest)


def _require_plain(index: Index, staged: Path, bundle: Path) -> None:
    """Its experiment may name no file outside it, and may not say where or when work is run."""
    try:
        for name in (index.name, *index.plans, *Home(staged).imports()):
            safe_name(name)
    except ValueError:
        raise leaving(bundle, name) from None
    require_inside(bundle, (f"{step}/{own}" for plan in index.plans.values() for step, own in plan.items()))
    if EXPERIMENT not in index.files:
        raise damaged(bundle, f"it has no {EXPERIMENT}")
    for key in _keys(from_file_text(read_typed_text(staged / EXPERIMENT), bundle / EXPERIMENT)):
        if key.removeprefix(SWEEP).partition(".")[0] in ("extends", *OF_A_SITE):
            raise damaged(bundle, f"its experiment sets {key}, which no bundle does")
    for variant in variants_of(load_experiment(staged / EXPERIMENT)):
        if outside := next((path for path in _files_named(variant) if not path.is_relative_to(staged)), None):
            raise leaving(bundle, str(outside))


def _files_named(experiment: Experiment) -> Iterator[Path]:
    for key, value in flatten(experiment.model_dump(mode="json")).items():
        for text in (own for own in (value if isinstance(value, list) else [value]) if isinstance(own, str)):
            if text.startswith("/") and is_reference(text):
                yield Path(text.rpartition(":")[0])
            elif is_path(text):
                yield (path := Path(text))
                yield from (own.resolve() for own in included_by(key, path).values())


def _keys(assignments: Any) -> Iterator[str]:
    for key, value, _ in assignments:
        yield key
        yield from (
            (inner for own in value.values() for inner in _keys(own))
            if key == NAMED and isinstance(value, dict)
            else ()
        )


def _is_new(manifest: Manifest, home: Home, bundle: Path) -> bool:
    present = home.store.find(manifest.asset, manifest.fingerprint)
    if present and (present.manifest.digest, present.manifest.inputs) != (manifest.digest, manifest.inputs):
        raise _in_use(f"its own build of {manifest.name}, with other bytes", home, bundle)
    return present is None


def _require_free_names(catalogues: dict[str, Catalogue], home: Home, bundle: Path) -> None:
    def recipes(catalogue: Catalogue) -> Sequence[Any]:
        return [shard.recipe for shard in catalogue.shards]

    for name in catalogues.keys() & home.imports():
        if recipes(Catalogue.read(home, name)) != recipes(catalogues[name]):
            raise _in_use(f"another import named {name}", home, bundle)


def _in_use(what: str, home: Home, bundle: Path) -> BadInput:
    problem = f"{home.root} has {what}. Nothing was imported. Give {bundle.name} a home of its own, with --home."
    return BadInput(problem, file=bundle, field="home")


def _keep_own_files(index: Index, staged: Path, target: Path) -> None:
    names = [EXPERIMENT, *index.users_files]
    if target.exists():
        present = {name: FileEntry.of(target / name) for name in names if (target / name).is_file()}
        if any(present.get(name) != index.files[name] for name in names):
            raise BadInput(
                f"{target} holds another bundle, or an edited one. Give this one a --name.", file=target, field="name"
            )
        return
    (kept := Path(tempfile.mkdtemp(dir=staged)) / target.name).mkdir()
    for name in {name.partition("/")[0] for name in names}:
        shutil.move(staged / name, kept)
    target.parent.mkdir(exist_ok=True)
    kept.rename(target)


def _anchored(location: str, folder: Path) -> str:
    return str(folder / location) if location.startswith(f"{USERS_FILES}/") else location


def _remember(index: Index, home: Home, source: Path) -> None:
    """As a run would, so that `gc` keeps it and `status` needs no hub."""
    known = home.models.read()
    home.models.update(
        {key: own for key, own in index.models.items() if _MODEL_KEY.fullmatch(key) and key not in known}
    )
    for name, steps in index.plans.items():
        (owner := Owner.of(home, name, str(source))).remember(steps.values())
        entries = {step: Entry(step.partition("[")[0], (fingerprint,)) for step, fingerprint in steps.items()}
        for record in (LastPlan(home.last_plan(name)), owner.latest, owner.own):
            record.update(entries, steps)
