"""Everything that reaches stdout: one JSON document, or text for a person."""

import json
import sys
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
