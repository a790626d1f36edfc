"""Users' own code, named as `module:attribute` or `file.py:attribute` and counted by its content.

In the place of the attribute, a game may have the Gymnasium id that its module registers.
"""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from pydantic import BaseModel, ValidationError

from resources.errors import BadInput, is_installed, named_modules, one_line
from resources.files import sha256_of_file, sha256_of_files, sha256_of_json, user_path, write_atomically
from resources.user_modules import (
    PACKAGE,
    data_read_by,
    file_name_of,
    hidden_by_craftline,
    imported_by,
    names_imported_by,
)

# Importing modules from the source that they once had, under their own paths, so that they find their data files.


class KeptSources(MetaPathFinder):
    def __init__(self) -> None:
        self._sources: dict[Path, bytes] = {}

    def use(self, sources: dict[Path, bytes]) -> None:
        self._sources |= {path.resolve(): source for path, source in sources.items()}
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def drop(self, paths: Sequence[Path]) -> None:
        for path in paths:
            self._sources.pop(path.resolve(), None)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.origin and (source := self._sources.get(Path(spec.origin).resolve())) is not None:
            spec.loader = _Loader(name, spec.origin, source)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)


Locations = Mapping[str, str]
"""Where each pinned name is found on this machine. Paths stay out of fingerprints."""

_REFERENCE = re.compile(r"(?P<source>[^\n]+\.py|[A-Za-z_][\w.]*):(?P<attribute>[A-Za-z_][\w./-]*)")
_PINNED = re.compile(r"[^\n]+:[\w./-]+@[0-9a-f]{16}")

_folders: list[str] = []  # those that were added to `sys.path`
_added_by_plugins: set[str] = set()  # to `sys.path`, as they were imported
_versions: dict[str, tuple[Path, bytes]] = {}  # of the users' modules in `sys.modules`: each one's file and source
_files_run: dict[tuple[Path, str], ModuleType] = {}
_kept_sources = KeptSources()
_kept_in: ContextVar[Path | None] = ContextVar("kept_in", default=None)


class _Code(BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    name: str  # as it is imported
    path: Path
    folder: str | None  # what has to be on `sys.path`, if it is not installed
    modules: dict[str, Path]  # itself, and the user's modules that it imports
    digest: str
    # A game also counts the modules that it names in strings, as Gymnasium's registry does, and its data files.
    game_modules: dict[str, Path]
    game_data: dict[str, Path]  # by their paths from `folder`
    game_data_digests: dict[str, str]
    game_digest: str
    sources: dict[Path, bytes]  # of all those modules

    def is_pinned_as(self, pinned: str) -> bool:
        return pinned.rpartition("@")[2] in (self.digest, self.game_digest)


def is_reference(name: str) -> bool:
    return _REFERENCE.fullmatch(name) is not None


def is_pinned(name: str) -> bool:
    return _PINNED.fullmatch(name) is not None


def is_game_id(name: str) -> bool:
    """Say whether a reference, pinned or not, ends in a Gymnasium id, as `my_games:Maze-v0` does."""
    return (is_reference(name) or is_pinned(name)) and not attribute_of(name).isidentifier()


def attribute_of(name: str) -> str:
    """Give what a reference, pinned or not, has after its module."""
    return name.rpartition(":")[2].partition("@")[0]


def needs_pinning(name: str, field: str) -> bool:
    """Say whether a setting names code that counts. A library's game, such as `ale_py:ALE/Pong-v5`, doesn't."""
    if not is_reference(name):
        return False
    source = name.rsplit(":", 1)[0]
    if source.endswith(".py") or not (_is_game(field) and is_game_id(name)):
        return True
    path = _find_source(source.partition(".")[0]) or _find_source(source)
    return path is not None and not is_installed(path)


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
    return f"{name}:{attribute}@{code.game_digest if _is_game(field) else code.digest}"


def users_sources(reference: str, field: str) -> dict[str, Path]:
    """Its module and then the other files that `pin` counts, by their paths from the import root.

    It is empty for a library's.
    """
    if not needs_pinning(reference, field):
        return {}
    source = reference.rsplit(":", 1)[0]
    code = _read(source, field)
    if is_installed(code.path) and not source.endswith(".py"):
        return {}
    modules, data = (code.game_modules, code.game_data) if _is_game(field) else (code.modules, {})
    return {file_name_of(name, path): path for name, path in modules.items()} | data


def _is_game(field: str) -> bool:
    return field.endswith("env.name")  # a condition's too


def keep_code(locations: Locations, folder: Path) -> None:
    """Copy the source of each pinned module, for `as_planned`."""
    for pinned in filter(is_pinned, locations):
        if not (path := _kept_file(folder, pinned, locations)).exists():
            code = _read(locations[pinned].rsplit(":", 1)[0], pinned)
            if code.is_pinned_as(pinned):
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
    """Import the code that was pinned, and return its attribute. For a game's id, return the module."""
    source, attribute = locations[pinned].rsplit(":", 1)
    code = _read(source, field)
    _kept_sources.drop(list(code.sources))
    if not code.is_pinned_as(pinned):
        code = _kept_code(pinned, locations) or code
    if not code.is_pinned_as(pinned):
        raise BadInput(
            f"{field}: {source}, or a file that it uses, has been edited since it was recorded as {pinned}. "
            "Restore it, or run the experiment again.",
            file=source,
            field=field,
        )
    named_modules.update(map(str, code.sources))
    try:
        module = _import(code)
        loaded = module if _is_game(field) and is_game_id(pinned) else getattr(module, attribute)
    except (Exception, SystemExit) as error:
        raise BadInput(
            f"{field}: can't load {attribute} from {source} ({one_line(error)}). Fix the module or the name.",
            file=source,
            field=field,
        ) from error
    _require_all_counted(code, field)
    return loaded


def forget_modules() -> None:
    """Have the users' modules run again when they are next loaded."""
    _forget(_versions)
    _versions.clear()
    _files_run.clear()


def _kept_code(pinned: str, locations: Locations) -> _Code | None:
    """Switch to the sources that `keep_code` copied. It copies no data files, so those must be as they were."""
    folder = _kept_in.get()
    if folder is None:
        return None
    try:
        code = _Code.model_validate_json(_kept_file(folder, pinned, locations).read_bytes())
        needs_data = not pinned.endswith(f"@{code.digest}")
        if needs_data and _digests_of(code.game_data) != code.game_data_digests:
            return None
    except (OSError, ValidationError):
        return None
    _kept_sources.use(code.sources)
    return code


def _read(source: str, field: str) -> _Code:
    path, name, folder = _source_file(source, field), source, None
    root = next(parent for parent in path.parents if not (parent / PACKAGE).is_file())
    if source.endswith(".py"):
        name, folder = _module_name(path.relative_to(root)), str(root)
    files = [path]
    if path.name == PACKAGE:
        files = list(path.parent.rglob("[!.]*.py"))  # a Mac leaves a `._game.py` beside each `game.py`
    inner = {f"{name}.{_module_name(file.relative_to(path.parent))}": file for file in files if file != path}
    # Its own folder comes last, so that a user's `pipeline.py` hides nothing.
    search = [entry for entry in sys.path if entry not in _folders and entry not in _added_by_plugins]
    search.append(str(root))
    modules = imported_by({name: path} | inner, search, follows_strings=False)
    game_modules = imported_by({name: path} | inner, search, follows_strings=True)
    if not is_installed(path):
        # A single file is run by its path, so its own name can't clash.
        own_name = [name] if path.parent != root else []
        _require_no_clash([*own_name, *sorted(names_imported_by(game_modules))], root, field)
    game_data = data_read_by(game_modules)
    return _Code(
        name=name,
        path=path,
        folder=folder,
        modules=modules,
        digest=_digest(path, files, modules),
        game_modules=game_modules,
        game_data=game_data,
        game_data_digests=_digests_of(game_data),
        game_digest=_digest(path, files, game_modules | game_data),
        sources={file: file.read_bytes() for file in (modules | game_modules).values()},
    )


def _digest(path: Path, files: list[Path], used: Mapping[str, Path]) -> str:
    """Hash a module's own `files`, with the others that it uses."""
    digest = sha256_of_files(path.parent, files)
    counted = {file.resolve() for file in files}
    others = _digests_of({name: file for name, file in used.items() if _counts(file, counted)})
    if others:
        digest = sha256_of_json([digest, others])
    return digest[:16]


def _digests_of(files: Mapping[str, Path]) -> dict[str, str]:
    return {name: sha256_of_file(file) for name, file in files.items()}


def _require_no_clash(names: list[str], root: Path, field: str) -> None:
    for name in names:
        hidden = hidden_by_craftline(name, root)
        if hidden:
            package = name.partition(".")[0]
            raise BadInput(
                f"{field}: {hidden} can't be imported, because Craftline has a package called {package} too. Rename "
                f"yours, as to my_{package}, or move it into a package of your own, and change the imports to match.",
                file=hidden,
                field=field,
            )


def _require_all_counted(code: _Code, field: str) -> None:
    """Refuse a module that comes from a folder which only running the code revealed, since no fingerprint has it."""
    added_folders = [entry for entry in sys.path if entry in _added_by_plugins and entry not in _folders]
    counted = {name.partition(".")[0] for name in code.game_modules}
    imported = {name.partition(".")[0] for name in names_imported_by(code.modules)} if added_folders else set()
    for name in sorted(imported - counted):
        spec = PathFinder.find_spec(name, added_folders)
        if spec is None or spec.origin is None or is_installed(Path(spec.origin)):
            continue
        if _find_source(name) == Path(spec.origin):
            raise BadInput(
                f"{field}: {code.path} imports {spec.origin} from a folder that it works out as it runs, so an edit "
                "there would go unnoticed. Put that folder on PYTHONPATH, or write it plainly, as in "
                "sys.path.append(str(Path(__file__).parent / 'lib')).",
                file=code.path,
                field=field,
            )


def _counts(file: Path, counted: set[Path]) -> bool:
    return file.resolve() not in counted and file.stat().st_size > 0


def _module_name(relative: Path) -> str:
    return ".".join(relative.with_suffix("").parts).removesuffix(".__init__")


def _source_file(source: str, field: str) -> Path:
    path = Path(source) if source.endswith(".py") else _find_source(source)
    if path is None or not path.is_file():
        raise BadInput(
            f"{field}: there is no module {source}. Install it, or put it beside the experiment file.", field=field
        )
    return path


def _find_source(module: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.origin else None


def _import(code: _Code) -> ModuleType:
    """In a notebook, a module in memory may be older than its file, or be another experiment's of the same name."""
    if code.folder and (code.folder in _folders or code.folder not in sys.path):
        _folders[:] = dict.fromkeys([code.folder, *_folders])
        sys.path[:] = [*(entry for entry in sys.path if entry not in _folders), *_folders]
    versions = {name: (path, code.sources[path]) for name, path in (code.modules | code.game_modules).items()}
    for name, path in code.game_data.items():  # a module may have read it as it was imported
        versions[f"/{name}"] = (path, code.game_data_digests[name].encode())
    if any(_versions.get(name, version) != version for name, version in versions.items()):
        forget_modules()  # all of them, since any may hold on to the one that changed
    _forget({name: version for name, version in versions.items() if name not in _versions})
    _versions.update(versions)
    path_before = set(sys.path)
    try:
        return _run(code)
    finally:
        _added_by_plugins.update(set(sys.path) - path_before)


def _run(code: _Code) -> ModuleType:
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
