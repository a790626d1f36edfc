"""An error as data, on its way from a job or a worker back to the run."""

import traceback
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError, field_validator

from ops.checks import ChecksFailed
from resources.errors import CraftlineError, DiskFull, is_disk_full, one_line
from resources.runtime.addresses import without_passwords
from resources.runtime.progress import say
from resources.store.manifest import CheckResult


class Failure(BaseModel):
    message: str
    file: str | None = None
    field: str | None = None
    checks: tuple[CheckResult, ...] = ()
    log: str | None = None
    traceback: str | None = None

    @field_validator("message", "traceback")
    @classmethod
    def _hide_passwords(cls, text: str | None) -> str | None:
        """A client's error often quotes its address, and this goes on to logs, Dagster and Redis."""
        return text and without_passwords(text)

    @classmethod
    def of(cls, error: Exception, advice: str = "") -> Self:
        """`advice` is for an error that is not Craftline's, and so has none of its own."""
        trace = "".join(traceback.format_exception(error))
        if is_disk_full(error) and not isinstance(error, CraftlineError):
            error = DiskFull()
        if not isinstance(error, CraftlineError):
            file = error.filename if isinstance(error, OSError) else None
            return cls(message=f"{one_line(error)}. {advice}".strip(), file=file and str(file), traceback=trace)
        checks = tuple(error.results) if isinstance(error, ChecksFailed) else ()
        return cls(message=error.message, file=error.file, field=error.field, checks=checks)

    @classmethod
    def logged(cls, error: Exception, log: Path | None) -> Self:
        """Also prints the error, to what is kept as `log`."""
        failure = cls.of(error)
        say(failure.traceback or f"error: {failure.message}")
        return failure.model_copy(update={"log": str(log) if log else None, "traceback": None})

    @classmethod
    def read(cls, content: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(content)
        except ValidationError:
            return cls(message=str(content)[:400])

    def as_error(self, advice: str = "") -> CraftlineError:
        error = ChecksFailed(self.checks) if self.checks else CraftlineError("", file=self.file, field=self.field)
        error.message = " ".join(filter(None, [self.message, advice, self.log and f"Log: {self.log}"]))
        error.args, error.log, error.traceback = (error.message,), self.log, self.traceback
        return error


def out_of_attempts(attempts: int, ending: str, log: Path) -> Failure:
    advice = "Its progress is kept. Check the job's time_limit and memory, or raise execution.slurm.resubmissions."
    return Failure(message=f"Attempt {attempts} was the last: {ending}. {advice}", log=str(log))
