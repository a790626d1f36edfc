"""Some settings name a user's files, such as a game's module or a template. All that each depends on is listed here.

A *reference* names a user's code, as `module:name` or `file.py:name`. Loading an experiment makes every path absolute.
"""

import os
from pathlib import Path
from typing import NamedTuple

from assets.experiment.assignments import changed_key
from assets.experiment.loading import BEHAVIOURS_KEYS, PLUGIN_KEYS, TEMPLATE_KEYS
from ops.llm.text.behaviours import measure_references
from ops.llm.text.template import BUILT_IN_TEMPLATES, read_included
from resources import plugins
from resources.files import list_folder, read_typed_text

SITE_SECTIONS = {"execution", "schedule"}
"""These sections of an experiment belong to one machine or cluster, and shape no result."""

CHECKPOINT_KEYS = ("ppo.checkpoint", "online.start", "clip.resume")
"""Each of these keys may name a checkpoint, or a file in one."""


class NamedFiles(NamedTuple):
    """`NamedFiles` are what one setting's value names. Copied to a folder under these names, they work from there."""

    files: dict[str, Path]  # by their names in that folder, which may start with `..`
    relative_value: str  # the setting's value, from that folder


def files_named_by(key: str, value: str) -> NamedFiles | None:
    """Return the user's files that a setting names, with those that they use, or None if it names none."""
    if changed_key(key) in PLUGIN_KEYS and plugins.is_reference(value):
        sources = plugins.users_sources(value, key)
        if not sources:  # it is a library's
            return None
        module_file = next(iter(sources))
        return NamedFiles(sources, f"{module_file}:{plugins.attribute_of(value)}")
    if not is_existing_path(value):
        return None

    path = Path(value)
    contents = _visible_files_in(path) if path.is_dir() else [path]
    files = {str(file.relative_to(path.parent)): file for file in contents}
    return NamedFiles(files | files_included_by(key, path), path.name)


def is_existing_path(value: str) -> bool:
    """Say whether a setting's text names a file or a folder."""
    return value.startswith("/") and "\n" not in value and len(value) < 255 and Path(value).exists()


def files_included_by(key: str, path: Path) -> dict[str, Path]:
    """Return the user's files that a template includes, or that hold a file's measures, by their names from there."""
    files = {}
    if changed_key(key) in TEMPLATE_KEYS:
        included = read_included(path, read_typed_text(path))
        files = {name: path.parent / name for name in included if name not in BUILT_IN_TEMPLATES}
    elif key in BEHAVIOURS_KEYS:
        for reference in measure_references(str(path), key):
            for file in plugins.users_sources(reference, key).values():
                files[os.path.relpath(file, path.parent)] = file
    return files


def _visible_files_in(folder: Path) -> list[Path]:
    files = []
    for path in list_folder(folder, "**/*"):
        is_hidden = any(part.startswith((".", "__pycache__")) for part in path.relative_to(folder).parts)
        if path.is_file() and not is_hidden:
            files.append(path)
    return files
