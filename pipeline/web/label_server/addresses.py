"""A server's address, published in the home for `craftline evaluate --server`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from resources.errors import BadInput
from resources.files import write_record
from resources.home.layout import Home
from resources.models.json_client import TOKEN_VARIABLE


@contextmanager
def published(home: Home, experiment: str, url: str, token: str | None) -> Iterator[None]:
    record = home.server(experiment)
    address = {"url": url, "token": token, "job": os.environ.get("SLURM_JOB_ID")}
    write_record(record.path, address, is_secret=True)
    try:
        yield
    finally:
        if record.read() == address:  # unless a newer server has taken the name
            record.path.unlink(missing_ok=True)


@contextmanager
def using_server(home: Home, experiment: str) -> Iterator[str]:
    """Yields its address. Meanwhile, clients in this process send its token."""
    names = sorted(path.stem for path in home.server("any").path.parent.glob("*.json"))
    if experiment not in names or "url" not in (address := home.server(experiment).read()):
        there = f"Choose {' or '.join(names)}, or start it" if names else "Start it"
        raise BadInput(
            f"--server: no server of {experiment} is ready in {home.root}. {there} with `craftline serve`.",
            field="server",
        )
    before = os.environ.get(TOKEN_VARIABLE, "")
    os.environ[TOKEN_VARIABLE] = address["token"] or before
    try:
        yield address["url"]
    finally:
        os.environ[TOKEN_VARIABLE] = before
