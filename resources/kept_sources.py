"""Importing modules from the source that they once had, under their own paths, so that they find their data files."""

import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType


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
