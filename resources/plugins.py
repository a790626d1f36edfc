"""Users' own code, named as `module:attribute` or `file.py:attribute` and counted by its content."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BaseModel, ValidationError

from resources.errors import BadInput, one_line
from resources.files import sha256_of_file, sha256_of_files, sha256_of_json, user_path, write_atomically
from resources.kept_sources import KeptSources
from resources.user_modules import PACKAGE, imported_by, is_installed

Locations = Mapping[str, str]
"""Where each pinned name is found on this machine. Paths stay out of fingerprints."""

_REFERENCE = re.compile(r"(?P<source>[^\n]+\.py|[A-Za-z_][\w.]*):(?P<attribute>[A-Za-z_]\w*)")
_PINNED = re.compile(r"[^\n]+:\w+@[0-9a-f]{16}")

_folders: list[str] = []  # those that were added to `sys.path`
_usual_path: set[str] = set()  # `sys.path` before any plugin ran, since one may add to it
_versions: dict[str, tuple[Path, bytes]] = {}  # of the users' modules in `sys.modules`: each one's file and source
_files_run: dict[tuple[Path, str], ModuleType] = {}
_kept_sources = KeptSources()
_kept_in: ContextVar[Path | None] = ContextVar("kept_in", default=None)


class _Code(BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    name: str  # as it is imported
    path: Path
    folder: str | None  # what has to be on `sys.path`, if it is not installed
    modules: dict[str, Path]  # itself, and the user's modules that it imports
    sources: dict[Path, bytes]  # of those
    digest: str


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
    candidates = (user_path(name, folder) for name in (f"{stem}/{PACKAGE}", f"{stem}.py"))
    return next((f"{path}:{attribute}" for path in candidates if path.is_file()), reference)


def pin(reference: str, field: str) -> str:
    """A name that changes with the module's source, or that of a user's module that it imports, and not when they move.

    A package counts whole.
    """
    source, attribute = reference.rsplit(":", 1)
    code = _read(source, field)
    name = code.path.parent.name if code.path.name == PACKAGE else code.path.stem
    return f"{name}:{attribute}@{code.digest}"


def users_sources(reference: str, field: str) -> dict[str, Path]:
    """Its module and then the others that `pin` counts, by the paths that import them. Empty for a library's."""
    source = reference.rsplit(":", 1)[0]
    if is_installed((code := _read(source, field)).path) and not source.endswith(".py"):
        return {}
    return {
        name.replace(".", "/") + (f"/{PACKAGE}" if path.name == PACKAGE else ".py"): path
        for name, path in code.modules.items()
    }


def keep_code(locations: Locations, folder: Path) -> None:
    """Copy the source of each pinned module, for `as_planned`."""
    for pinned in filter(is_pinned, locations):
        if not (path := _kept_file(folder, pinned, locations)).exists():
            code = _read(locations[pinned].rsplit(":", 1)[0], pinned)
            if pinned.endswith(f"@{code.digest}"):
                write_atomically(path, code.model_dump_json().encode(), is_secret=True)  # it may hold a key


@contextmanager
def as_planned(folder: Path) -> Iterator[None]:
    """In the block, a module that has been edited since `keep_code` is loaded as it was then."""
    token = _kept_in.set(folder)
    try:
        yield
    finally:
        _kept_in.reset(token)


def _kept_file(folder: Path, pinned: str, locations: Locations) -> Path:
    return folder / f"{sha256_of_json([pinned, locations[pinned]])[:24]}.json"


def load(pinned: str, locations: Locations, field: str) -> Any:
    source, attribute = locations[pinned].rsplit(":", 1)
    code = _read(source, field)
    _kept_sources.drop(list(code.sources))
    if not pinned.endswith(f"@{code.digest}") and (folder := _kept_in.get()):
        with suppress(OSError, ValidationError):
            code = _Code.model_validate_json(_kept_file(folder, pinned, locations).read_bytes())
            _kept_sources.use(code.sources)
    if not pinned.endswith(f"@{code.digest}"):
        raise BadInput(
            f"{field}: {source}, or a module that it imports, has been edited since it was recorded as {pinned}. "
            "Restore it, or run the experiment again.",
            file=source,
            field=field,
        )
    try:
        return getattr(_import(code), attribute)
    except Exception as error:
        raise BadInput(
            f"{field}: can't load {attribute} from {source} ({one_line(error)}). Fix the module or the name.",
            file=source,
            field=field,
        ) from error


def _read(source: str, field: str) -> _Code:
    path, name, folder = _source_file(source, field), source, None
    root = next(parent for parent in path.parents if not (parent / PACKAGE).is_file())
    if source.endswith(".py"):
        name, folder = _module_name(path.relative_to(root)), str(root)
    files = list(path.parent.rglob("*.py")) if path.name == PACKAGE else [path]
    inner = {f"{name}.{_module_name(file.relative_to(path.parent))}": file for file in files if file != path}
    # Its own folder comes last, so that a user's `pipeline.py` hides nothing.
    search = [*(entry for entry in sys.path if entry in _usual_path or not _usual_path), str(root)]
    modules = imported_by({name: path} | inner, search, near=root if folder else None)
    digest, counted = sha256_of_files(path.parent, files), {file.resolve() for file in files}
    if others := {own: sha256_of_file(file) for own, file in modules.items() if _counts(file, counted)}:
        digest = sha256_of_json([digest, others])
    sources = {file: file.read_bytes() for file in modules.values()}
    return _Code(name=name, path=path, folder=folder, modules=modules, sources=sources, digest=digest[:16])


def _counts(file: Path, counted: set[Path]) -> bool:
    return file.resolve() not in counted and file.stat().st_size > 0


def _module_name(relative: Path) -> str:
    return ".".join(relative.with_suffix("").parts).removesuffix(".__init__")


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


def _import(code: _Code) -> ModuleType:
    """In a notebook, a module in memory may be older than its file, or be another experiment's of the same name."""
    if not _usual_path:
        _usual_path.update(sys.path)
    if code.folder and (code.folder in _folders or code.folder not in sys.path):
        _folders[:] = dict.fromkeys([code.folder, *_folders])
        sys.path[:] = [*(entry for entry in sys.path if entry not in _folders), *_folders]
    versions = {name: (path, code.sources[path]) for name, path in code.modules.items()}
    if any(_versions.get(name, version) != version for name, version in versions.items()):
        _forget(_versions)  # all of them, since any may hold on to the one that changed
        _versions.clear()
        _files_run.clear()
    _forget({name: version for name, version in versions.items() if name not in _versions})
    _versions.update(versions)
    if code.folder != str(code.path.parent):
        return importlib.import_module(code.name)
    if (key := (code.path, code.digest)) not in _files_run:  # its name may be a library's too
        _files_run[key] = _run_file(code.path, code.sources[code.path], f"craftline_plugin_{code.digest}")
    return _files_run[key]


def _forget(versions: Mapping[str, tuple[Path, bytes]]) -> None:
    for name, (path, _) in versions.items():
        if (loaded := getattr(sys.modules.get(name), "__file__", None)) and Path(loaded).resolve() == path.resolve():
            del sys.modules[name]
            package, _, last = name.rpartition(".")
            with suppress(KeyError, AttributeError):
                delattr(sys.modules[package], last)
        with suppress(OSError):  # Python trusts it if the file's size and second are the same
            Path(importlib.util.cache_from_source(str(path))).unlink()
    importlib.invalidate_caches()


def _run_file(path: Path, source: bytes, name: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), module.__dict__)
    return module
