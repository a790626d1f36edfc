"""The user's own modules and data files that some code uses are found here, by reading it and without running it.

A setting can name the user's code, such as a custom game. These files are then hashed with it, so that editing any of
them makes its results stale.

Throughout, a set of modules is a dictionary from each one's dotted name to its file. The *import root* is the folder
on `sys.path` from which a dotted name is found.
"""

import ast
import functools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path, PurePath
from types import ModuleType

from resources.errors import CRAFTLINE_PACKAGES, CRAFTLINE_ROOT, INSTALLED_FOLDERS, is_part_of_craftline
from resources.store.manifest import LIBRARIES

INIT_FILE = "__init__.py"
LARGEST_DATA_FILE = 32 << 20  # bytes. A larger file is left out, since each is hashed again at every use

_ENTRY_POINT = re.compile(r"(?P<module>[A-Za-z_][\w.]*):[A-Za-z_][\w./-]*")
# A game's data files are copied into the bundles that users share, so a file that may be private is left out.
_PRIVATE_NAME = re.compile(r"(^|/)\.|api.?key|token|secret|passw|credential", re.IGNORECASE)

# The calls through which a module's source builds a path, and those through which it reads one.
_JOINING_FUNCTIONS = {"Path", "PurePath", "join", "str", "fspath", "abspath", "realpath", "normpath"}
_JOINING_METHODS = {"joinpath", "resolve", "absolute", "as_posix"}
_READING_FUNCTIONS = {"load", "loadtxt", "genfromtxt", "load_file", "read_csv", "read_json", "read_parquet", "imread"}
_READING_METHODS = {"read_text", "read_bytes"}
_READING_MODES = {"r", "rb", "rt"}
# These calls take a path, but neither read nor write its file.
_HARMLESS_CALLS = {"exists", "is_file", "isfile", "print", *_JOINING_FUNCTIONS, *_JOINING_METHODS}


@dataclass
class _ModuleUses:
    """`_ModuleUses` holds what one module's source says that it uses."""

    imported: set[str] = field(default_factory=set)  # in `from a import b`, b may be a module, so this has `a.b`
    named_in_strings: set[str] = field(default_factory=set)  # as `maze` is in `entry_point="maze:Maze"`
    prepended_folders: list[str] = field(default_factory=list)  # to `sys.path`
    appended_folders: list[str] = field(default_factory=list)
    files_read: set[Path] = field(default_factory=set)


def users_modules_reached_from(
    modules: Mapping[str, Path], search_path: Sequence[str], *, follows_strings: bool
) -> dict[str, Path]:
    """Return `modules`, and all of the user's modules that they lead to.

    `search_path` stands for `sys.path`, and grows by the folders that the modules add to that. An installed package is
    a library, unless one of `modules` is in it. `follows_strings` also counts modules that are named in strings.
    """
    reached = _follow_imports(modules, search_path, follows_strings)

    wider_path = list(search_path)
    for name, path in reached.items():
        uses = _uses_of(name, path)
        wider_path = [folder for folder in uses.prepended_folders if folder not in wider_path] + wider_path
        wider_path += [folder for folder in uses.appended_folders if folder not in wider_path]
    if len(wider_path) == len(search_path):
        return reached
    return users_modules_reached_from(modules, wider_path, follows_strings=follows_strings)


def names_imported_by(modules: Mapping[str, Path]) -> set[str]:
    """Return every dotted name that these modules import, whoever it belongs to."""
    imported: set[str] = set()
    for name, path in modules.items():
        imported |= _uses_of(name, path).imported
    return imported


def data_files_read_by(modules: Mapping[str, Path]) -> dict[str, Path]:
    """Find the files that these modules read from beside themselves, by their paths from the import root."""
    data_files = {}
    for name, path in modules.items():
        folder = PurePath(file_name_of(name, path)).parent
        for file in _uses_of(name, path).files_read:
            relative = os.path.normpath(folder / os.path.relpath(file, path.parent))
            if _PRIVATE_NAME.search(relative):  # this also matches `..`, so nothing above the import root is taken
                continue
            if file.is_file() and file.stat().st_size <= LARGEST_DATA_FILE:
                data_files[relative] = file
    return dict(sorted(data_files.items()))


def file_name_of(module: str, path: Path) -> str:
    """Return the path, from the import root, under which a module is found."""
    stem = module.replace(".", "/")
    return f"{stem}/{INIT_FILE}" if path.name == INIT_FILE else f"{stem}.py"


def file_hidden_by_craftline(name: str, folder: Path) -> Path | None:
    """Find the user's file in `folder` that `name` is meant to import, if a package of Craftline's hides it.

    Craftline's packages have common names, such as `ops` and `assets`. Importing a user's `ops.py` gives Craftline's.
    """
    package, *inner_names = name.split(".")
    if package not in CRAFTLINE_PACKAGES or folder == CRAFTLINE_ROOT:
        return None
    users_files = dict(_files_run_by_importing(name, PathFinder.find_spec(package, [str(folder)])))
    if not users_files:
        return None
    if not inner_names or users_files.keys() != {package}:
        return list(users_files.values())[-1]

    # The user has the package, but no module in it of that name, so this is `from package import member`.
    # It is taken to mean the user's file if that mentions the member, and Craftline has no such module.
    member = inner_names[0]
    is_craftlines = PathFinder.find_spec(member, [str(CRAFTLINE_ROOT / package)]) is not None
    is_mentioned = re.search(rf"\b{re.escape(member)}\b".encode(), users_files[package].read_bytes())
    if member == "*" or (is_mentioned and not is_craftlines):
        return users_files[package]
    return None


def file_on_path(name: str, search_path: Sequence[str]) -> Path | None:
    """Return the file that importing `name` would run with this `sys.path`, whatever has been imported already."""
    spec = _find_package(name.partition(".")[0], search_path)
    return dict(_files_run_by_importing(name, spec)).get(name)


def _find_package(package: str, search_path: Sequence[str]) -> ModuleSpec | None:
    # `pip install --editable` may add a finder, and not a path.
    return PathFinder.find_spec(package, list(search_path)) or find_spec_without(PathFinder, package)


def find_spec_without(
    skipped_finder: object, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
) -> ModuleSpec | None:
    """Find a module as Python would if `skipped_finder` were not in `sys.meta_path`."""
    for finder in sys.meta_path:
        if finder is not skipped_finder and hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path, target)
            if spec:
                return spec
    return None


def _follow_imports(modules: Mapping[str, Path], search_path: Sequence[str], follows_strings: bool) -> dict[str, Path]:
    """Return `modules` and the user's modules that they import, directly or not, on one fixed search path."""
    starting_packages = {name.partition(".")[0] for name in modules}
    reached = dict(modules)
    unread = list(modules)
    while unread:
        name = unread.pop()
        uses = _uses_of(name, reached[name])
        used_names = {name, *uses.imported}  # importing a module also runs the packages that it is in
        if follows_strings:
            used_names |= uses.named_in_strings

        for used_name in sorted(used_names - {""}):
            for module, path in _users_files_run_by_importing(used_name, search_path, starting_packages):
                if module not in reached:
                    reached[module] = path
                    unread.append(module)
    return reached


def _users_files_run_by_importing(
    name: str, search_path: Sequence[str], starting_packages: Collection[str]
) -> Iterator[tuple[str, Path]]:
    """Yield the modules that importing `name` runs, as far as they are neither a library's nor Craftline's."""
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names or package in LIBRARIES:
        return

    spec = _find_package(package, search_path)
    for module, path in _files_run_by_importing(name, spec):
        is_library = package not in starting_packages and not INSTALLED_FOLDERS.isdisjoint(path.parts)
        if is_library or is_part_of_craftline(path):
            return
        yield module, path


def _files_run_by_importing(name: str, spec: ModuleSpec | None) -> Iterator[tuple[str, Path]]:
    """Yield the modules that importing `name` runs: its packages, and then itself. `spec` is of `a` in `a.b.c`."""
    module, *later_words = name.split(".")
    while spec:
        if spec.origin and spec.has_location:
            yield module, Path(spec.origin).resolve()
        if not later_words or spec.submodule_search_locations is None:
            return
        word = later_words.pop(0)
        spec = PathFinder.find_spec(word, list(spec.submodule_search_locations))
        module = f"{module}.{word}"


def _uses_of(module: str, path: Path) -> _ModuleUses:
    return _parse_uses(module, path, path.read_bytes(), Path.cwd())


@functools.lru_cache(maxsize=1024)
def _parse_uses(module: str, path: Path, source: bytes, working_directory: Path) -> _ModuleUses:
    """Read what a module uses, within its functions too.

    `working_directory` is only a part of the cache's key, since a relative folder on `sys.path` depends on it.
    """
    uses = _ModuleUses()
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return uses  # loading it says what is wrong

    package = module if path.name == INIT_FILE else module.rpartition(".")[0]
    nodes = list(ast.walk(tree))
    for node in nodes:
        with suppress(ImportError):  # a relative import that leaves its package
            _note_module_names(node, package, uses)

    calls = [node for node in nodes if isinstance(node, ast.Call)]
    evaluator = _PathEvaluator(_assignments_in(nodes), path)
    for call in calls:
        _note_added_folder(call, evaluator, uses)
    uses.files_read = _files_only_read(calls, evaluator)
    return uses


def _note_module_names(node: ast.AST, package: str, uses: _ModuleUses) -> None:
    """Add to `uses` the modules that a node imports, or names in a string."""
    match node:
        case ast.Import():
            uses.imported.update(alias.name for alias in node.names)
        case ast.ImportFrom():
            leading_dots = "." * node.level
            base = resolve_name(leading_dots + (node.module or ""), package)
            uses.imported.update(f"{base}.{alias.name}" for alias in node.names)
        case ast.Constant(value=str() as string):
            entry_point = _ENTRY_POINT.fullmatch(string)
            if entry_point:
                uses.named_in_strings.add(entry_point["module"])
        case ast.Call(args=[ast.Constant(value=str() as string), *_]):
            if _called_name(node) in ("import_module", "__import__"):
                uses.named_in_strings.add(resolve_name(string, package))


def _assignments_in(nodes: Sequence[ast.AST]) -> dict[str, list[ast.expr]]:
    """Collect every expression that is assigned to each name, such as `HERE` or `self.folder`."""
    assignments = defaultdict(list)
    for node in nodes:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                assignments[ast.unparse(target)].append(node.value)
        elif isinstance(node, ast.AnnAssign) and node.value:
            assignments[ast.unparse(node.target)].append(node.value)
    return assignments


@dataclass(frozen=True)
class _PathEvaluator:
    """A `_PathEvaluator` works out the paths that a module's source spells out, such as `Path(__file__).parent / "a"`.

    Each method returns None for an expression that only running the module could give.
    """

    assignments: Mapping[str, list[ast.expr]]
    file: Path | None  # what `__file__` stands for
    names_in_progress: frozenset[str] = frozenset()  # so that a name that is defined by itself ends the search

    def evaluate(self, node: ast.expr) -> str | None:
        """Return an expression's value as text."""
        match node:
            case ast.Constant(value=str() as text):
                return text if text.isprintable() else None
            case ast.Name(id="__file__"):
                return str(self.file) if self.file else None
            case ast.Attribute(value=operand, attr="parent"):
                return self._ancestor(operand, 0)
            case ast.Subscript(
                value=ast.Attribute(value=operand, attr="parents"), slice=ast.Constant(value=int() as level)
            ):
                return self._ancestor(operand, level)
            case ast.Name() | ast.Attribute():
                return self._evaluate_name(ast.unparse(node))
            case ast.Call():
                return self._evaluate_call(node)
        return self._evaluate_combination(node)

    def _evaluate_name(self, name: str) -> str | None:
        """Return the value of a name that is assigned exactly once."""
        values = self.assignments.get(name, [])
        if len(values) != 1 or name in self.names_in_progress:
            return None
        return replace(self, names_in_progress=self.names_in_progress | {name}).evaluate(values[0])

    def _evaluate_call(self, call: ast.Call) -> str | None:
        match call:
            case ast.Call(args=[operand]) if _called_name(call) == "dirname":
                return self._ancestor(operand, 0)
            case ast.Call(func=ast.Attribute(value=operand, attr="with_name"), args=[new_name]):
                return self._join_paths([ast.Attribute(operand, "parent"), new_name])
            case ast.Call(func=ast.Attribute(value=operand, attr=method)) if method in _JOINING_METHODS:
                return self._join_paths([operand, *call.args])
            case _ if _called_name(call) in _JOINING_FUNCTIONS:
                return self._join_paths(call.args)
        return None

    def _evaluate_combination(self, node: ast.expr) -> str | None:
        """Return the value of `a / b`, `a + b` or an f-string."""
        match node:
            case ast.BinOp(op=ast.Div()):
                return self._join_paths([node.left, node.right])
            case ast.BinOp(op=ast.Add()):
                return self._join_strings([node.left, node.right])
            case ast.JoinedStr():
                return self._join_strings(node.values)
            case ast.FormattedValue():
                return self.evaluate(node.value)
        return None

    def _ancestor(self, operand: ast.expr, level: int) -> str | None:
        path = self.evaluate(operand)
        if path is None or level >= len(PurePath(path).parents):
            return None
        return str(PurePath(path).parents[level])

    def _join_paths(self, operands: Sequence[ast.expr]) -> str | None:
        parts = self._evaluate_all(operands)
        return str(PurePath(*parts)) if parts else None

    def _join_strings(self, operands: Sequence[ast.expr]) -> str | None:
        parts = self._evaluate_all(operands)
        return "".join(parts) if parts else None

    def _evaluate_all(self, operands: Sequence[ast.expr]) -> list[str] | None:
        values = []
        for operand in operands:
            value = self.evaluate(operand)
            if value is None:
                return None
            values.append(value)
        return values


def _note_added_folder(call: ast.Call, evaluator: _PathEvaluator, uses: _ModuleUses) -> None:
    """Add to `uses` the folder that a call gives to `sys.path.insert`, `sys.path.append` or `site.addsitedir`."""
    if not call.args or _called_name(call) not in ("insert", "append", "addsitedir"):
        return
    folder = evaluator.evaluate(call.args[-1])
    if folder is None:
        return

    function = ast.unparse(call.func)
    if function == "sys.path.insert":
        uses.prepended_folders.append(str(Path(folder).resolve()))
    elif function in ("sys.path.append", "site.addsitedir"):
        uses.appended_folders.append(str(Path(folder).resolve()))


def _files_only_read(calls: Sequence[ast.Call], evaluator: _PathEvaluator) -> set[Path]:
    """Find the paths that start from `__file__` and are only ever read. A log or a cache is no part of a game."""
    evaluator_without_file = replace(evaluator, file=None)
    read: set[Path] = set()
    used_otherwise: set[Path] = set()
    for call in calls:
        if _called_name(call) in _HARMLESS_CALLS:
            continue
        for operand in _operands_of(call):
            path = evaluator.evaluate(operand)
            if path is None or evaluator_without_file.evaluate(operand) is not None:
                continue  # it is unknown, or doesn't start from `__file__`
            if _only_reads(call, operand):
                read.add(Path(path).resolve())
            else:
                used_otherwise.add(Path(path).resolve())
    return read - used_otherwise


def _operands_of(call: ast.Call) -> list[ast.expr]:
    """Return a call's arguments, and the object whose method it calls."""
    operands = [*call.args, *(keyword.value for keyword in call.keywords)]
    if isinstance(call.func, ast.Attribute):
        operands.append(call.func.value)
    return operands


def _only_reads(call: ast.Call, path: ast.expr) -> bool:
    """Say whether a call does nothing to `path`, which is one of its operands, but read it."""
    name = _called_name(call)
    if name != "open":
        return name in _READING_FUNCTIONS or name in _READING_METHODS

    # The mode is the first other argument, in both `open(path, "r")` and `path.open("r")`. Without one, it reads.
    modes = [argument for argument in call.args if argument is not path][:1]
    modes += [keyword.value for keyword in call.keywords if keyword.arg == "mode"]
    return all(isinstance(mode, ast.Constant) and mode.value in _READING_MODES for mode in modes)


def _called_name(call: ast.Call) -> str | None:
    """Return the last word of what is called, such as `join` for `os.path.join(…)`."""
    if isinstance(call.func, ast.Attribute):
        return call.func.attr
    return call.func.id if isinstance(call.func, ast.Name) else None
