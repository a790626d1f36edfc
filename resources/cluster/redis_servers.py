"""Where the queue's Redis is: at the user's address, or private to the home."""

import os
import secrets
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock
from redis import AuthenticationError, Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from resources.cluster.outage import ServiceUnavailable
from resources.errors import BadInput, one_line
from resources.files import write_record
from resources.home.layout import Record
from resources.runtime.processes import has_died

PASSWORD_VARIABLE = "CRAFTLINE_REDIS_PASSWORD"
SECONDS_TO_ANSWER, SECONDS_TO_START = 5, 30
_CLIENT: dict[str, Any] = {
    "decode_responses": True,
    "encoding_errors": "replace",
    "protocol": 2,
    "retry": Retry(NoBackoff(), 0),  # callers decide how long to try
    "socket_timeout": SECONDS_TO_ANSWER,
    "socket_connect_timeout": SECONDS_TO_ANSWER,
}


class NotStarted(ServiceUnavailable):
    """No run has the private Redis going."""


class RedisServer(Protocol):
    def connect(self) -> Redis:
        """A client that has just been answered."""

    def leave(self, client: Redis) -> None: ...


class ExternalRedis:
    def __init__(self, url: str) -> None:
        self._url = url

    def connect(self) -> Redis:
        try:
            client = Redis.from_url(self._url, password=os.environ.get(PASSWORD_VARIABLE) or None, **_CLIENT)
            client.ping()
        except AuthenticationError:
            raise ServiceUnavailable(
                f"Redis at {self._url} refused the login. Set {PASSWORD_VARIABLE} to its password.",
                field=PASSWORD_VARIABLE,
            ) from None
        except (RedisError, ValueError, TypeError) as error:
            raise ServiceUnavailable(
                f"Redis at {self._url} can't be reached ({one_line(error)}). Start it, or correct execution.queue.url.",
                field="execution.queue.url",
            ) from None
        return client

    def leave(self, client: Redis) -> None:
        client.close()


class PrivateRedis:
    """Started by whoever needs it first, and stopped by the last to leave. Its data stays in `folder`.

    With no `host`, it is only joined. Workers do that, since a server started in a job would end with the job.
    """

    def __init__(self, folder: Path, host: str | None) -> None:
        self._folder = folder
        self._host = host
        self._name = uuid.uuid4().hex
        self._record = Record(folder / "address.json")
        self._lock = FileLock(folder / "lock")

    def connect(self) -> Redis:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._lock:
            address = self._record.read()
            if not address or has_died(address["process"]):
                if self._host is None:
                    raise NotStarted("No run has started the queue.")
                return self._start(self._host)
            try:
                return self._client(address)
            except RedisError as error:
                raise ServiceUnavailable(
                    f"The private Redis can't be reached ({one_line(error)}). Set execution.queue.listen_on to an "
                    f"address that this machine can reach. If the server is gone, delete {self._record.path}.",
                    field="execution.queue.listen_on",
                ) from None

    def leave(self, client: Redis) -> None:
        with self._lock, suppress(RedisError):
            others: Any = client.client_list()
            if all(other["name"] == self._name for other in others):
                self._record.path.unlink(missing_ok=True)
                client.shutdown()
            client.close()

    def _client(self, address: dict[str, Any]) -> Redis:
        client = Redis(
            address["host"], address["port"], password=address["password"], client_name=self._name, **_CLIENT
        )
        client.ping()
        return client

    def _start(self, host: str) -> Redis:
        if (program := shutil.which("redis-server")) is None:
            raise BadInput(
                "There is no redis-server on this machine. Install it, or name your Redis in execution.queue.url.",
                field="execution.queue.url",
            )
        ip, port = _free_address(host)
        password = secrets.token_hex(32)
        log = self._folder / "log"
        with log.open("ab") as output:
            # The settings go in by stdin, so that no command line shows the password.
            server = subprocess.Popen(
                [program, "-"],
                cwd=self._folder,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        assert server.stdin
        with server.stdin as settings:
            settings.write(f'bind {ip}\nport {port}\nrequirepass {password}\nappendonly yes\nsave ""\n'.encode())
        address = {"host": ip, "port": port, "password": password, "process": f"{server.pid}@{socket.gethostname()}"}
        write_record(self._record.path, address, is_secret=True)
        deadline = time.monotonic() + SECONDS_TO_START
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(RedisError):
                return self._client(address)
            time.sleep(0.02)
        server.kill()
        raise ServiceUnavailable(
            f"redis-server did not start. See {log}. Deleting {self._folder} empties the queue.", file=log
        )


def _free_address(host: str) -> tuple[str, int]:
    try:
        with socket.create_server((host, 0)) as probe:
            return probe.getsockname()
    except (OSError, UnicodeError) as error:
        raise BadInput(
            f"Redis can't listen on {host} ({error}). Set execution.queue.listen_on to an address of this machine.",
            field="execution.queue.listen_on",
        ) from error
