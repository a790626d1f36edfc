"""Everything that reaches stdout: one JSON document, or text for a person."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TextIO

from resources.errors import CraftlineError


@dataclass(frozen=True)
class Output:
    stream: TextIO
    as_json: bool

    def result(self, document: Any, text: str) -> None:
        with suppress(BrokenPipeError):
            print(json.dumps(document, indent=1, default=str) if self.as_json else text, file=self.stream, flush=True)

    def failure(self, error: CraftlineError, document: dict[str, Any] | None = None) -> int:
        """Returns the exit status. `document` is what the command reports even when it fails."""
        print(f"error: {error.message}", file=sys.stderr)
        if self.as_json:
            details = {"message": error.message, "file": error.file, "field": error.field}
            self.result((document or {}) | {"error": details}, "")
        return error.exit_status


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Plain columns. Nothing is wrapped or shortened, so paths and fingerprints can be copied."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def number(value: float | None, form: str = ".2f") -> str:
    return "-" if value is None else format(value, form)


def span(interval: Sequence[float] | None) -> str:
    return f"{interval[0]:.2f} to {interval[1]:.2f}" if interval else "-"
