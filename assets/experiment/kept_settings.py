"""An experiment's settings are put here into the form in which a home keeps them, and are read back from it.

The user's files that they name are copied too, so that a run can be read after those are edited or gone. Models'
folders and checkpoints are too large for that, and stay where they are.

A *run* is an experiment with one set of settings. The *home* is the folder that holds the store and Craftline's
records. A *variant* is one combination of the values that a sweep tries.
"""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from assets.experiment.assignments import SWEEP_PREFIX, VARIANTS_KEY, Assignment, Origin, from_python_value
from assets.experiment.loading import Overrides, assemble, read_overrides, written_as_text
from assets.experiment.sweeps import variants_of
from assets.experiment.users_files import CHECKPOINT_KEYS, SITE_SECTIONS, NamedFiles, files_named_by
from assets.settings import Experiment, ExperimentSource
from ops.settings import flatten
from resources import plugins
from resources.errors import BadInput
from resources.files import sha256_of_file, sha256_of_json
from resources.home.kept_runs import CopiedFiles, NamedRun
from resources.home.layout import Home

_DIGEST_LENGTH = 16


# --- Keeping ---


def settings_to_keep(experiment: Experiment) -> dict[str, Any]:
    """Return every setting as JSON. The default arms are written as `auto`, so that they suit another back end."""
    return experiment.with_auto_arms().model_dump(mode="json")


def copy_users_files(settings: dict[str, Any], home: Home, *, only_paths: bool) -> dict[str, CopiedFiles]:
    """Copy the files that settings name into the home, unless it has them. Say where they are, by each value.

    With `only_paths`, a module that is named as it is imported is left out, since finding it runs its package.
    """
    copies = {}
    for key, value in _texts_in(settings):
        is_too_large = key in CHECKPOINT_KEYS or key.endswith(".model")
        if is_too_large or _is_of_the_site(key) or value in copies:
            continue
        if only_paths and not value.startswith("/"):
            continue
        named = _readable_files(key, value)
        if named:
            folder = _folder_of_copy(named)
            _copy(named, folder, home)
            copies[value] = CopiedFiles(key=key, value=_value_in(folder, named))
    return copies


def identity_of(settings: dict[str, Any], copies: Mapping[str, CopiedFiles]) -> str:
    """Hash the settings that shape results. A file counts by its content, and not by where it is."""
    shaping = {section: value for section, value in settings.items() if section not in SITE_SECTIONS}
    by_content = _with_texts_replaced(shaping, {value: copy.value for value, copy in copies.items()})
    return sha256_of_json([by_content, list(flatten(settings["sweep"]))])  # a sweep's order is that of its variants


def _texts_in(settings: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each text among the settings, in a list or a sweep too, with the key that it is a value of."""
    for written_key, value in flatten(settings).items():
        if written_key.startswith(f"{VARIANTS_KEY}."):
            continue
        yield from _texts_of(written_key.removeprefix(SWEEP_PREFIX), value)
    for named_variant in settings["sweep"].get("variants", {}).values():
        for key, value in named_variant.items():
            yield from _texts_of(key, value)


def _texts_of(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for entry in value:
            yield from _texts_of(key, entry)


def _is_of_the_site(key: str) -> bool:
    return key.partition(".")[0] in SITE_SECTIONS


def _readable_files(key: str, value: str) -> NamedFiles | None:
    """Return the files that a value names. A fault in them is left to the step that reads them, if any does."""
    try:
        return files_named_by(key, value)
    except BadInput:
        return None


def _folder_of_copy(named: NamedFiles) -> PurePath:
    """Return the folder that the files' names start from. It lies deep enough for any that start with `..`."""
    digest = sha256_of_json({name: sha256_of_file(file) for name, file in named.files.items()})
    depth = max((PurePath(name).parts.count("..") for name in named.files), default=0)
    return PurePath(digest[:_DIGEST_LENGTH], *["inner"] * depth)


def _value_in(folder: PurePath, named: NamedFiles) -> str:
    return f"{folder}/{named.relative_value}"


def _copy(named: NamedFiles, folder: PurePath, home: Home) -> None:
    digest, *inner_folders = folder.parts
    destination = home.copied_files / digest
    if destination.exists():
        return

    home.copied_files.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=home.copied_files))  # only its owner can read it, since code may hold a key
    try:
        start = draft.joinpath(*inner_folders)
        start.mkdir(parents=True, exist_ok=True)
        (draft / plugins.COPY_MARK).touch()
        for name, file in named.files.items():
            (start / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, start / name)
        with suppress(OSError):  # another run has made the same copy meanwhile
            draft.rename(destination)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _with_texts_replaced(value: Any, replacements: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_texts_replaced(inner, replacements) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_texts_replaced(entry, replacements) for entry in value]
    if isinstance(value, str):
        return replacements.get(value, value)
    return value


# --- Reading back ---


def read_kept_run(named: NamedRun, overrides: Overrides, home: Home) -> Experiment:
    """Return a run's experiment, or one of its variants, with its files and models as they were, and `overrides`."""
    record = named.run.record
    origin = Origin(label=f"The run {named.name}")
    changes = read_overrides(overrides)
    is_unchanged = all(_is_of_the_site(change.key) for change in changes)
    planned = named.run.fingerprints() if is_unchanged else {}
    source = ExperimentSource(named.name, written_as_text(overrides), record.commits, planned)

    copies_to_use = {}
    for value, copy in record.copies.items():
        original = _readable_files(copy.key, value)
        if original is None or _value_in(_folder_of_copy(original), original) != copy.value:
            copies_to_use[value] = f"{home.copied_files}/{copy.value}"
    settings = _with_texts_replaced(record.settings, copies_to_use)

    if named.position is not None:
        variant = variants_of(assemble(_assignments_of(settings, origin)))[named.position]
        settings = settings_to_keep(variant)
        # A variant's name gives its values, which an override could make untrue.
        settings["name"] = record.variants[named.position] if is_unchanged else record.experiment
        source = source.of_variant(named.position)

    return assemble([*_assignments_of(settings, origin), *changes]).with_source(source)


def _assignments_of(settings: dict[str, Any], origin: Origin) -> list[Assignment]:
    """Return the settings as assignments. The sweep comes last, so that it wins over its keys' plain values."""
    plain = {section: value for section, value in settings.items() if section != "sweep"}
    return [*from_python_value("", plain, origin), *from_python_value("sweep", settings["sweep"], origin)]
