"""A plugin is a user's own code that a setting names. It is pinned to its content here, and later loaded.

A *reference* is what the user writes: `module:attribute` or `file.py:attribute`. In the place of the attribute, a game
may have the Gymnasium id that its module registers. `pin` turns a reference into a *pinned name*,
`module:attribute@digest`, which goes into fingerprints. `load` imports the code, if it still has that digest.

A *fingerprint* is the hash of all that shapes a stored result, so editing a plugin makes its results stale. *Kept code*
is a copy of a plugin's source from when a run was planned, which lets the run go on while the user edits the files. A
*game* is an RL environment, and `field` is always the name of the setting that holds the reference.
"""

import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from resources.errors import BadInput, is_installed, named_modules, one_line
from resources.files import sha256_of_file, sha256_of_files, sha256_of_json, user_path, write_atomically
from resources.user_modules import (
    INIT_FILE,
    data_files_read_by,
    file_hidden_by_craftline,
    file_name_of,
    file_on_path,
    find_spec_without,
    names_imported_by,
    users_modules_reached_from,
)

Locations = Mapping[str, str]
"""Locations say where each pinned name is found on this machine. Paths stay out of fingerprints."""

COPY_MARK = ".craftline-copy"
"""A folder with this file holds a copy of a plugin, whose modules win over their originals on `sys.path`."""

_REFERENCE = re.compile(r"(?P<source>[^\n]+\.py|[A-Za-z_][\w.]*):(?P<attribute>[A-Za-z_][\w./-]*)")
_PINNED_NAME = re.compile(r"[^\n]+:[\w./-]+@[0-9a-f]{16}")


class _Code(BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    """A `_Code` is a plugin's module with everything that its digest counts. `keep_code` stores it as JSON."""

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
        """Say whether this is the code that a pinned name was made from."""
        return pinned.rpartition("@")[2] in (self.digest, self.game_digest)


class _FileVersion(NamedTuple):
    """A `_FileVersion` is what a file held when a plugin that uses it was imported."""

    path: Path
    content: bytes  # a module's source, or a data file's digest


class _KeptSourceFinder(MetaPathFinder):
    """A `_KeptSourceFinder` imports modules from the source that they once had.

    They keep their own paths, so that they find their data files.
    """

    def __init__(self) -> None:
        self._sources: dict[Path, bytes] = {}

    def use(self, sources: dict[Path, bytes]) -> None:
        """Import the modules at these paths from these sources, whatever their files now hold."""
        self._sources |= {path.resolve(): source for path, source in sources.items()}
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def drop(self, paths: Iterable[Path]) -> None:
        """Import the modules at these paths from their files again."""
        for path in paths:
            self._sources.pop(path.resolve(), None)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Find a module as the other finders would, and give it its kept source if there is one."""
        spec = find_spec_without(self, name, path, target)
        if spec and spec.origin:
            source = self._sources.get(Path(spec.origin).resolve())
            if source is not None:
                spec.loader = _KeptSourceLoader(name, spec.origin, source)
        return spec


class _KeptSourceLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)


# What loading plugins has done to this process.
_plugin_folders: list[str] = []  # those that this module has added to `sys.path`
_copy_folders_put_first: list[str] = []  # on `sys.path`
_folders_added_by_plugins: set[str] = set()  # those that plugins added to `sys.path` as they were imported
_loaded_versions: dict[str, _FileVersion] = {}  # by a module's name, or by a slash and a data file's name
_single_file_modules: dict[tuple[Path, str], ModuleType] = {}  # by path and digest
_copies: set[str] = set()  # the references that `offer_copy` was given
_kept_source_finder = _KeptSourceFinder()
_kept_code_folder: ContextVar[Path | None] = ContextVar("kept_code_folder", default=None)


def is_reference(name: str) -> bool:
    """Say whether a setting's value has the form `module:attribute` or `file.py:attribute`."""
    return _REFERENCE.fullmatch(name) is not None


def is_pinned(name: str) -> bool:
    """Say whether a setting's value has the form `module:attribute@digest`, as `pin` returns it."""
    return _PINNED_NAME.fullmatch(name) is not None


def is_game_id(name: str) -> bool:
    """Say whether a reference, pinned or not, ends in a Gymnasium id, as `my_games:Maze-v0` does."""
    return (is_reference(name) or is_pinned(name)) and not attribute_of(name).isidentifier()


def attribute_of(name: str) -> str:
    """Return what a reference, pinned or not, has after its module."""
    return name.rpartition(":")[2].partition("@")[0]


def _source_of(reference: str) -> str:
    """Return what a reference has before its attribute: a module's name, or a file's path."""
    return reference.rsplit(":", 1)[0]


def _names_a_game(field: str) -> bool:
    return field.endswith("env.name")  # an evaluation condition has an `env.name` of its own


def problem_with_naming(value: Any) -> str | None:
    """Say what to do if a setting is given code itself, or names a notebook's. Return None for any other value."""
    if isinstance(value, str):
        source = _source_of(value)
        if is_reference(value) and (source == "__main__" or source.endswith(".ipynb")):
            return _advice_to_save(attribute_of(value))
        return None
    is_plain_value = isinstance(value, Path) or (type(value).__module__ == "builtins" and not callable(value))
    if is_plain_value:
        return None  # such as None or a number, which the setting's own type judges

    code = value.func if isinstance(value, functools.partial) else value
    if not hasattr(code, "__qualname__"):  # an instance
        code = type(code)
    name = code.__name__ if code.__name__.isidentifier() else "my_function"
    if code.__module__ == "__main__":
        return _advice_to_save(name)
    if code is value and code.__qualname__ == name:
        return f'code is given by its name, so that workers can import it. Write "{code.__module__}:{name}"'
    return (
        "code is given by its name, and this object has none that workers could import. Put it, or a function that "
        'makes it, at the top level of a file such as my_code.py. Then write "my_code:my_function"'
    )


def _advice_to_save(name: str) -> str:
    return (
        f"{name} is defined in a notebook or in the running script, where workers can't import it and its edits can't "
        "be tracked. Move it, with its imports, to a file: in a notebook, start its cell with `%%writefile my_code.py` "
        f'and run that. Then write "my_code:{name}"'
    )


def needs_pinning(name: str, field: str) -> bool:
    """Say whether a setting names code to hash. A library's game, such as `ale_py:ALE/Pong-v5`, is not hashed."""
    if not is_reference(name):
        return False
    source = _source_of(name)
    is_registered_game = _names_a_game(field) and is_game_id(name)
    if source.endswith(".py") or not is_registered_game:
        return True

    top_package = source.partition(".")[0]
    path = _find_module_file(top_package) or _find_module_file(source)
    return path is not None and not is_installed(path)


def make_absolute(reference: str, folder: Path) -> str:
    """Make a reference to a file or package in `folder` hold from any working directory."""
    source, attribute = reference.rsplit(":", 1)
    if source.endswith(".py"):
        return f"{user_path(source, folder)}:{attribute}"

    stem = source.replace(".", "/")
    for candidate in (f"{stem}/{INIT_FILE}", f"{stem}.py"):
        path = user_path(candidate, folder)
        if path.is_file():
            return f"{path}:{attribute}"
    return reference


def pin(reference: str, field: str) -> str:
    """Return the pinned name of the reference that the setting `field` holds.

    It changes with the module's source, or that of a user's module that it imports, and not when they move. A package
    counts whole.
    """
    source, attribute = reference.rsplit(":", 1)
    code = _read_code(source, field)
    name = code.path.parent.name if code.path.name == INIT_FILE else code.path.stem
    digest = code.game_digest if _names_a_game(field) else code.digest
    return f"{name}:{attribute}@{digest}"


def users_sources(reference: str, field: str) -> dict[str, Path]:
    """Return a reference's module and then the other files that `pin` counts, by their paths from the import root.

    A library's reference has none.
    """
    if not needs_pinning(reference, field):
        return {}
    source = _source_of(reference)
    code = _read_code(source, field)
    if is_installed(code.path) and not source.endswith(".py"):
        return {}

    modules = code.game_modules if _names_a_game(field) else code.modules
    files = {file_name_of(name, path): path for name, path in modules.items()}
    if _names_a_game(field):
        files |= code.game_data
    return files


def keep_code(locations: Locations, folder: Path) -> None:
    """Copy the source of each pinned module into `folder`, for `using_kept_code`."""
    for pinned in filter(is_pinned, locations):
        kept_file = _kept_file(folder, pinned, locations)
        if kept_file.exists():
            continue
        code = _read_code(_source_of(locations[pinned]), pinned)
        if code.is_pinned_as(pinned):
            write_atomically(kept_file, code.model_dump_json().encode(), is_secret=True)  # it may hold a key


def kept_source(pinned: str, locations: Locations, folder: Path) -> str | None:
    """Return the text of all the modules that `keep_code` copied for a pinned name, or None if `folder` lacks them."""
    try:
        code = _Code.model_validate_json(_kept_file(folder, pinned, locations).read_bytes())
    except (OSError, KeyError, ValidationError):
        return None
    return "\n".join(source.decode(errors="replace") for source in code.sources.values())


@contextmanager
def using_kept_code(folder: Path) -> Iterator[None]:
    """Within the block, load a module that has since been edited as it was when `keep_code` copied it to `folder`."""
    token = _kept_code_folder.set(folder)
    try:
        yield
    finally:
        _kept_code_folder.reset(token)


def offer_copy(reference: str) -> None:
    """Tell this process of a copy of a plugin, which `locate` finds if the original has been edited or deleted."""
    _copies.add(reference)


def locate(pinned: str, locations: Locations, field: str) -> str:
    """Return the reference to some pinned code: where it was, unless only an offered copy is still that code."""
    original = locations[pinned]
    copies = [copy for copy in _copies if attribute_of(copy) == attribute_of(pinned)]
    if not copies:
        return original

    for reference in (original, *copies):
        with suppress(BadInput):  # it is gone
            if _read_code(_source_of(reference), field).is_pinned_as(pinned):
                return reference
    return original


def load(pinned: str, locations: Locations, field: str) -> Any:
    """Import the code that was pinned, and return its attribute. For a game's id, return the module."""
    source, attribute = locate(pinned, locations, field).rsplit(":", 1)
    code = _read_code(source, field)
    _kept_source_finder.drop(code.sources)
    if not code.is_pinned_as(pinned):
        code = _switch_to_kept_code(pinned, locations) or code
    if not code.is_pinned_as(pinned):
        raise BadInput(
            f"{field}: {source}, or a file that it uses, has been edited since it was recorded as {pinned}. "
            "Restore it, or run the experiment again.",
            file=source,
            field=field,
        )

    named_modules.update(map(str, code.sources))
    try:
        module = _import_afresh(code)
        loaded = module if _names_a_game(field) and is_game_id(pinned) else getattr(module, attribute)
    except (Exception, SystemExit) as error:
        raise BadInput(
            f"{field}: can't load {attribute} from {source} ({one_line(error)}). Fix the module or the name.",
            file=source,
            field=field,
        ) from error
    _require_all_imports_counted(code, field)
    return loaded


def forget_modules() -> None:
    """Have the users' modules run again when they are next loaded."""
    _unload(_loaded_versions)
    _loaded_versions.clear()
    _single_file_modules.clear()


def _kept_file(folder: Path, pinned: str, locations: Locations) -> Path:
    return folder / f"{sha256_of_json([pinned, locations[pinned]])[:24]}.json"


def _switch_to_kept_code(pinned: str, locations: Locations) -> _Code | None:
    """Switch to the sources that `keep_code` copied. It copies no data files, so those must be as they were."""
    folder = _kept_code_folder.get()
    if folder is None:
        return None
    try:
        code = _Code.model_validate_json(_kept_file(folder, pinned, locations).read_bytes())
        needs_data = not pinned.endswith(f"@{code.digest}")  # then it was pinned with `game_digest`
        if needs_data and _digests_of(code.game_data) != code.game_data_digests:
            return None
    except (OSError, ValidationError):
        return None
    _kept_source_finder.use(code.sources)
    return code


def _read_code(source: str, field: str) -> _Code:
    """Find and hash everything that a module's name or a file's path leads to, without running the module."""
    path = _require_source_file(source, field)
    import_root = next(parent for parent in path.parents if not (parent / INIT_FILE).is_file())
    is_named_by_path = source.endswith(".py")
    name = _module_name(path.relative_to(import_root)) if is_named_by_path else source

    # A package counts whole. A Mac leaves a `._game.py` beside each `game.py`.
    named_files = list(path.parent.rglob("[!.]*.py")) if path.name == INIT_FILE else [path]
    starting_modules = {name: path}
    for file in named_files:
        if file != path:
            starting_modules[f"{name}.{_module_name(file.relative_to(path.parent))}"] = file

    # Its own folder comes last, so that a user's `pipeline.py` hides nothing.
    search_path = [
        entry for entry in sys.path if entry not in _plugin_folders and entry not in _folders_added_by_plugins
    ]
    search_path.insert(0 if _is_a_copy(path) else len(search_path), str(import_root))
    modules = users_modules_reached_from(starting_modules, search_path, follows_strings=False)
    game_modules = users_modules_reached_from(starting_modules, search_path, follows_strings=True)

    if not is_installed(path):
        imported_names = sorted(names_imported_by(game_modules))
        if path.parent != import_root:  # a single file is run by its path, so its name can't clash
            imported_names.insert(0, name)
        _require_no_clash(imported_names, import_root, field)

    game_data = data_files_read_by(game_modules)
    return _Code(
        name=name,
        path=path,
        folder=str(import_root) if is_named_by_path else None,
        modules=modules,
        digest=_digest(path, named_files, modules),
        game_modules=game_modules,
        game_data=game_data,
        game_data_digests=_digests_of(game_data),
        game_digest=_digest(path, named_files, game_modules | game_data),
        sources={file: file.read_bytes() for file in (modules | game_modules).values()},
    )


def _is_a_copy(path: Path) -> bool:
    return any((folder / COPY_MARK).exists() for folder in path.parents)


def _require_source_file(source: str, field: str) -> Path:
    path = Path(source) if source.endswith(".py") else _find_module_file(source)
    if path is None or not path.is_file():
        raise BadInput(
            f"{field}: there is no module {source}. Install it, or put it beside the experiment file.", field=field
        )
    return path


def _find_module_file(module: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    if spec is None or spec.origin is None:
        return None
    if _is_a_copy(Path(spec.origin)):  # an earlier run's, which must not pass for the module as it is now
        return file_on_path(module, [entry for entry in sys.path if not _is_a_copy(Path(entry) / module)])
    return Path(spec.origin)


def _module_name(relative: Path) -> str:
    return ".".join(relative.with_suffix("").parts).removesuffix(".__init__")


def _digest(path: Path, named_files: list[Path], used_files: Mapping[str, Path]) -> str:
    """Hash the files of the module or package at `path`, with the other files that it uses and that aren't empty."""
    digest = sha256_of_files(path.parent, named_files)

    counted = {file.resolve() for file in named_files}
    other_files = {
        name: file for name, file in used_files.items() if file.resolve() not in counted and file.stat().st_size > 0
    }
    if other_files:
        digest = sha256_of_json([digest, _digests_of(other_files)])
    return digest[:16]


def _digests_of(files: Mapping[str, Path]) -> dict[str, str]:
    return {name: sha256_of_file(file) for name, file in files.items()}


def _require_no_clash(imported_names: list[str], import_root: Path, field: str) -> None:
    """Refuse a user's module that can't be imported because one of Craftline's packages has its name."""
    for name in imported_names:
        hidden = file_hidden_by_craftline(name, import_root)
        if hidden:
            package = name.partition(".")[0]
            raise BadInput(
                f"{field}: {hidden} can't be imported, because Craftline has a package called {package} too. Rename "
                f"yours, as to my_{package}, or move it into a package of your own, and change the imports to match.",
                file=hidden,
                field=field,
            )


def _require_all_imports_counted(code: _Code, field: str) -> None:
    """Refuse a module that comes from a folder which only running the code revealed, since no fingerprint has it."""
    added_folders = [entry for entry in sys.path if entry in _folders_added_by_plugins and entry not in _plugin_folders]
    if not added_folders:
        return

    counted = {name.partition(".")[0] for name in code.game_modules}
    imported = {name.partition(".")[0] for name in names_imported_by(code.modules)}
    for name in sorted(imported - counted):
        spec = PathFinder.find_spec(name, added_folders)
        if spec is None or spec.origin is None or is_installed(Path(spec.origin)):
            continue
        if _find_module_file(name) == Path(spec.origin):
            raise BadInput(
                f"{field}: {code.path} imports {spec.origin} from a folder that it works out as it runs, so an edit "
                "there would go unnoticed. Put that folder on PYTHONPATH, or write it plainly, as in "
                "sys.path.append(str(Path(__file__).parent / 'lib')).",
                file=code.path,
                field=field,
            )


def _import_afresh(code: _Code) -> ModuleType:
    """Import a plugin, with none of its modules taken from memory unless they are known to be up to date."""
    sys.path[:] = [entry for entry in sys.path if entry not in _copy_folders_put_first]
    _copy_folders_put_first.clear()
    if code.folder:
        _add_to_sys_path(code.folder)
    _unload_outdated_modules(code)
    if code.folder and len(code.sources) > 1 and _is_a_copy(code.path):
        _prefer_copy(code.folder, code.path, code.modules | code.game_modules)

    path_before = set(sys.path)
    try:
        return _import(code)
    finally:
        _folders_added_by_plugins.update(set(sys.path) - path_before)


def _add_to_sys_path(folder: str) -> None:
    """Put a folder after the usual entries of `sys.path`, and before the folders of earlier plugins."""
    if folder in sys.path and folder not in _plugin_folders:
        return
    _plugin_folders[:] = dict.fromkeys([folder, *_plugin_folders])  # it goes first, and is listed only once
    usual_entries = [entry for entry in sys.path if entry not in _plugin_folders]
    sys.path[:] = usual_entries + _plugin_folders


def _prefer_copy(folder: str, main_file: Path, modules: Mapping[str, Path]) -> None:
    """Have a copy's modules imported in place of their originals, until another plugin is loaded."""
    sys.path.insert(0, folder)
    _copy_folders_put_first.append(folder)
    for name, path in modules.items():
        loaded_file = getattr(sys.modules.get(name), "__file__", None)
        is_an_original = loaded_file and Path(loaded_file).resolve() != path.resolve()
        is_single_file = path == main_file and str(path.parent) == folder  # which may have a library's name
        if is_an_original and not is_single_file:
            del sys.modules[name]


def _unload_outdated_modules(code: _Code) -> None:
    """Unload what may differ from `code`.

    In a notebook, a module in memory may be older than its file, or be another experiment's of the same name.
    """
    versions = {}
    for name, path in (code.modules | code.game_modules).items():
        versions[name] = _FileVersion(path, code.sources[path])
    for name, path in code.game_data.items():  # a module may have read it as it was imported
        versions[f"/{name}"] = _FileVersion(path, code.game_data_digests[name].encode())

    if any(_loaded_versions.get(name, version) != version for name, version in versions.items()):
        forget_modules()  # all of them, since any may hold on to the one that changed
    _unload({name: version for name, version in versions.items() if name not in _loaded_versions})
    _loaded_versions.update(versions)


def _unload(versions: Mapping[str, _FileVersion]) -> None:
    """Remove these modules from memory, if they came from these files, and delete their bytecode."""
    for name, version in versions.items():
        loaded_file = getattr(sys.modules.get(name), "__file__", None)
        if loaded_file and Path(loaded_file).resolve() == version.path.resolve():
            del sys.modules[name]
            package, _, name_in_package = name.rpartition(".")
            with suppress(KeyError, AttributeError):
                delattr(sys.modules[package], name_in_package)
        with suppress(OSError):  # Python trusts bytecode if the file's size and second are the same
            Path(importlib.util.cache_from_source(str(version.path))).unlink()
    importlib.invalidate_caches()


def _import(code: _Code) -> ModuleType:
    is_single_file = code.folder == str(code.path.parent)
    if not is_single_file:
        return importlib.import_module(code.name)

    # A single file is run under a name of Craftline's making, since its name may be a library's too.
    key = (code.path, code.digest)
    if key not in _single_file_modules:
        _single_file_modules[key] = _run_file(code.path, code.sources[code.path], f"craftline_plugin_{code.digest}")
    return _single_file_modules[key]


def _run_file(path: Path, source: bytes, module_name: str) -> ModuleType:
    module = ModuleType(module_name)
    module.__file__ = str(path)
    sys.modules[module_name] = module
    exec(compile(source, path, "exec"), module.__dict__)
    return module
