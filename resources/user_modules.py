"""Which of the user's own modules and data files some code uses, found by reading it and without running it."""

import ast
import functools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path, PurePath
from typing import NamedTuple

from resources.errors import CRAFTLINE, INSTALLED_FOLDERS, OWN_PACKAGES, is_part_of_craftline
from resources.store.manifest import LIBRARIES

# The paths that a module's source spells out, worked out without running it.
# They are the folders that it adds to `sys.path`, and the data files that it reads from beside itself.


_JOINING_FUNCTIONS = {"Path", "PurePath", "join", "str", "fspath", "abspath", "realpath", "normpath"}
_JOINING_METHODS = {"joinpath", "resolve", "absolute", "as_posix"}
_READING_FUNCTIONS = {"load", "loadtxt", "genfromtxt", "load_file", "read_csv", "read_json", "read_parquet", "imread"}
_READING_METHODS = {"read_text", "read_bytes"}
_HARMLESS_CALLS = {"exists", "is_file", "isfile", "print", *_JOINING_FUNCTIONS, *_JOINING_METHODS}
_READING_MODES = {"r", "rb", "rt"}


class AddedFolders(NamedTuple):
    """What a module puts on `sys.path`."""

    first: list[str]
    last: list[str]


class SourcePaths:
    """The paths in one module. An expression that only running could give is passed over."""

    def __init__(self, tree: ast.Module, file: Path) -> None:
        self._file = file
        self._calls: list[ast.Call] = []
        self._assigned: dict[str, list[ast.expr]] = defaultdict(list)
        for node in ast.walk(tree):
            if isinstance(node, ast.Call):
                self._calls.append(node)
            elif isinstance(node, ast.Assign):
                for target in node.targets:
                    self._assigned[ast.unparse(target)].append(node.value)
            elif isinstance(node, ast.AnnAssign) and node.value:
                self._assigned[ast.unparse(node.target)].append(node.value)

    def added_folders(self) -> AddedFolders:
        """Find the folders that are given to `sys.path.insert`, `sys.path.append` and `site.addsitedir`."""
        added = AddedFolders([], [])
        for call in self._calls:
            if not call.args or called_name(call) not in ("insert", "append", "addsitedir"):
                continue
            function = ast.unparse(call.func)
            folder = self._evaluate(call.args[-1], self._file)
            if folder is None:
                continue
            if function == "sys.path.insert":
                added.first.append(str(Path(folder).resolve()))
            elif function in ("sys.path.append", "site.addsitedir"):
                added.last.append(str(Path(folder).resolve()))
        return added

    def files_read(self) -> set[Path]:
        """Find the paths that start from `__file__` and are only ever read. A log or a cache is no part of a game."""
        read: set[Path] = set()
        used_otherwise: set[Path] = set()
        for call in self._calls:
            if called_name(call) in _HARMLESS_CALLS:
                continue
            operands = [*call.args, *(keyword.value for keyword in call.keywords)]
            if isinstance(call.func, ast.Attribute):
                operands.append(call.func.value)
            for operand in operands:
                path = self._evaluate(operand, self._file)
                if path is None or self._evaluate(operand, None) is not None:
                    continue
                uses = read if _only_reads(call, operand) else used_otherwise
                uses.add(Path(path).resolve())
        return read - used_otherwise

    def _evaluate(self, node: ast.expr, file: Path | None, enclosing: frozenset[str] = frozenset()) -> str | None:
        """Give an expression's value where `__file__` is `file`, or None if it can't be known."""

        def combine(operands: list[ast.expr], separator: str) -> str | None:
            parts = [self._evaluate(operand, file, enclosing) for operand in operands]
            known = [part for part in parts if part is not None]
            if not known or len(known) < len(parts):
                return None
            return str(PurePath(*known)) if separator else "".join(known)

        def ancestor(operand: ast.expr, levels: int) -> str | None:
            path = self._evaluate(operand, file, enclosing)
            if path is None or levels >= len(PurePath(path).parents):
                return None
            return str(PurePath(path).parents[levels])

        match node:
            case ast.Constant(value=str() as text):
                return text if text.isprintable() else None
            case ast.Name(id="__file__"):
                return str(file) if file else None
            case ast.Attribute(value=operand, attr="parent"):
                return ancestor(operand, 0)
            case ast.Subscript(
                value=ast.Attribute(value=operand, attr="parents"), slice=ast.Constant(value=int() as n)
            ):
                return ancestor(operand, n)
            case ast.Name() | ast.Attribute():
                name = ast.unparse(node)
                values = self._assigned.get(name, [])
                if len(values) != 1 or name in enclosing:
                    return None
                return self._evaluate(values[0], file, enclosing | {name})
            case ast.BinOp(op=ast.Div()):
                return combine([node.left, node.right], "/")
            case ast.BinOp(op=ast.Add()):
                return combine([node.left, node.right], "")
            case ast.JoinedStr():
                return combine(node.values, "")
            case ast.FormattedValue():
                return combine([node.value], "")
            case ast.Call(args=[operand]) if called_name(node) == "dirname":
                return ancestor(operand, 0)
            case ast.Call(func=ast.Attribute(value=operand, attr="with_name"), args=[name_node]):
                return combine([ast.Attribute(operand, "parent"), name_node], "/")
            case ast.Call(func=ast.Attribute(value=operand, attr=method)) if method in _JOINING_METHODS:
                return combine([operand, *node.args], "/")
            case ast.Call() if called_name(node) in _JOINING_FUNCTIONS:
                return combine(node.args, "/")
        return None


def called_name(call: ast.Call) -> str | None:
    """Give the last word of what is called, such as `join` for `os.path.join(…)`."""
    if isinstance(call.func, ast.Attribute):
        return call.func.attr
    return call.func.id if isinstance(call.func, ast.Name) else None


def _only_reads(call: ast.Call, path: ast.expr) -> bool:
    name = called_name(call)
    if name != "open":
        return name in _READING_FUNCTIONS or name in _READING_METHODS
    modes = [argument for argument in call.args if argument is not path][:1]
    modes += [keyword.value for keyword in call.keywords if keyword.arg == "mode"]
    return all(isinstance(mode, ast.Constant) and mode.value in _READING_MODES for mode in modes)


PACKAGE = "__init__.py"
LARGEST_DATA_FILE = 32 << 20  # bytes; every plan and every step hashes it

_ENTRY_POINT = re.compile(r"(?P<module>[A-Za-z_][\w.]*):[A-Za-z_][\w./-]*")
# A game's data goes into its bundles.
_PRIVATE_NAME = re.compile(r"(^|/)\.|api.?key|token|secret|passw|credential", re.IGNORECASE)


@dataclass
class _Source:
    """What one module's text says."""

    imported: set[str] = field(default_factory=set)  # in `from a import b`, b may be a module, so this has `a.b`
    named: set[str] = field(default_factory=set)  # in a string, as in `entry_point="maze:Maze"`
    folders: AddedFolders = field(default_factory=lambda: AddedFolders([], []))
    files_read: set[Path] = field(default_factory=set)


def imported_by(modules: Mapping[str, Path], search: Sequence[str], *, follows_strings: bool) -> dict[str, Path]:
    """Find `modules`, and all of the user's that they lead to, by name.

    `search` stands for `sys.path`, and grows by the folders that the modules add to that. An installed package is a
    library, unless one of `modules` is in it.
    """
    found = _follow_imports(modules, search, follows_strings)
    wider_search = list(search)
    for name, path in found.items():
        first, last = _read_source(name, path).folders
        wider_search = [*(folder for folder in first if folder not in wider_search), *wider_search]
        wider_search += [folder for folder in last if folder not in wider_search]
    if len(wider_search) == len(search):
        return found
    return imported_by(modules, wider_search, follows_strings=follows_strings)


def names_imported_by(modules: Mapping[str, Path]) -> set[str]:
    """Give every dotted name that these modules import, whoever it belongs to."""
    return {imported for name, path in modules.items() for imported in _read_source(name, path).imported}


def data_read_by(modules: Mapping[str, Path]) -> dict[str, Path]:
    """Find the files that these modules read from beside themselves, by their paths from the import root."""
    data = {}
    for name, path in modules.items():
        folder = PurePath(file_name_of(name, path)).parent
        for file in _read_source(name, path).files_read:
            relative = os.path.normpath(folder / os.path.relpath(file, path.parent))
            if _PRIVATE_NAME.search(relative):  # with its dot, `..` is such a name too
                continue
            if file.is_file() and file.stat().st_size <= LARGEST_DATA_FILE:
                data[relative] = file
    return dict(sorted(data.items()))


def file_name_of(module: str, path: Path) -> str:
    """Give the path, from the import root, under which a module is found."""
    return module.replace(".", "/") + (f"/{PACKAGE}" if path.name == PACKAGE else ".py")


def hidden_by_craftline(name: str, folder: Path) -> Path | None:
    """Find the user's file in `folder` that `name` is meant to import, if a package of Craftline's hides it."""
    top, *rest = name.split(".")
    if top not in OWN_PACKAGES or folder == CRAFTLINE:
        return None
    users_files = dict(_files_along(name, PathFinder.find_spec(top, [str(folder)])))
    if not users_files:
        return None
    if not rest or users_files.keys() != {top}:
        return list(users_files.values())[-1]
    # What is left is `from top import x`, where x may be Craftline's.
    is_craftlines = PathFinder.find_spec(rest[0], [str(CRAFTLINE / top)]) is not None
    is_mentioned = re.search(rf"\b{re.escape(rest[0])}\b".encode(), users_files[top].read_bytes())
    return users_files[top] if rest[0] == "*" or (is_mentioned and not is_craftlines) else None


def _follow_imports(modules: Mapping[str, Path], search: Sequence[str], follows_strings: bool) -> dict[str, Path]:
    named_packages = {name.partition(".")[0] for name in modules}
    found, waiting = dict(modules), list(modules)
    while waiting:
        name = waiting.pop()
        source = _read_source(name, found[name])
        wanted_names = {name, *source.imported, *(source.named if follows_strings else ())}
        for wanted in sorted(wanted_names - {""}):
            for module, path in _users_files_along(wanted, search, named_packages):
                if module not in found:
                    found[module] = path
                    waiting.append(module)
    return found


def _read_source(module: str, path: Path) -> _Source:
    return _parse(module, path, path.read_bytes(), Path.cwd())


@functools.lru_cache(maxsize=1024)
def _parse(module: str, path: Path, text: bytes, working_directory: Path) -> _Source:
    """Imports within functions count too. A relative folder on `sys.path` depends on the working directory."""
    package = module if path.name == PACKAGE else module.rpartition(".")[0]
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return _Source()  # loading it says what is wrong
    paths = SourcePaths(tree, path)
    source = _Source(folders=paths.added_folders(), files_read=paths.files_read())
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                source.imported.update(alias.name for alias in node.names)
            case ast.ImportFrom():
                with suppress(ImportError):
                    base = resolve_name("." * node.level + (node.module or ""), package)
                    source.imported.update(f"{base}.{alias.name}" for alias in node.names)
            case ast.Constant(value=str() as string):
                if entry_point := _ENTRY_POINT.fullmatch(string):
                    source.named.add(entry_point["module"])
            case ast.Call(args=[ast.Constant(value=str() as string), *_]):
                if called_name(node) in ("import_module", "__import__"):
                    with suppress(ImportError):
                        source.named.add(resolve_name(string, package))
    return source


def _users_files_along(name: str, search: Sequence[str], named_packages: Collection[str]) -> Iterator[tuple[str, Path]]:
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top in LIBRARIES:
        return
    for module, path in _files_along(name, PathFinder.find_spec(top, list(search)) or _editable(top)):
        is_library = top not in named_packages and INSTALLED_FOLDERS.intersection(path.parts)
        if is_library or is_part_of_craftline(path):
            return
        yield module, path


def _files_along(name: str, spec: ModuleSpec | None) -> Iterator[tuple[str, Path]]:
    """Give the files that importing `name` runs: its packages' and then its own. `spec` is of its first word."""
    reached, *rest = name.split(".")
    while spec:
        if spec.origin and spec.has_location:
            yield reached, Path(spec.origin).resolve()
        if not rest or spec.submodule_search_locations is None:
            return
        word = rest.pop(0)
        spec = PathFinder.find_spec(word, list(spec.submodule_search_locations))
        reached = f"{reached}.{word}"


def _editable(top: str) -> ModuleSpec | None:
    """`pip install --editable` may add a finder, and not a path."""
    finders = (finder for finder in sys.meta_path if finder is not PathFinder and hasattr(finder, "find_spec"))
    return next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
