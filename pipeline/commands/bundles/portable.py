"""A portable experiment holds on any machine: its files lie beside it, and its models' revisions are pinned.

It says nothing of where or when its work is run.

`craftline bundle` writes one into a *bundle*, the zip file that shares a result. An *artifact* is a built partition of
an asset, and its *manifest* records how it was made. Its *locations* map the names by which it knows the user's files,
which come from their content, to their paths. A *variant* is one combination of the values that a sweep tries. A
*named* variant sets several keys together.
"""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from assets.experiment.sweeps import mixes_of
from assets.experiment.users_files import CHECKPOINT_KEYS, SITE_SECTIONS, files_named_by, is_existing_path
from assets.planner.plan import Plan
from assets.settings import VARIANTS, Experiment
from ops.settings import flatten, set_dotted_key
from resources import plugins
from resources.errors import BadInput
from resources.store.artifact import Artifact
from resources.store.bundle_file import USERS_FILES, stays_inside
from resources.store.manifest import MANIFEST, Manifest

_FlatSettings = dict[str, Any]
"""These are settings by their dotted keys, such as `awr.beta`."""


class FileRelocator:
    """The relocator copies the user's files into a bundle's folder, and rewrites the paths that name them."""

    def __init__(self, bundle_folder: Path, current_locations: plugins.Locations) -> None:
        """Start with nothing copied. An artifact's own locations may be older than `current_locations`."""
        self._bundle_folder = bundle_folder
        self._current_locations = current_locations
        self._originals: dict[str, Path] = {}
        self._new_paths: dict[str, str] = {}  # relative to the bundle, by the path or reference that the user wrote

    @property
    def originals(self) -> Mapping[str, Path]:
        """These are the user's files that have been copied so far, by their names in the bundle."""
        return self._originals

    def relocate_setting(self, key: str, value: Any) -> Any:
        """Copy whatever files a setting names, and return the value that names the copies. Any other is unchanged."""
        if isinstance(value, list | tuple):
            return [self.relocate_setting(key, entry) for entry in value]
        if not isinstance(value, str):
            return value

        if value not in self._new_paths:
            new_path = self._copy_what_is_named(key, value)
            if new_path is None:
                return value
            self._new_paths[value] = new_path
        return self._new_paths[value]

    def relocate_locations(self, locations: Mapping[str, str]) -> dict[str, str]:
        """Return locations as paths in the bundle. One that was not copied keeps only its last name."""
        relocated = {}
        for name, stated_location in locations.items():
            location = self._current_locations.get(name, stated_location)
            relocated[name] = self._new_paths.get(location) or PurePath(location).name
        return relocated

    def write_manifest(self, manifest: Manifest, folder: Path) -> None:
        """Write a copy of a manifest that tells nothing of this machine's paths, host name or jobs."""
        provenance = manifest.provenance.model_copy(update={"host": "", "slurm_job_id": None, "dagster_run_id": None})
        locations = self.relocate_locations(manifest.locations)
        manifest.model_copy(update={"locations": locations, "provenance": provenance}).write(folder)

    def _copy_what_is_named(self, key: str, value: str) -> str | None:
        """Return the setting's new value, or None if it names no file of the user's."""
        if key in CHECKPOINT_KEYS and is_existing_path(value):
            return self._copy_checkpoint(Path(value))

        named = files_named_by(key, value)
        if named is None:
            return None
        for name in named.files:
            if not stays_inside(name):
                problem = f"{value} includes {name}, which is outside its folder. Move it in."
                raise BadInput(problem, file=value, field=key)
        return f"{self._copy_together(named.files)}/{named.relative_value}"

    def _copy_checkpoint(self, path: Path) -> str:
        """Copy the whole artifact that is at `path`, or that holds the file at `path`."""
        root = next(folder for folder in (path, *path.parents) if (folder / MANIFEST).is_file())
        manifest = Artifact.open(root).manifest
        destination = self._copy_together({f"{root.name}/{name}": root / name for name in manifest.files})
        self.write_manifest(manifest, self._bundle_folder / destination / root.name)
        return f"{destination}/{path.relative_to(root.parent)}"

    def _copy_together(self, files: Mapping[str, Path]) -> str:
        """Copy files under these relative names into one folder of the bundle, and return that folder.

        It is the first of `files`, `files/2`, `files/3` and so on where no other file has one of the names.
        """
        destination = USERS_FILES
        number = 1
        while self._has_name_clash(destination, files):
            number += 1
            destination = f"{USERS_FILES}/{number}"

        for name, file in files.items():
            target = self._bundle_folder / destination / name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
            self._originals[f"{destination}/{name}"] = file
        return destination

    def _has_name_clash(self, destination: str, files: Mapping[str, Path]) -> bool:
        for name, file in files.items():
            earlier_file = self._originals.get(f"{destination}/{name}")
            if earlier_file is not None and earlier_file != file:
                return True
        return False


def portable_settings(experiment: Experiment, plans: Sequence[Plan], relocator: FileRelocator) -> dict[str, Any]:
    """Return the content of a bundle's experiment file, which has only what differs from the defaults.

    `plans` are those of the experiment's variants. The files that the settings name are copied by `relocator`.
    """
    stated_keys: dict[str, None] = {}  # in order, those that any variant states
    settings_by_variant: list[_FlatSettings] = []
    for plan in plans:
        stated = _stated_settings(plan, relocator)
        stated_keys |= dict.fromkeys(stated)
        settings_by_variant.append(flatten(plan.experiment.model_dump(mode="json")) | stated)

    content: dict[str, Any] = {"name": experiment.name}
    differing_keys = []
    for key in stated_keys:
        first_value = settings_by_variant[0][key]
        if all(settings[key] == first_value for settings in settings_by_variant):
            set_dotted_key(content, key, first_value)
        else:
            differing_keys.append(key)

    if experiment.sweep:
        content["sweep"] = _portable_sweep(experiment, settings_by_variant, differing_keys)
    return content


def _stated_settings(plan: Plan, relocator: FileRelocator) -> _FlatSettings:
    """Return one variant's settings that aren't defaults, with their files relocated and their revisions pinned."""
    nested = plan.experiment.model_dump(mode="json", exclude={"name", "sweep", *SITE_SECTIONS}, exclude_defaults=True)
    settings = {key: relocator.relocate_setting(key, value) for key, value in flatten(nested).items()}
    for section, revision in plan.revisions.items():
        settings[f"{section}.revision"] = revision
    return settings


def _portable_sweep(
    experiment: Experiment, settings_by_variant: Sequence[_FlatSettings], differing_keys: Sequence[str]
) -> dict[str, Any]:
    """Return the `sweep` section, with each swept value in its portable form."""
    # A key that differs between variants and is not swept itself is set by the named variants.
    keys_of_named_variants = [key for key in differing_keys if key not in experiment.sweep]

    sweep: dict[str, Any] = {}
    for swept_key in experiment.sweep:
        # Keep one variant for each of this key's values. A value may be a list, which can't be a dictionary's key.
        examples = {}
        for swept_values, settings in zip(mixes_of(experiment), settings_by_variant, strict=True):
            value = swept_values[swept_key]
            examples[repr(value)] = (value, settings)

        if swept_key == VARIANTS:
            sweep[VARIANTS] = {}
            for variant_name, settings in examples.values():
                sweep[VARIANTS][variant_name] = {key: settings[key] for key in keys_of_named_variants}
        else:
            sweep[swept_key] = [settings[swept_key] for _, settings in examples.values()]
    return sweep
