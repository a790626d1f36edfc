"""These file operations survive a crash or a network disk, and cope with how people save files."""

import fcntl
import hashlib
import json
import math
import os
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import IO, Any

import charset_normalizer

from resources.errors import BadInput

MAX_TEXT_BYTES = 1 << 20

# A leftover is a file or folder that an operating system, a file server or an editor makes for itself.
_LEFTOVER = re.compile(
    r"""
    \._.* | \.DS_Store | __MACOSX | \.AppleDouble | Icon\r                 # macOS
    | (?i:thumbs\.db | desktop\.ini) | .*:Zone\.Identifier | ~\$.*         # Windows
    | \.nfs[0-9a-f]+ | \.fuse_hidden[0-9a-f]+ | @eaDir | \.directory       # file servers and file managers
    | .*~ | \.\#.* | \#.*\# | \..*\.sw[a-p] | \.~lock\..* | \.ipynb_checkpoints  # editors
    """,
    re.VERBOSE,
)


def is_leftover(relative: PurePath) -> bool:
    """Say whether an operating system, a file server or an editor made this path, or a folder in it, for itself."""
    return _has_leftover_name(relative.parts)


def list_folder(folder: Path, pattern: str = "*") -> list[Path]:
    """Return the paths in `folder` that match a glob pattern, in order and without leftovers."""
    depth = len(folder.parts)
    return sorted(path for path in folder.glob(pattern) if not _has_leftover_name(path.parts[depth:]))


def _has_leftover_name(names: Iterable[str]) -> bool:
    return any(map(_LEFTOVER.fullmatch, names))


def user_path(typed: Path | str, folder: Path | None = None, *, field: str | None = None) -> Path:
    """Make an absolute path from one that a person typed, relative to `folder` or the working directory."""
    try:
        path = ((folder or Path.cwd()) / Path(typed).expanduser()).resolve()
        path.exists()  # this raises for a path that the system can't take, such as one that is too long
    except (OSError, RuntimeError, ValueError) as error:
        problem = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
        message = f"{str(typed)[:80]!r} can't be used as a path ({problem}). Check it."
        if field:
            message = f"{field}: {message}"
        raise BadInput(message, field=field) from error
    return path


def cache_folder() -> Path:
    """Return the user's cache folder, for what all of their experiments share, such as compiled code."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "craftline"


def sha256_of_file(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_of_files(folder: Path, files: Iterable[Path]) -> str:
    """Hash the files' content and their names within `folder`. Where `folder` lies makes no difference."""
    return sha256_of_json({path.relative_to(folder).as_posix(): sha256_of_file(path) for path in files})


def sha256_of_json(value: Any) -> str:
    """Hash a JSON value. The order of its keys makes no difference."""
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(canonical.encode()).hexdigest()


def flush(path: Path) -> None:
    """Force a file, or a folder's list of names, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def revalidate(*folders: Path) -> None:
    """Make NFS ask its server what these folders hold. It may otherwise believe for a minute that a name is missing."""
    for folder in folders:
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY))


def is_locked(file: IO[str]) -> bool:
    """Say whether a live process, on any machine, holds an exclusive lock on an open file."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def write_atomically(path: Path, data: bytes, *, is_secret: bool = False) -> None:
    """Write a file so that readers see the old content or the new, never a part. Only its owner can read a secret."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        temporary.touch(0o600 if is_secret else 0o666)
        temporary.write_bytes(data)
        flush(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any, *, is_secret: bool = False) -> None:
    """Write a value as indented JSON, atomically. NaN and the infinities are refused."""
    text = json.dumps(value, indent=1, allow_nan=False)
    write_atomically(path, f"{text}\n".encode(), is_secret=is_secret)


def write_record(path: Path, content: dict[str, Any], *, is_secret: bool = False, indent: int | None = 1) -> None:
    """Write a JSON object atomically, with its own checksum added, for `read_record`."""
    text = json.dumps(content | {"checksum": sha256_of_json(content)}, indent=indent)
    write_atomically(path, f"{text}\n".encode(), is_secret=is_secret)


def read_record(path: Path) -> dict[str, Any]:
    """Read the JSON object that `write_record` wrote, without its checksum. Raise `ValueError` if it is damaged."""
    content = json.loads(path.read_bytes())
    if isinstance(content, dict):
        checksum = content.pop("checksum", None)
        if checksum == sha256_of_json(content):
            return content
    raise ValueError("it does not match its checksum")


def read_typed_text(path: Path, *, field: str | None = None) -> str:
    """Read a file that a person wrote, in UTF-8 or marked UTF-16, and make its line ends uniform."""

    def refusal(problem: str) -> BadInput:
        return BadInput(f"{path} {problem}.", file=path, field=field)

    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise refusal(f"can't be read ({error.strerror}). Check the path") from error
    if len(data) > MAX_TEXT_BYTES:
        raise refusal("is larger than 1 MiB. Check that it is the right file")

    # No other encoding is guessed, since a wrong guess would change a prompt in silence. No text is too odd to pass.
    decoded = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16"], threshold=math.inf).best()
    if decoded is None or "\0" in str(decoded):
        raise refusal("is not UTF-8 text. Save it as UTF-8")
    return str(decoded).replace("\r\n", "\n").replace("\r", "\n")
