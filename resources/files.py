"""File operations that must survive a crash, or cope with how people save files."""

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
    return any(map(_LEFTOVER.fullmatch, relative.parts))


def list_folder(folder: Path, pattern: str = "*") -> list[Path]:
    """Return the paths in `folder` that match a glob pattern, in order and without leftovers."""
    depth = len(folder.parts)
    return sorted(path for path in folder.glob(pattern) if not any(map(_LEFTOVER.fullmatch, path.parts[depth:])))


def user_path(typed: Path | str, folder: Path | None = None, *, field: str | None = None) -> Path:
    """An absolute path from one that a person typed, relative to `folder` or the working directory."""
    try:
        path = ((folder or Path.cwd()) / Path(typed).expanduser()).resolve()
        path.exists()
    except (OSError, RuntimeError, ValueError) as error:
        problem = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
        raise BadInput(
            f"{f'{field}: ' if field else ''}{str(typed)[:80]!r} can't be used as a path ({problem}). Check it.",
            field=field,
        ) from error
    return path


def cache_folder() -> Path:
    """For what belongs to the user and to no home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "craftline"


def sha256_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_of_files(folder: Path, files: Iterable[Path]) -> str:
    """Covers their content and their names within `folder`, and not where `folder` is."""
    return sha256_of_json({path.relative_to(folder).as_posix(): sha256_of_file(path) for path in files})


def sha256_of_json(value: Any) -> str:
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
    """NFS may remember for a minute that a name was missing. Opening its folder makes it ask the server again."""
    for folder in folders:
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY))


def is_locked(file: IO[str]) -> bool:
    """Whether a live process holds it, on any machine."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def write_atomically(path: Path, data: bytes, *, is_secret: bool = False) -> None:
    """Readers see the old content or the new, never a part. Only its owner can read a secret file."""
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
    write_atomically(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode(), is_secret=is_secret)


def write_record(path: Path, content: dict[str, Any], *, is_secret: bool = False, indent: int | None = 1) -> None:
    """A JSON object, with its own checksum."""
    text = json.dumps(content | {"checksum": sha256_of_json(content)}, indent=indent)
    write_atomically(path, f"{text}\n".encode(), is_secret=is_secret)


def read_record(path: Path) -> dict[str, Any]:
    """Raises `ValueError` if it is damaged."""
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict) or content.pop("checksum", None) != sha256_of_json(content):
        raise ValueError("it does not match its checksum")
    return content


def read_typed_text(path: Path, *, field: str | None = None) -> str:
    """A file that a person wrote, in UTF-8 or marked UTF-16, with its line ends made uniform."""

    def refuse(problem: str) -> BadInput:
        return BadInput(f"{path} {problem}.", file=path, field=field)

    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise refuse(f"can't be read ({error.strerror}). Check the path") from error
    if len(data) > MAX_TEXT_BYTES:
        raise refuse("is larger than 1 MiB. Check that it is the right file")
    # No other encoding is guessed, since a wrong guess would change a prompt in silence. No text is too odd to pass.
    decoded = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16"], threshold=math.inf).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise refuse("is not UTF-8 text. Save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
