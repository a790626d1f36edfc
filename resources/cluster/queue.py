"""A queue of tickets on a Redis stream. An entry that is pending in the consumer group is a lease.

Redis doesn't check who owns an entry, so each step that depends on the owner is one script that does.
"""

import json
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from redis import Redis, RedisError

from resources.cluster.outage import ServiceUnavailable
from resources.cluster.redis_servers import RedisServer
from resources.errors import one_line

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
