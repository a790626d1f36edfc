"""An experiment that holds on any machine: its files copied beside it, its revisions pinned, and nothing of a site."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from assets.experiment.assignments import changed_key
from assets.experiment.loading import PLUGINS
from assets.experiment.sweeps import mixes_of
from assets.planner.plan import Plan
from assets.settings import VARIANTS, Experiment
from ops.llm.text.template import BUILT_IN_TEMPLATES, read_included
from ops.settings import flatten, put_at
from resources import plugins
from resources.errors import BadInput
from resources.files import list_folder, read_typed_text
from resources.store.artifact import Artifact
from resources.store.bundle_file import USERS_FILES, stays_inside
from resources.store.manifest import MANIFEST, Manifest

OF_A_SITE = {"execution", "schedule"}
_STARTS = ("ppo.checkpoint", "online.start", "clip.resume")  # each names a checkpoint, or a file in one


class Packer:
    """It copies the user's files into `folder`, and gives each path's new form."""

    def __init__(self, folder: Path, locations: plugins.Locations) -> None:
        """`locations` are today's. An artifact may have been built before a module was moved."""
        self._folder, self._locations = folder, locations
        self._placed: dict[str, Path] = {}
        self._moved: dict[str, str] = {}

    @property
    def originals(self) -> Mapping[str, Path]:
        """Each of the user's files that has been copied, by its name in the bundle."""
        return self._placed

    def moved(self, key: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.moved(key, entry) for entry in value]
        if not isinstance(value, str):
            return value
        if value not in self._moved and changed_key(key) in PLUGINS and plugins.is_reference(value):
            if sources := plugins.users_sources(value, key):
                self._moved[value] = f"{self._place(sources)}/{next(iter(sources))}:{value.rpartition(':')[2]}"
        elif value not in self._moved and is_path(value):
            self._moved[value] = self._file_or_folder(key, Path(value))
        return self._moved.get(value, value)

    def locations(self, stated: Mapping[str, str]) -> dict[str, str]:
        """What was not packed keeps only its last name."""
        now = {name: self._locations.get(name, own) for name, own in stated.items()}
        return {name: self._moved.get(own) or PurePath(own).name for name, own in now.items()}

    def write_manifest(self, manifest: Manifest, folder: Path) -> None:
        provenance = manifest.provenance.model_copy(update={"host": "", "slurm_job_id": None, "dagster_run_id": None})
        manifest.model_copy(update={"locations": self.locations(manifest.locations), "provenance": provenance}).write(
            folder
        )

    def _file_or_folder(self, key: str, path: Path) -> str:
        if key in _STARTS:
            root = next(own for own in (path, *path.parents) if (own / MANIFEST).is_file())
            manifest = Artifact.open(root).manifest
            place = self._place({f"{root.name}/{name}": root / name for name in manifest.files})
            self.write_manifest(manifest, self._folder / place / root.name)
            return f"{place}/{path.relative_to(root.parent)}"
        listed = list_folder(path, "**/*")
        inside = (file for file in listed if file.is_file() and not _is_hidden(file.relative_to(path)))
        files = {str(file.relative_to(path.parent)): file for file in (inside if path.is_dir() else [path])}
        files |= included_by(key, path)
        if outside := next((name for name in files if not stays_inside(name)), None):
            raise BadInput(f"{path} includes {outside}, which is outside its folder. Move it in.", file=path, field=key)
        return f"{self._place(files)}/{path.name}"

    def _place(self, files: Mapping[str, Path]) -> str:
        """In the first folder where none of their names is taken."""
        places = (USERS_FILES + f"/{number}" * (number > 1) for number in range(1, len(self._placed) + 2))
        place = next(own for own in places if all(self._placed.get(f"{own}/{n}", f) == f for n, f in files.items()))
        for name, file in files.items():
            (target := self._folder / place / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
            self._placed[f"{place}/{name}"] = file
        return place


def is_path(value: str) -> bool:
    """Loading has made every path absolute."""
    return value.startswith("/") and "\n" not in value and len(value) < 255 and Path(value).exists()


def included_by(key: str, path: Path) -> dict[str, Path]:
    """The other files of a prompt template, by their names in it."""
    included = read_included(path, read_typed_text(path)) if changed_key(key) == "labeller.template" else {}
    return {name: path.parent / name for name in included if name not in BUILT_IN_TEMPLATES}


def short_file(experiment: Experiment, plans: Sequence[Plan], packer: Packer) -> dict[str, Any]:
    """Only what differs from the defaults. `plans` are those of its variants."""
    each = [_pinned_settings(plan, packer) for plan in plans]
    whole = [flatten(plan.experiment.model_dump(mode="json")) | own for plan, own in zip(plans, each, strict=True)]
    keys = dict.fromkeys(key for own in each for key in own)
    shared = {key: whole[0][key] for key in keys if all(own[key] == whole[0][key] for own in whole)}
    sweep: dict[str, Any] = {}
    for key in experiment.sweep:
        by_value = {repr(mix[key]): (mix[key], own) for mix, own in zip(mixes_of(experiment), whole, strict=True)}
        if key == VARIANTS:
            varied = [name for name in keys if name not in shared and name not in experiment.sweep]
            sweep[key] = {name: {name: own[name] for name in varied} for name, own in by_value.values()}
        else:
            sweep[key] = [own[key] for _, own in by_value.values()]
    nested: dict[str, Any] = {"name": experiment.name}
    for key, value in shared.items():
        put_at(nested, key, value)
    return nested | ({"sweep": sweep} if sweep else {})


def _pinned_settings(plan: Plan, packer: Packer) -> dict[str, Any]:
    stated = flatten(
        plan.experiment.model_dump(mode="json", exclude={"name", "sweep", *OF_A_SITE}, exclude_defaults=True)
    )
    revisions = {f"{section}.revision": revision for section, revision in plan.revisions.items()}
    return {key: packer.moved(key, value) for key, value in stated.items()} | revisions


def _is_hidden(relative: PurePath) -> bool:
    return any(part.startswith((".", "__pycache__")) for part in relative.parts)
