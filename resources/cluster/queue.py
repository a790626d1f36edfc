"""A queue of tickets on a Redis stream. An entry that is pending in the consumer group is a lease.

Redis doesn't check who owns an entry, so each step that depends on the owner is one script that does.
"""

import json
import os
import secrets
import shutil
import socket
import statistics
import subprocess
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from filelock import FileLock
from redis import AuthenticationError, Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from resources.cluster.outage import ServiceUnavailable
from resources.errors import BadInput, one_line
from resources.files import write_record
from resources.home.layout import Record
from resources.runtime.processes import has_died

# Where the queue's Redis is: at the user's address, or private to the home.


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


GROUP = "workers"
TIMED_JOBS = 50
_SCRIPT_KEYS = ("jobs", "entries", "errors", "dead", "seconds")

_PRELUDE = f"""
local jobs, entries, errors, dead, seconds = unpack(KEYS)
local group = '{GROUP}'
redis.pcall('XGROUP', 'CREATE', jobs, group, '0', 'MKSTREAM') -- Redis may have come back empty

local function owns(worker, id) return #redis.call('XPENDING', jobs, group, id, id, 1, worker) == 1 end

local function add(ticket)
  if redis.call('HEXISTS', entries, ticket) + redis.call('HEXISTS', dead, ticket) == 0 then
    redis.call('HSET', entries, ticket, redis.call('XADD', jobs, '*', 'ticket', ticket))
  end
end

local function drop(ticket, id)
  redis.call('XACK', jobs, group, id)
  redis.call('XDEL', jobs, id)
  redis.call('HDEL', entries, ticket)
  redis.call('HDEL', errors, ticket)
end
"""
_ADD = "for _, ticket in ipairs(ARGV) do add(ticket) end"
_TAKE = """
local worker, lease = unpack(ARGV)
local cursor, entry = '0-0', nil
repeat
  local claimed = redis.call('XAUTOCLAIM', jobs, group, worker, lease, cursor, 'COUNT', 1)
  cursor, entry = claimed[1], claimed[2][1]
until entry or cursor == '0-0'
if not entry then
  local new = redis.call('XREADGROUP', 'GROUP', group, worker, 'COUNT', 1, 'STREAMS', jobs, '>')
  if not new then return nil end
  entry = new[1][2][1]
end
local id, ticket = entry[1], entry[2][2]
return {ticket, id, redis.call('XPENDING', jobs, group, id, id, 1)[1][4], redis.call('HGET', errors, ticket)}
"""
_RENEW = """
local worker, id = unpack(ARGV)
return owns(worker, id) and #redis.call('XCLAIM', jobs, group, worker, 0, id, 'JUSTID')
"""
_RELEASE = """
local worker, id, ticket, deliveries, problem = unpack(ARGV)
if not owns(worker, id) then return end
if problem then redis.call('HSET', errors, ticket, problem) end
redis.call('XCLAIM', jobs, group, worker, 0, id, 'TIME', 1, 'RETRYCOUNT', deliveries, 'JUSTID') -- long expired
"""
_DEAD_LETTER = """
local worker, id, ticket, problem = unpack(ARGV)
if not owns(worker, id) then return end
drop(ticket, id)
redis.call('HSET', dead, ticket, problem)
"""
_FINISH = f"""
local ticket, held, took = unpack(ARGV)
for _, id in ipairs({{held, redis.call('HGET', entries, ticket) or held}}) do drop(ticket, id) end
redis.call('HDEL', dead, ticket)
if took then
  redis.call('LPUSH', seconds, took)
  redis.call('LTRIM', seconds, 0, {TIMED_JOBS - 1})
end
"""
_WITHDRAW = """
for _, ticket in ipairs(ARGV) do
  local id = redis.call('HGET', entries, ticket)
  if id then drop(ticket, id) end
end
"""
_RETRY_DEAD = """
local tickets = redis.call('HKEYS', dead)
redis.call('DEL', dead)
for _, ticket in ipairs(tickets) do add(ticket) end
return #tickets
"""


class Lease(NamedTuple):
    worker: str
    ticket: str
    entry: str
    deliveries: int  # with this one
    last_error: dict[str, Any] | None


@dataclass(frozen=True)
class Snapshot:
    waiting: int  # with those whose lease has run out
    running: int
    workers: dict[str, str | None]  # each live one, and its ticket
    jobs_per_second: float | None  # of the live workers, at the recent time for a job
    dead: dict[str, dict[str, Any]]  # each ticket's error

    @property
    def seconds_left(self) -> float | None:
        return (self.waiting + self.running) / self.jobs_per_second if self.jobs_per_second else None


class Queue:
    def __init__(self, server: RedisServer, name: str, lease_seconds: float) -> None:
        self._server, self._name, self._lease_seconds = server, name, lease_seconds
        self._client: Redis | None = None

    def connect(self) -> None:
        self._run("")

    def close(self) -> None:
        if self._client:
            self._server.leave(self._client)
            self._client = None

    def add(self, tickets: Sequence[str]) -> None:
        """Those that are queued already, or dead, are left as they are."""
        self._run(_ADD, *tickets)

    def withdraw(self, tickets: Sequence[str]) -> None:
        self._run(_WITHDRAW, *tickets)

    def retry_dead(self) -> int:
        return self._run(_RETRY_DEAD)

    def take(self, worker: str) -> Lease | None:
        """A job whose lease has run out, else the oldest new one."""
        self._mark_alive(worker)
        if (taken := self._run(_TAKE, worker, round(self._lease_seconds * 1000))) is None:
            return None
        ticket, entry, deliveries, error = taken
        return Lease(worker, ticket, entry, deliveries, _read_error(error) if error else None)

    def renew(self, lease: Lease) -> bool:
        """False if the job is no longer this worker's."""
        self._mark_alive(lease.worker)
        return bool(self._run(_RENEW, lease.worker, lease.entry))

    def finish(self, lease: Lease, seconds: float | None) -> None:
        """The work is done, so its job goes, whoever holds it now. `seconds` is None if there was no work."""
        self._run(_FINISH, lease.ticket, lease.entry, *([] if seconds is None else [seconds]))

    def fail(self, lease: Lease, error: dict[str, Any]) -> None:
        self._run(_RELEASE, lease.worker, lease.entry, lease.ticket, lease.deliveries, json.dumps(error))

    def release(self, lease: Lease) -> None:
        """The job was not at fault, so this delivery doesn't count."""
        self._run(_RELEASE, lease.worker, lease.entry, lease.ticket, lease.deliveries - 1)

    def dead_letter(self, lease: Lease, error: dict[str, Any]) -> None:
        self._run(_DEAD_LETTER, lease.worker, lease.entry, lease.ticket, json.dumps(error))

    def unregister(self, worker: str) -> None:
        with self._redis() as redis:
            redis.zrem(self._key("workers"), worker)

    def snapshot(self) -> Snapshot:
        self.connect()
        with self._redis() as redis:
            reads = redis.pipeline().xlen(self._key("jobs")).xpending_range(self._key("jobs"), GROUP, "-", "+", 10**6)
            reads.hgetall(self._key("entries")).hgetall(self._key("dead")).lrange(self._key("seconds"), 0, -1)
            reads.zrangebyscore(self._key("workers"), _now(redis) - self._lease_seconds, "+inf")
            depth, pending, entries, dead, seconds, alive = reads.execute()
        tickets = {entry: ticket for ticket, entry in entries.items()}
        leased = [job for job in pending if job["time_since_delivered"] < self._lease_seconds * 1000]
        held = {job["consumer"]: tickets.get(job["message_id"]) for job in leased}
        return Snapshot(
            waiting=depth - len(leased),
            running=len(leased),
            workers={worker: held.get(worker) for worker in sorted(alive)},
            jobs_per_second=len(alive) / statistics.fmean(map(float, seconds)) if alive and seconds else None,
            dead={ticket: _read_error(error) for ticket, error in sorted(dead.items())},
        )

    def _mark_alive(self, worker: str) -> None:
        with self._redis() as redis:
            redis.zadd(self._key("workers"), {worker: (now := _now(redis))})
            redis.zremrangebyscore(self._key("workers"), "-inf", now - self._lease_seconds)

    def _run(self, script: str, *arguments: str | float) -> Any:
        with self._redis() as redis:
            return redis.register_script(_PRELUDE + script)(list(map(self._key, _SCRIPT_KEYS)), arguments)

    def _key(self, part: str) -> str:
        return f"craftline:{{{self._name}}}:{part}"

    @contextmanager
    def _redis(self) -> Iterator[Any]:
        client = self._client = self._client or self._server.connect()
        try:
            yield client
        except RedisError as error:
            self._client = None  # a private server may come back at another address
            client.close()
            raise ServiceUnavailable(f"Redis failed ({one_line(error)}).", field="execution.queue.url") from None


def _now(redis: Any) -> float:
    """By the server's clock, which all workers share."""
    seconds, microseconds = redis.time()
    return seconds + microseconds / 1e6


def _read_error(text: str) -> dict[str, Any]:
    try:
        error = json.loads(text)
    except ValueError:
        error = None
    return error if isinstance(error, dict) else {"message": text}
