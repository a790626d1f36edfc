"""The paths that a module's source spells out, worked out without running it.

They are the folders that it adds to `sys.path`, and the data files that it reads from beside itself.
"""

import ast
from collections import defaultdict
from pathlib import Path, PurePath
from typing import NamedTuple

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
