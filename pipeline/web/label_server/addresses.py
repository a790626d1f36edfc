"""A label server publishes its address in the home, where `craftline evaluate --server` finds it.

A *label server* gives a model's hidden states over HTTP. The *home* is Craftline's data folder, which the server and
its clients share.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from resources.errors import BadInput
from resources.files import list_folder, write_record
from resources.home.layout import Home
from resources.models.bearer_token import TOKEN_VARIABLE
from resources.runtime.addresses import bypass_proxy


@contextmanager
def publishing_address(home: Home, experiment: str, url: str, token: str | None) -> Iterator[None]:
    """Keep the server's address and token in the home, under the experiment's name, until the block ends."""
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
    """Yield the URL of the experiment's server. Until the block ends, clients in this process send its token."""
    servers_folder = home.server("any").path.parent  # every name's record is in the same folder
    names = sorted(path.stem for path in list_folder(servers_folder, "*.json"))
    address = home.server(experiment).read() if experiment in names else {}
    if "url" not in address:
        advice = f"Choose {' or '.join(names)}, or start it" if names else "Start it"
        raise BadInput(
            f"--server: no server of {experiment} is ready in {home.root}. {advice} with `craftline serve`.",
            field="server",
        )

    # A server that shares the home is on the local network, so it needs no HTTP proxy.
    bypass_proxy(urlsplit(address["url"]).hostname)
    previous_token = os.environ.get(TOKEN_VARIABLE, "")
    os.environ[TOKEN_VARIABLE] = address["token"] or previous_token
    try:
        yield address["url"]
    finally:
        os.environ[TOKEN_VARIABLE] = previous_token
