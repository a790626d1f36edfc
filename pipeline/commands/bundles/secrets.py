"""Finding a secret in what is about to be shared."""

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

_NAME = r"token|secret|passw(?:or)?d|(?:api|access|private)_?key"
_SECRET_VARIABLE = re.compile(rf"(?:{_NAME}|_key|_pass|_pat)$", re.IGNORECASE)
_PASSWORD_IN_VARIABLE = re.compile(r"://[^\s/:]*:([^\s/]+)@")
_SHORTEST = 8
_BLOCK_BYTES = 1 << 22
_OVERLAP_BYTES = 1 << 13  # so that a secret which two blocks share is whole in one

# Each begins with fixed bytes, which makes it quick, and is too exact to turn up by chance in weights or a figure.
_KEY_PREFIXES = (b"hf_", b"gh[opsu]_", b"github_pat_", b"sk-", b"xox[abp]-")
_FORMS_IN_ANY_FILE = [
    *(re.compile(rb"%b(?<!\w%b)(?=[\w-]*[A-Z0-9])[\w-]{16,}" % (prefix, prefix)) for prefix in _KEY_PREFIXES),
    re.compile(rb"AKIA(?<![\w+/]AKIA)[A-Z0-9]{16}\b"),
    re.compile(rb"AIza(?<![\w+/]AIza)[\w-]{35}(?![\w+/-])"),
    re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY"),
    re.compile(rb"://(?<=[a-z]{3}://)[\w.%+-]*:[\w.%+!~=-]+@[\w.-]{3}"),
]
_VALUE = r"(?![\w./+=-]*(?:your|example|xxxx))[\w./+=-]{12,}"  # not a manual's placeholder
_FORMS_IN_TEXT = [
    re.compile(rb"""://[^\s/:{"]*:(?!\$[A-Z{])[^\s/@{"]+@"""),
    re.compile(rf"""(?:{_NAME})\\?["']?\s*[:=]\s*\\?["']{_VALUE}\\?["']""".encode(), re.IGNORECASE),
    re.compile(rf"[?&](?:[\w-]*(?:{_NAME})|key|sig)={_VALUE}".encode(), re.IGNORECASE),
    re.compile(rf"Bearer (?i:{_VALUE})".encode()),
]


class SecretScanner:
    """It knows the usual forms of keys, and the values of this process's variables that are named like one."""

    def __init__(self) -> None:
        self._variables = {spelling: name for name, value in _secret_variables() for spelling in _spellings(value)}

    def check_text(self, text: str, source: Path | str) -> None:
        """Raise `BadInput`, naming `source`, if the text holds a secret."""
        self._check(text.encode(errors="replace"), source, first_line=1)

    def check_file(self, path: Path, source: Path | str) -> None:
        """Check a file of any kind and size. Tables, zip files and gzip files are checked as they read when opened."""
        with path.open("rb") as file:
            self._check_stream(file, source)
        try:
            if path.suffix == ".parquet":
                self._check_table(path, source)
            elif path.suffix in (".gz", ".tgz"):
                with gzip.open(path) as unpacked:
                    self._check_stream(unpacked, source)
            elif _is_zip(path):  # as torch's and NumPy's files are
                with zipfile.ZipFile(path) as archive:
                    for member in archive.infolist():
                        with archive.open(member) as content:
                            self._check_stream(content, source)
        except (
            pl.exceptions.PolarsError,
            zipfile.BadZipFile,
            gzip.BadGzipFile,
            zlib.error,
            EOFError,
            RuntimeError,
        ) as error:
            raise BadInput(
                f"{source} can't be checked for secrets ({one_line(error)}), so nothing was packed. Mend or remove it.",
                file=source,
            ) from error

    def _check_table(self, path: Path, source: Path | str) -> None:
        table = pl.scan_parquet(path, glob=False, hive_partitioning=False).select(~pl.selectors.numeric())
        for rows in table.collect_batches():
            for column in rows.iter_columns():
                text = "\n".join(map(str, column.unique().to_list()))
                self._check(text.encode(), source, first_line=None)

    def _check_stream(self, stream: IO[bytes] | BufferedIOBase, source: Path | str) -> None:
        block = stream.read(_BLOCK_BYTES)
        if block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            self.check_text(block.decode("utf-16", "replace"), source)
        is_text = b"\0" not in block
        line = 1
        while block:
            self._check(block, source, first_line=line if is_text else None, is_text=is_text)
            following = stream.read(_BLOCK_BYTES)
            if not following:
                return
            line += block[:-_OVERLAP_BYTES].count(b"\n")
            block = block[-_OVERLAP_BYTES:] + following

    def _check(self, data: bytes, source: Path | str, *, first_line: int | None, is_text: bool = True) -> None:
        def refusal(position: int, problem: str) -> BadInput:
            place = str(source)
            if first_line is not None:
                line = first_line + data.count(b"\n", 0, position)
                place += f", line {line},"
            return BadInput(
                f"{place} seems to hold a key or a password{problem}, so nothing was packed. Take it out of your "
                "files, settings and prompts, and run the experiment again.",
                file=source,
            )

        for spelling, variable in self._variables.items():
            if spelling in data:
                raise refusal(data.index(spelling), f", that of {variable}")
        forms = _FORMS_IN_ANY_FILE + _FORMS_IN_TEXT if is_text else _FORMS_IN_ANY_FILE
        for form in forms:
            if found := form.search(data):
                raise refusal(found.start(), "")


def _secret_variables() -> Iterator[tuple[str, str]]:
    """Yield the name and value of each, and the password of each variable that holds an address with one."""
    for name, value in os.environ.items():
        secrets = [unquote(password) for password in _PASSWORD_IN_VARIABLE.findall(value)]
        if _SECRET_VARIABLE.search(name):
            secrets.append(value.strip())
        yield from ((name, secret) for secret in secrets if len(secret) >= _SHORTEST)


def _spellings(secret: str) -> set[bytes]:
    """Return it as plain text, JSON, HTML and an address would have it."""
    plain = os.fsencode(secret)
    return {plain, json.dumps(secret)[1:-1].encode(), os.fsencode(escape(secret)), quote(plain, safe="").encode()}


def _is_zip(path: Path) -> bool:
    """`zipfile.is_zipfile` looks for four bytes anywhere near the end, which weights can have by chance."""
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"
