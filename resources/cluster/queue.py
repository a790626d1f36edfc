"""The labelling queue is a Redis stream, on the user's own server or on a private one that Craftline starts.

A *step* is one piece of labelling work, such as running a language model on a shard of prompts. A *lease* is one
worker's hold on a job, which runs out unless it is renewed. A *dead letter* is a job that has been given up on, and is
kept with its error.

Each job on the queue is a stream entry that holds one step's id. An entry that is pending in the consumer group is a
lease. Redis doesn't check who holds an entry, so each change that depends on the holder is one Lua script that does.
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

PASSWORD_VARIABLE = "CRAFTLINE_REDIS_PASSWORD"

ErrorJson = dict[str, Any]
"""Why a job failed, as JSON with at least a `message`. Anyone who can write to Redis may have written it."""

_SECONDS_TO_ANSWER = 5
_SECONDS_TO_START = 30
_CLIENT_OPTIONS: dict[str, Any] = {
    "decode_responses": True,
    "encoding_errors": "replace",
    "protocol": 2,
    "retry": Retry(NoBackoff(), 0),  # callers decide how long to try
    "socket_timeout": _SECONDS_TO_ANSWER,
    "socket_connect_timeout": _SECONDS_TO_ANSWER,
}

_CONSUMER_GROUP = "workers"
_JOBS_TIMED = 50  # the queue's rate is judged from this many of the latest jobs
_SCRIPT_KEYS = (
    "jobs",  # the stream
    "entries",  # a hash from each queued step's id to its entry's id
    "errors",  # a hash from a queued step's id to the error of its last try
    "dead",  # a hash from each dead letter's step id to its error
    "seconds",  # a list of how long the latest jobs took
)

# Every script starts with this, so even an empty one creates the stream and its group.
_PRELUDE = f"""
local jobs, entries, errors, dead, seconds = unpack(KEYS)
local group = '{_CONSUMER_GROUP}'
redis.pcall('XGROUP', 'CREATE', jobs, group, '0', 'MKSTREAM') -- Redis may have come back empty

local function holds(worker, entry_id)
  return #redis.call('XPENDING', jobs, group, entry_id, entry_id, 1, worker) == 1
end

local function add(step_id)
  if redis.call('HEXISTS', entries, step_id) == 0 and redis.call('HEXISTS', dead, step_id) == 0 then
    local entry_id = redis.call('XADD', jobs, '*', 'ticket', step_id) -- stored queues have this name for the field
    redis.call('HSET', entries, step_id, entry_id)
  end
end

local function drop(step_id, entry_id)
  redis.call('XACK', jobs, group, entry_id)
  redis.call('XDEL', jobs, entry_id)
  redis.call('HDEL', entries, step_id)
  redis.call('HDEL', errors, step_id)
end
"""
_ADD = "for _, step_id in ipairs(ARGV) do add(step_id) end"
# This claims an entry whose lease has run out, or else reads a new one. An entry is {id, {field, value}}.
_TAKE = """
local worker, lease_milliseconds = unpack(ARGV)
local cursor = '0-0'
local entry = nil
repeat
  local claimed = redis.call('XAUTOCLAIM', jobs, group, worker, lease_milliseconds, cursor, 'COUNT', 1)
  cursor = claimed[1]
  entry = claimed[2][1]
until entry or cursor == '0-0'
if not entry then
  local unread = redis.call('XREADGROUP', 'GROUP', group, worker, 'COUNT', 1, 'STREAMS', jobs, '>')
  if not unread then return nil end
  entry = unread[1][2][1]
end
local entry_id = entry[1]
local step_id = entry[2][2]
local deliveries = redis.call('XPENDING', jobs, group, entry_id, entry_id, 1)[1][4]
return {step_id, entry_id, deliveries, redis.call('HGET', errors, step_id)}
"""
# Claiming an entry again resets its idle time, and with JUSTID that doesn't count as a delivery.
_RENEW = """
local worker, entry_id = unpack(ARGV)
return holds(worker, entry_id) and #redis.call('XCLAIM', jobs, group, worker, 0, entry_id, 'JUSTID')
"""
_RELEASE = """
local worker, entry_id, step_id, deliveries, problem = unpack(ARGV)
if not holds(worker, entry_id) then return end
if problem then redis.call('HSET', errors, step_id, problem) end
-- Dating the lease from 1970 makes it long expired.
redis.call('XCLAIM', jobs, group, worker, 0, entry_id, 'TIME', 1, 'RETRYCOUNT', deliveries, 'JUSTID')
"""
_DEAD_LETTER = """
local worker, entry_id, step_id, problem = unpack(ARGV)
if not holds(worker, entry_id) then return end
drop(step_id, entry_id)
redis.call('HSET', dead, step_id, problem)
"""
_FINISH = f"""
local step_id, leased_entry_id, seconds_taken = unpack(ARGV)
local current_entry_id = redis.call('HGET', entries, step_id) -- another, if the step has been queued again since
drop(step_id, leased_entry_id)
if current_entry_id then drop(step_id, current_entry_id) end
redis.call('HDEL', dead, step_id)
if seconds_taken then
  redis.call('LPUSH', seconds, seconds_taken)
  redis.call('LTRIM', seconds, 0, {_JOBS_TIMED - 1})
end
"""
_WITHDRAW = """
for _, step_id in ipairs(ARGV) do
  local entry_id = redis.call('HGET', entries, step_id)
  if entry_id then drop(step_id, entry_id) end
end
"""
_RETRY_DEAD = """
local step_ids = redis.call('HKEYS', dead)
redis.call('DEL', dead)
for _, step_id in ipairs(step_ids) do add(step_id) end
return #step_ids
"""


class Lease(NamedTuple):
    """A `Lease` is one worker's hold on one job. It lasts for as long as the worker keeps renewing it."""

    worker: str
    step_id: str
    entry_id: str  # in the stream
    deliveries: int  # how often the job has been handed out, counting this time
    last_error: ErrorJson | None


@dataclass(frozen=True)
class Snapshot:
    """A `Snapshot` is the state of the queue and its workers at one moment."""

    waiting: int  # including jobs whose lease has run out
    running: int
    workers: dict[str, str | None]  # each live worker, with the id of the step that it holds
    jobs_per_second: float | None  # of all the live workers, if jobs take as long as the latest did
    dead: dict[str, ErrorJson]  # by step id

    @property
    def seconds_left(self) -> float | None:
        """The queue will be empty in this many seconds at its present rate. It is None until there is a rate."""
        if not self.jobs_per_second:
            return None
        return (self.waiting + self.running) / self.jobs_per_second


class RedisServer(Protocol):
    """A `RedisServer` is where a queue's Redis is."""

    def connect(self) -> Redis:
        """Return a client that the server has just answered, or raise `ServiceUnavailable`."""

    def leave(self, client: Redis) -> None:
        """Close a client that `connect` returned."""


class Queue:
    """A `Queue` hands out each job to one worker at a time. Its methods raise `ServiceUnavailable` if Redis fails."""

    def __init__(self, server: RedisServer, name: str, lease_seconds: float) -> None:
        self._server = server
        self._name = name
        self._lease_seconds = lease_seconds
        self._client: Redis | None = None

    def connect(self) -> None:
        """Reach the server, and create the stream and its consumer group if they are missing."""
        self._run_script("")

    def close(self) -> None:
        """Leave the server. The jobs stay on it."""
        if self._client:
            self._server.leave(self._client)
            self._client = None

    def add(self, step_ids: Sequence[str]) -> None:
        """Queue a job for each of these steps, except for those that are queued already or are dead letters."""
        self._run_script(_ADD, *step_ids)

    def withdraw(self, step_ids: Sequence[str]) -> None:
        """Take these steps' jobs off the queue, whether or not a worker holds them."""
        self._run_script(_WITHDRAW, *step_ids)

    def retry_dead(self) -> int:
        """Put every dead letter back on the queue as a new job, and return how many there were."""
        return self._run_script(_RETRY_DEAD)

    def take(self, worker: str) -> Lease | None:
        """Lease the worker a job whose lease has run out, or else the oldest new one. Return None if there is none."""
        self._mark_alive(worker)
        job = self._run_script(_TAKE, worker, round(self._lease_seconds * 1000))
        if job is None:
            return None
        step_id, entry_id, deliveries, error = job
        return Lease(worker, step_id, entry_id, deliveries, _parse_error(error) if error else None)

    def renew(self, lease: Lease) -> bool:
        """Start the lease's term again. Return false if the job is no longer this worker's."""
        self._mark_alive(lease.worker)
        return bool(self._run_script(_RENEW, lease.worker, lease.entry_id))

    def finish(self, lease: Lease, seconds: float | None) -> None:
        """Remove a job whose work is done, whoever holds it now. `seconds` is None if there was no work to time."""
        if seconds is None:
            self._run_script(_FINISH, lease.step_id, lease.entry_id)
        else:
            self._run_script(_FINISH, lease.step_id, lease.entry_id, seconds)

    def fail(self, lease: Lease, error: ErrorJson) -> None:
        """Give back a job that failed, so that it is tried again. This delivery counts against it."""
        self._run_script(_RELEASE, lease.worker, lease.entry_id, lease.step_id, lease.deliveries, json.dumps(error))

    def release(self, lease: Lease) -> None:
        """Give back a job that was not at fault. This delivery doesn't count against it."""
        self._run_script(_RELEASE, lease.worker, lease.entry_id, lease.step_id, lease.deliveries - 1)

    def dead_letter(self, lease: Lease, error: ErrorJson) -> None:
        """Take a job off the queue as a dead letter, which stays with its error until `retry_dead`."""
        self._run_script(_DEAD_LETTER, lease.worker, lease.entry_id, lease.step_id, json.dumps(error))

    def unregister(self, worker: str) -> None:
        """Stop counting this worker among the live ones."""
        with self._redis() as redis:
            redis.zrem(self._key("workers"), worker)

    def snapshot(self) -> Snapshot:
        """Read the queue's depth, workers, rate and dead letters in one transaction."""
        self.connect()
        with self._redis() as redis:
            reads = redis.pipeline()
            reads.xlen(self._key("jobs"))
            reads.xpending_range(self._key("jobs"), _CONSUMER_GROUP, "-", "+", 10**6)
            reads.hgetall(self._key("entries"))
            reads.hgetall(self._key("dead"))
            reads.lrange(self._key("seconds"), 0, -1)
            reads.zrangebyscore(self._key("workers"), _server_time(redis) - self._lease_seconds, "+inf")
            depth, delivered, entry_by_step, dead_letters, recent_seconds, live_workers = reads.execute()

        step_by_entry = {entry_id: step_id for step_id, entry_id in entry_by_step.items()}
        leased = [job for job in delivered if job["time_since_delivered"] < self._lease_seconds * 1000]
        step_by_worker = {job["consumer"]: step_by_entry.get(job["message_id"]) for job in leased}

        jobs_per_second = None
        if live_workers and recent_seconds:
            jobs_per_second = len(live_workers) / statistics.fmean(map(float, recent_seconds))

        return Snapshot(
            waiting=depth - len(leased),
            running=len(leased),
            workers={worker: step_by_worker.get(worker) for worker in sorted(live_workers)},
            jobs_per_second=jobs_per_second,
            dead={step_id: _parse_error(error) for step_id, error in sorted(dead_letters.items())},
        )

    def _mark_alive(self, worker: str) -> None:
        """Record that the worker was heard from now, and forget those that have been silent for a whole lease."""
        with self._redis() as redis:
            now = _server_time(redis)
            redis.zadd(self._key("workers"), {worker: now})
            redis.zremrangebyscore(self._key("workers"), "-inf", now - self._lease_seconds)

    def _run_script(self, script: str, *arguments: str | float) -> Any:
        keys = [self._key(part) for part in _SCRIPT_KEYS]
        with self._redis() as redis:
            return redis.register_script(_PRELUDE + script)(keys, arguments)

    def _key(self, part: str) -> str:
        # In a Redis Cluster, the braces keep a queue's keys on one node, as a script needs them to be.
        return f"craftline:{{{self._name}}}:{part}"

    @contextmanager
    def _redis(self) -> Iterator[Any]:
        """Yield a connected client, and turn Redis's errors in the block into `ServiceUnavailable`."""
        if self._client is None:
            self._client = self._server.connect()
        client = self._client
        try:
            yield client
        except RedisError as error:
            self._client = None  # a private server may come back at another address
            client.close()
            raise ServiceUnavailable(f"Redis failed ({one_line(error)}).", field="execution.queue.url") from None


def _server_time(redis: Any) -> float:
    """Return the time by the server's clock, which is the one that all workers share."""
    seconds, microseconds = redis.time()
    return seconds + microseconds / 1e6


def _parse_error(text: str) -> ErrorJson:
    """Read a stored error. Text that is not a JSON object is taken as its message."""
    try:
        error = json.loads(text)
    except ValueError:
        return {"message": text}
    return error if isinstance(error, dict) else {"message": text}


class ExternalRedis:
    """An `ExternalRedis` is a server that the user runs, at `url`."""

    def __init__(self, url: str) -> None:
        self._url = url

    def connect(self) -> Redis:
        """Return a client that the server has just answered. The password comes from `PASSWORD_VARIABLE`."""
        try:
            client = Redis.from_url(self._url, password=os.environ.get(PASSWORD_VARIABLE) or None, **_CLIENT_OPTIONS)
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
        """Close the client. The server goes on."""
        client.close()


class NotStarted(ServiceUnavailable):
    """The private Redis is not running, and this process may only join it."""


class PrivateRedis:
    """A `PrivateRedis` is started by whoever needs it first, and stopped by the last to leave.

    Its data, log and address stay in `folder`. With no `host` to listen on, it is only joined and never started.
    Workers do that, since a server started in a worker's SLURM job would end with that job.
    """

    def __init__(self, folder: Path, host: str | None) -> None:
        self._folder = folder
        self._host = host
        self._client_name = uuid.uuid4().hex
        self._address = Record(folder / "address.json")  # its host, port, password and process
        self._lock = FileLock(folder / "lock")

    def connect(self) -> Redis:
        """Return a client that the server has just answered, after starting the server if need be."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._lock:
            address = self._address.read()
            if not address or has_died(address["process"]):
                if self._host is None:
                    raise NotStarted("No run has started the queue.")
                return self._start(self._host)

            try:
                return self._connect_to(address["host"], address["port"], address["password"])
            except RedisError as error:
                raise ServiceUnavailable(
                    f"The private Redis can't be reached ({one_line(error)}). Set execution.queue.listen_on to an "
                    f"address that this machine can reach. If the server is gone, delete {self._address.path}.",
                    field="execution.queue.listen_on",
                ) from None

    def leave(self, client: Redis) -> None:
        """Close the client, and shut the server down if nobody else is connected to it."""
        with self._lock, suppress(RedisError):
            connections: Any = client.client_list()
            if all(connection["name"] == self._client_name for connection in connections):
                self._address.path.unlink(missing_ok=True)
                client.shutdown()
            client.close()

    def _connect_to(self, ip: str, port: int, password: str) -> Redis:
        client = Redis(ip, port, password=password, client_name=self._client_name, **_CLIENT_OPTIONS)
        client.ping()
        return client

    def _start(self, host: str) -> Redis:
        """Start the server on a free port with a new password, record its address, and wait for it to answer."""
        program = shutil.which("redis-server")
        if program is None:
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
        write_record(self._address.path, address, is_secret=True)

        deadline = time.monotonic() + _SECONDS_TO_START
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(RedisError):
                return self._connect_to(ip, port, password)
            time.sleep(0.02)
        server.kill()
        raise ServiceUnavailable(
            f"redis-server did not start. See {log}. Deleting {self._folder} empties the queue.", file=log
        )


def _free_address(host: str) -> tuple[str, int]:
    """Return the host's IP address, and a port on it that nothing listens on."""
    try:
        with socket.create_server((host, 0)) as probe:
            return probe.getsockname()
    except (OSError, UnicodeError) as error:
        raise BadInput(
            f"Redis can't listen on {host} ({error}). Set execution.queue.listen_on to an address of this machine.",
            field="execution.queue.listen_on",
        ) from error
