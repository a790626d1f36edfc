"""These are the errors that a user can fix. The command line prints them without a traceback."""

import sysconfig
import traceback
from pathlib import Path

CRAFTLINE_ROOT = Path(__file__).resolve().parents[1]  # the folder that holds Craftline's packages
CRAFTLINE_PACKAGES = ("pipeline", "assets", "ops", "resources")
INSTALLED_FOLDERS = {"site-packages", "dist-packages"}
QUOTED_CHARACTERS = 500  # from each end of a long message

_DISK_FULL_PHRASES = ("No space left on device", "disk is full", "Disk quota exceeded")

named_modules: set[str] = set()
"""Experiments have named these files as their own code, so they are the user's even where they are installed."""


class CraftlineError(Exception):
    """Work failed. The message gives the cause and, where there is one, the fix.

    `file` and `field` name the file and the setting that are at fault, where there is one.
    """

    exit_status = 1
    log: str | None = None  # the path of the job's or worker's log, if the work failed in one
    traceback: str | None = None  # of the cause, if that was not one of these errors
    check: str | None = None  # the asset's check that the work would have failed, had it gone on to its end
    steps: tuple[str, ...] = ()  # the names of the steps that would have failed, if a preflight found it

    def __init__(self, message: str, *, file: Path | str | None = None, field: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.file = None if file is None else str(file)
        self.field = field


class BadInput(CraftlineError):
    """A setting, file or argument can't be used as given."""

    exit_status = 2


class Damage(CraftlineError):
    """A file in the store is missing, or differs from what was written when it was built."""

    def __init__(self, file: Path, problem: str) -> None:
        super().__init__(
            f"{file} {problem}. Run `craftline verify --repair`, then `craftline run` to rebuild it.", file=file
        )
        self.problem = problem


class DiskFull(CraftlineError):
    """A write failed because the disk, or the user's quota, is full."""

    def __init__(self) -> None:
        super().__init__(
            "The disk is full, or your quota is. Free some space, as with `craftline gc --delete`, "
            "and run the same command to carry on.",
            field="home",
        )


def is_disk_full(error: BaseException | None) -> bool:
    """Say whether an error, or one that led to it, reports a full disk. Each library has its own words for that."""
    while error is not None:
        if any(phrase in str(error) for phrase in _DISK_FULL_PHRASES):
            return True
        error = error.__cause__ or error.__context__
    return False


def one_line(error: BaseException) -> str:
    """Quote an exception in a message, with the file and line of the user's code that it came from, if any."""
    text = " ".join(str(error).split()).rstrip(".")
    if len(text) > 2 * QUOTED_CHARACTERS:  # an error that wraps another has the cause at its end
        text = f"{text[:QUOTED_CHARACTERS]} … {text[-QUOTED_CHARACTERS:]}"

    quoted = f"{type(error).__name__}: {text}" if text else type(error).__name__
    place = _place_in_users_code(error)
    return f"{quoted}, in {place}" if place else quoted


def is_installed(path: Path) -> bool:
    """Say whether a file belongs to an installed library, or to Craftline itself."""
    return bool(INSTALLED_FOLDERS.intersection(path.parts)) or is_part_of_craftline(path)


def is_part_of_craftline(path: Path) -> bool:
    """Say whether a file is in one of Craftline's four packages."""
    return any(path.is_relative_to(CRAFTLINE_ROOT / package) for package in CRAFTLINE_PACKAGES)


def _place_in_users_code(error: BaseException) -> str | None:
    """Find the innermost line of the user's code in the traceback, or else in that of the error's cause."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if _is_users_file(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}, line {line}"
    return _place_in_users_code(error.__cause__) if error.__cause__ else None


def _is_users_file(filename: str) -> bool:
    if filename in named_modules:
        return True
    path = Path(filename)
    if not path.is_absolute():  # as for `<frozen importlib>`, and for compiled extensions
        return False
    return not is_installed(path) and not path.is_relative_to(sysconfig.get_path("stdlib"))
