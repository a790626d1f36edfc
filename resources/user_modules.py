"""Which of the user's own modules some code imports, found by reading it and without running it."""

import ast
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path

from resources.store.provenance import LIBRARIES

PACKAGE = "__init__.py"
_CRAFTLINE = Path(__file__).resolve().parents[1]
_OWN_PACKAGES = ("pipeline", "assets", "ops", "resources")
_INSTALLED = {"site-packages", "dist-packages"}


def imported_by(modules: Mapping[str, Path], search: Sequence[str], near: Path | None) -> dict[str, Path]:
    """`modules`, and all of the user's that they lead to, by name. `search` stands for `sys.path`.

    An installed package is a library, unless one of `modules` is in it. Scripts often add a folder to `sys.path`, so
    what is found nowhere is looked for in the folders in, above and beside `near`.
    """
    own = {name.partition(".")[0] for name in modules}
    found, waiting = dict(modules), list(modules)
    while waiting:
        name = waiting.pop()
        for wanted in {name, *_names_in(name, found[name])} - {""}:
            for module, path in _along(wanted, search, near, own):
                if module not in found:
                    found[module] = path
                    waiting.append(module)
    return found


def is_installed(path: Path) -> bool:
    """As a library is, or as a part of Craftline."""
    return bool(_INSTALLED.intersection(path.parts)) or any(
        path.is_relative_to(_CRAFTLINE / own) for own in _OWN_PACKAGES
    )


def _names_in(module: str, path: Path) -> Iterator[str]:
    """Also from within functions. In `from a import b`, b may be a module."""
    package = module if path.name == PACKAGE else module.rpartition(".")[0]
    try:
        nodes = ast.walk(ast.parse(path.read_bytes()))
    except (SyntaxError, ValueError):
        return  # loading it says what is wrong
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _along(name: str, search: Sequence[str], near: Path | None, own: Iterable[str]) -> Iterator[tuple[str, Path]]:
    """The files that importing `name` runs: its packages' and then its own."""
    top, *rest = name.split(".")
    if top in sys.stdlib_module_names or top in LIBRARIES:
        return
    spec, reached = PathFinder.find_spec(top, list(search)) or _editable(top) or _nearby(top, near), top
    while spec:
        if spec.origin and spec.has_location:
            path = Path(spec.origin).resolve()
            is_craftline = top in _OWN_PACKAGES and path.is_relative_to(_CRAFTLINE / top)
            if is_craftline or (top not in own and _INSTALLED.intersection(path.parts)):
                return
            yield reached, path
        if not rest or spec.submodule_search_locations is None:
            return
        spec, reached = PathFinder.find_spec(rest[0], list(spec.submodule_search_locations)), f"{reached}.{rest.pop(0)}"


def _nearby(top: str, near: Path | None) -> ModuleSpec | None:
    if near is None:
        return None
    for folder in (*_inside(near), near.parent, *_inside(near.parent)):
        with suppress(OSError):  # it may be somebody else's
            if (folder / f"{top}.py").is_file() or (folder / top / PACKAGE).is_file():
                return PathFinder.find_spec(top, [str(folder)])
    return None


def _inside(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*"))


def _editable(top: str) -> ModuleSpec | None:
    """`pip install --editable` may add a finder, and not a path."""
    finders = (finder for finder in sys.meta_path if finder is not PathFinder and hasattr(finder, "find_spec"))
    return next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
