"""An error as data, on its way from a job or a worker back to the run."""

import traceback
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from ops.checks import ChecksFailed
from resources.errors import CraftlineError, one_line
from resources.runtime.progress import say
from resources.store.manifest import CheckResult


class Failure(BaseModel):
    message: str
    file: str | None = None
    field: str | None = None
    checks: tuple[CheckResult, ...] = ()
    log: str | None = None

    @classmethod
    def logged(cls, error: Exception, log: Path | None) -> Self:
        """Also prints the error, to what is kept as `log`."""
        where = str(log) if log else None
        if not isinstance(error, CraftlineError):
            traceback.print_exception(error)
            return cls(message=f"{one_line(error)}.", log=where)
        say(f"error: {error.message}")
        checks = tuple(error.results) if isinstance(error, ChecksFailed) else ()
        return cls(message=error.message, file=error.file, field=error.field, checks=checks, log=where)

    @classmethod
    def read(cls, content: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(content)
        except ValidationError:
            return cls(message=str(content)[:400])

    def as_error(self, advice: str = "") -> CraftlineError:
        error = ChecksFailed(self.checks) if self.checks else CraftlineError("", file=self.file, field=self.field)
        error.message = " ".join(filter(None, [self.message, advice, self.log and f"Log: {self.log}"]))
        error.args, error.log = (error.message,), self.log
        return error
