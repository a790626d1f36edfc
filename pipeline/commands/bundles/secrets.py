"""Before a bundle is shared, all that is in it is searched for keys and passwords.

A *bundle* is the zip file in which `craftline bundle` packs an experiment, its results and the user's own files.
"""

import codecs
import gzip
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import IO
from urllib.parse import quote, unquote

import polars as pl
from markupsafe import escape

from resources.errors import BadInput, one_line

_BLOCK_BYTES = 1 << 22
_OVERLAP_BYTES = 1 << 13  # so that a secret which two blocks share is whole in one
_UNPACKING_ERRORS = (
    pl.exceptions.PolarsError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    EOFError,
    RuntimeError,
)

_SECRET_WORD = r"token|secret|passw(?:or)?d|(?:api|access|private)_?key"
_SECRET_VARIABLE_NAME = re.compile(rf"(?:{_SECRET_WORD}|_key|_pass|_pat)$", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"://[^\s/:]*:([^\s/]+)@")
_MIN_SECRET_LENGTH = 8  # a variable's shorter value would turn up by chance

# Each of these begins with fixed bytes, which makes it quick, and is too exact to turn up by chance in weights or a
# figure. That is why each looks behind for the start of a word only after those bytes.
_KEY_PREFIXES = (b"hf_", b"gh[opsu]_", b"github_pat_", b"sk-", b"xox[abp]-")  # Hugging Face, GitHub, OpenAI and Slack
_PATTERNS_FOR_ANY_FILE = [
    *(re.compile(rb"%b(?<!\w%b)(?=[\w-]*[A-Z0-9])[\w-]{16,}" % (prefix, prefix)) for prefix in _KEY_PREFIXES),
    re.compile(rb"AKIA(?<![\w+/]AKIA)[A-Z0-9]{16}\b"),  # AWS
    re.compile(rb"AIza(?<![\w+/]AIza)[\w-]{35}(?![\w+/-])"),  # Google
    re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY"),
    re.compile(rb"://(?<=[a-z]{3}://)[\w.%+-]*:[\w.%+!~=-]+@[\w.-]{3}"),  # scheme://user:password@host
]

_SECRET_VALUE = r"(?![\w./+=-]*(?:your|example|xxxx))[\w./+=-]{12,}"  # not a manual's placeholder
_PATTERNS_FOR_TEXT = [
    *_PATTERNS_FOR_ANY_FILE,
    # A URL has a password of any characters, unless that is a placeholder such as $NAME or {name}.
    re.compile(rb"""://[^\s/:{"]*:(?!\$[A-Z{])[^\s/@{"]+@"""),
    # A quoted value is assigned, as in token = "...". Within JSON the quotes are escaped.
    re.compile(rf"""(?:{_SECRET_WORD})\\?["']?\s*[:=]\s*\\?["']{_SECRET_VALUE}\\?["']""".encode(), re.IGNORECASE),
    # A URL's query has a key, as in ?api_key=...
    re.compile(rf"[?&](?:[\w-]*(?:{_SECRET_WORD})|key|sig)={_SECRET_VALUE}".encode(), re.IGNORECASE),
    re.compile(rf"Bearer (?i:{_SECRET_VALUE})".encode()),
]


class SecretScanner:
    """The scanner looks for the usual forms of keys, and for the secrets in this process's environment variables.

    Each check raises `BadInput` if it finds one. The error names `source`, and never repeats the secret.
    """

    def __init__(self) -> None:
        self._variable_by_spelling: dict[bytes, str] = {}
        for variable, secret in _secrets_in_environment():
            for spelling in _spellings_of(secret):
                self._variable_by_spelling[spelling] = variable

    def check_text(self, text: str, source: Path | str) -> None:
        """Refuse a text that holds a secret."""
        self._check_bytes(text.encode(errors="replace"), source, first_line=1)

    def check_file(self, path: Path, source: Path | str) -> None:
        """Refuse a file, of any kind and size, that holds a secret as it is stored or as it reads when unpacked."""
        with path.open("rb") as file:
            self._check_stream(file, source)
        try:
            self._check_unpacked(path, source)
        except _UNPACKING_ERRORS as error:
            raise BadInput(
                f"{source} can't be checked for secrets ({one_line(error)}), so nothing was packed. Mend or remove it.",
                file=source,
            ) from error

    def _check_unpacked(self, path: Path, source: Path | str) -> None:
        """Check the content of a Parquet table, a gzip file or a zip file. Any other file needs nothing more."""
        if path.suffix == ".parquet":
            self._check_table(path, source)
        elif path.suffix in (".gz", ".tgz"):
            with gzip.open(path) as content:
                self._check_stream(content, source)
        elif _is_zip(path):  # as torch's and NumPy's files are
            with zipfile.ZipFile(path) as archive:
                for member in archive.infolist():
                    with archive.open(member) as member_content:
                        self._check_stream(member_content, source)

    def _check_table(self, path: Path, source: Path | str) -> None:
        non_numeric = pl.scan_parquet(path, glob=False, hive_partitioning=False).select(~pl.selectors.numeric())
        for batch in non_numeric.collect_batches():
            for column in batch.iter_columns():
                text = "\n".join(map(str, column.unique().to_list()))
                self._check_bytes(text.encode(), source, first_line=None)

    def _check_stream(self, stream: IO[bytes] | BufferedIOBase, source: Path | str) -> None:
        """Check a stream in overlapping blocks. Its first block decides whether it is taken for text."""
        block = stream.read(_BLOCK_BYTES)
        if block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            self.check_text(block.decode("utf-16", "replace"), source)

        is_text = b"\0" not in block
        first_line = 1
        while block:
            self._check_bytes(block, source, first_line=first_line if is_text else None, is_text=is_text)
            next_bytes = stream.read(_BLOCK_BYTES)
            if not next_bytes:
                return
            first_line += block[:-_OVERLAP_BYTES].count(b"\n")
            block = block[-_OVERLAP_BYTES:] + next_bytes

    def _check_bytes(self, data: bytes, source: Path | str, *, first_line: int | None, is_text: bool = True) -> None:
        """Refuse bytes that hold a secret. `first_line` is the line that they begin on, if lines mean anything."""

        def refusal(position: int, detail: str = "") -> BadInput:
            place = str(source)
            if first_line is not None:
                line = first_line + data.count(b"\n", 0, position)
                place += f", line {line},"
            return BadInput(
                f"{place} seems to hold a key or a password{detail}, so nothing was packed. Take it out of your "
                "files, settings and prompts, and run the experiment again.",
                file=source,
            )

        for spelling, variable in self._variable_by_spelling.items():
            if spelling in data:
                raise refusal(data.index(spelling), f", that of {variable}")

        patterns = _PATTERNS_FOR_TEXT if is_text else _PATTERNS_FOR_ANY_FILE
        for pattern in patterns:
            match = pattern.search(data)
            if match:
                raise refusal(match.start())


def _secrets_in_environment() -> Iterator[tuple[str, str]]:
    """Yield each secret with its variable: any password in a URL, and the value of a variable named like a secret."""
    for variable, value in os.environ.items():
        secrets = [unquote(password) for password in _PASSWORD_IN_URL.findall(value)]
        if _SECRET_VARIABLE_NAME.search(variable):
            secrets.append(value.strip())
        for secret in secrets:
            if len(secret) >= _MIN_SECRET_LENGTH:
                yield variable, secret


def _spellings_of(secret: str) -> set[bytes]:
    """Return the secret as plain text, JSON, HTML and a URL would spell it."""
    plain = os.fsencode(secret)
    in_json = json.dumps(secret)[1:-1].encode()
    in_html = os.fsencode(escape(secret))
    in_url = quote(plain, safe="").encode()
    return {plain, in_json, in_html, in_url}


def _is_zip(path: Path) -> bool:
    # `zipfile.is_zipfile` looks for four bytes anywhere near the end, which weights can have by chance.
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"
