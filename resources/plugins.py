"""Users' own code, named as `module:attribute` or `file.py:attribute` and counted by its content."""

import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from resources.errors import BadInput, one_line
from resources.files import sha256_of_files, user_path

Locations = Mapping[str, str]
"""Where each pinned name is found on this machine. Paths stay out of fingerprints."""

_PACKAGE = "__init__.py"
_REFERENCE = re.compile(r"(?P<source>[^\n]+\.py|[A-Za-z_][\w.]*):(?P<attribute>[A-Za-z_]\w*)")
_PINNED = re.compile(r"[^\n]+:\w+@[0-9a-f]{16}")


def is_reference(name: str) -> bool:
    return _REFERENCE.fullmatch(name) is not None


def is_pinned(name: str) -> bool:
    return _PINNED.fullmatch(name) is not None


def anchor(reference: str, folder: Path) -> str:
    """Make a reference to a file or package in `folder` hold from any working directory."""
    source, attribute = reference.rsplit(":", 1)
    if source.endswith(".py"):
        return f"{user_path(source, folder)}:{attribute}"
    stem = source.replace(".", "/")
    candidates = (user_path(name, folder) for name in (f"{stem}/{_PACKAGE}", f"{stem}.py"))
    return next((f"{path}:{attribute}" for path in candidates if path.is_file()), reference)


def pin(reference: str, field: str) -> str:
    """A name that changes when the module's source does, and not when it moves. A package counts whole."""
    source, attribute = reference.rsplit(":", 1)
    path = _source_file(source, field)
    name, files = (path.parent.name, path.parent.rglob("*.py")) if path.name == _PACKAGE else (path.stem, [path])
    return f"{name}:{attribute}@{sha256_of_files(path.parent, files)[:16]}"


def load(pinned: str, locations: Locations, field: str) -> Any:
    reference = locations[pinned]
    source, attribute = reference.rsplit(":", 1)
    if pin(reference, field) != pinned:
        raise BadInput(
            f"{field}: {source} has been edited since it was recorded as {pinned}. "
            "Restore it, or run the experiment again.",
            file=source,
            field=field,
        )
    try:
        return getattr(_import(source, pinned.rpartition("@")[2]), attribute)
    except Exception as error:
        raise BadInput(
            f"{field}: can't load {attribute} from {source} ({one_line(error)}). Fix the module or the name.",
            file=source,
            field=field,
        ) from error


def _source_file(source: str, field: str) -> Path:
    origin: str | None = source
    if not source.endswith(".py"):
        try:
            spec = importlib.util.find_spec(source)
        except (ImportError, ValueError):
            spec = None
        origin = spec.origin if spec else None
    if origin is None or not Path(origin).is_file():
        raise BadInput(
            f"{field}: there is no module {source}. Install it, or put it beside the experiment file.", field=field
        )
    return Path(origin)


@functools.cache
def _import(source: str, digest: str) -> ModuleType:
    """A fresh import for each digest: in a notebook, the module in memory may be older than its file."""
    if source.endswith(".py"):
        path = Path(source)
        root = next(folder for folder in path.parents if not (folder / _PACKAGE).is_file())
        if str(root) not in sys.path:
            sys.path.append(str(root))  # so that it can import its neighbours
        if root == path.parent:
            return _run_file(path, f"craftline_plugin_{digest}")
        source = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    for name in [name for name in sys.modules if f"{name}.".startswith(f"{source}.")]:
        del sys.modules[name]
    importlib.invalidate_caches()
    return importlib.import_module(source)


def _run_file(path: Path, name: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module
