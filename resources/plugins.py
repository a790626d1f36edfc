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
from resources.files import sha256_of_file

Locations = Mapping[str, str]
"""Where each pinned name is found on this machine. Paths stay out of fingerprints."""

_REFERENCE = re.compile(r"(?P<source>[^\n]+\.py|[A-Za-z_][\w.]*):(?P<attribute>[A-Za-z_]\w*)")
_PINNED = re.compile(r"[^\n]+:\w+@[0-9a-f]{16}")


def is_reference(name: str) -> bool:
    return _REFERENCE.fullmatch(name) is not None


def is_pinned(name: str) -> bool:
    return _PINNED.fullmatch(name) is not None


def anchor(reference: str, folder: Path) -> str:
    """Make a reference to a file in `folder` hold from any working directory."""
    source, attribute = reference.rsplit(":", 1)
    is_file = source.endswith(".py")
    path = folder / (Path(source).expanduser() if is_file else source.replace(".", "/") + ".py")
    return f"{path.resolve()}:{attribute}" if is_file or path.is_file() else reference


def pin(reference: str, field: str) -> str:
    """A name that changes when the module's source does, and not when it moves."""
    source, attribute = reference.rsplit(":", 1)
    path = _source_file(source, field)
    return f"{path.stem}:{attribute}@{sha256_of_file(path)[:16]}"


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
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = Path(source)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    module = ModuleType(f"craftline_plugin_{digest}")
    module.__file__ = source
    sys.modules[module.__name__] = module
    # Compiled from source: cached bytecode can be older than the digest says.
    exec(compile(path.read_bytes(), source, "exec"), module.__dict__)
    return module
