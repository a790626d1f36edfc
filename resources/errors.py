"""Errors that a user can fix. The command line prints them without a traceback."""

from pathlib import Path


class CraftlineError(Exception):
    """Work failed. The message gives the cause and, where there is one, the fix."""

    exit_status = 1
    log: str | None = None  # of the job or worker, if the work failed in one
    traceback: str | None = None  # of the cause, if that was not one of these errors

    def __init__(self, message: str, *, file: Path | str | None = None, field: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.file = None if file is None else str(file)
        self.field = field


class BadInput(CraftlineError):
    """A setting, file or argument can't be used as given."""

    exit_status = 2


class Damage(CraftlineError):
    """A stored file is not what was published."""

    def __init__(self, file: Path, problem: str) -> None:
        super().__init__(
            f"{file} {problem}. Run `craftline verify --repair`, then `craftline run` to rebuild it.", file=file
        )
        self.problem = problem


class DiskFull(CraftlineError):
    def __init__(self) -> None:
        super().__init__(
            "The disk is full, or your quota is. Free some space, as with `craftline gc --delete`, "
            "and run the same command to carry on.",
            field="home",
        )


def is_disk_full(error: BaseException | None) -> bool:
    """Whether it, or what led to it, says so. Each library has its own way of saying it."""
    while error is not None:
        if any(words in str(error) for words in ("No space left on device", "disk is full", "Disk quota exceeded")):
            return True
        error = error.__cause__ or error.__context__
    return False


def one_line(error: BaseException) -> str:
    """Another library's exception, short enough to quote in a message."""
    text = " ".join(str(error).split()).rstrip(".")
    return f"{type(error).__name__}: {text[:400]}" if text else type(error).__name__
