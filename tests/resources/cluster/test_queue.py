import json
import stat
import time

import psutil
import pytest
from redis import AuthenticationError, Redis

from resources.cluster.outage import Outage, ServiceUnavailable
from resources.cluster.queue import ExternalRedis, NotStarted, PrivateRedis, Queue
from resources.runtime.processes import has_died
from tests.helpers import eventually

LEASE = 1


@pytest.fixture
def queue(own_redis):
    return Queue(ExternalRedis(own_redis.url), "test", LEASE)


def test_jobs_go_out_in_order_and_adding_one_twice_queues_it_once(queue):
    queue.add(["a", "b"])
    first = queue.take("one")
    queue.add(["a", "b"])
    assert (first.step_id, queue.take("two").step_id, queue.take("three")) == ("a", "b", None)
    assert queue.snapshot().workers == {"one": "a", "two": "b", "three": None}


def test_a_renewed_lease_outlasts_its_term_and_a_silent_one_goes_to_another_worker(queue):
    queue.add(["a"])
    lease, started = queue.take("one"), time.monotonic()
    while time.monotonic() - started < 1.5 * LEASE:
        assert queue.renew(lease)
        assert queue.take("two") is None
    taken = eventually(lambda: queue.take("two"))
    assert (taken.step_id, taken.deliveries) == ("a", 2)


def test_a_worker_that_wakes_after_its_lease_can_neither_renew_nor_fail_nor_bury_the_job(queue):
    queue.add(["a"])
    stale, current = queue.take("one"), eventually(lambda: queue.take("two"))
    assert not queue.renew(stale)
    queue.fail(stale, {"message": "late"})
    queue.dead_letter(stale, {"message": "late"})
    assert queue.renew(current)
    assert queue.snapshot().dead == {}


def test_a_failure_counts_as_a_delivery_and_giving_back_does_not(queue):
    queue.add(["a"])
    queue.release(queue.take("one"))
    queue.fail(queue.take("one"), {"message": "it broke"})
    lease = queue.take("one")
    assert (lease.deliveries, lease.last_error) == (2, {"message": "it broke"})


def test_a_dead_letter_stays_dead_until_it_is_retried_afresh(queue):
    queue.add(["a"])
    queue.dead_letter(queue.take("one"), {"message": "it broke"})
    queue.add(["a"])
    assert (queue.take("one"), queue.snapshot().dead) == (None, {"a": {"message": "it broke"}})
    assert queue.retry_dead() == 1
    assert (queue.take("one").deliveries, queue.snapshot().dead) == (1, {})


def test_the_time_left_follows_from_the_depth_the_workers_and_the_recent_jobs(own_redis):
    queue = Queue(ExternalRedis(own_redis.url), "test", lease_seconds=60)
    queue.add(list("abcdefgh"))
    assert queue.snapshot().seconds_left is None
    queue.finish(queue.take("one"), seconds=10)
    queue.finish(queue.take("two"), seconds=30)
    queue.take("one")
    now = queue.snapshot()
    assert (now.waiting, now.running, now.seconds_left) == (5, 1, pytest.approx(6 * 20 / 2))


def test_a_job_finished_across_an_empty_restart_is_not_handed_out_again(queue, own_redis):
    queue.add(["a"])
    lease = queue.take("one")
    own_redis.kill()
    with pytest.raises(ServiceUnavailable):
        queue.add(["a"])
    own_redis.start()
    queue.add(["a"])
    queue.finish(lease, seconds=1)
    assert queue.take("two") is None


def test_an_outage_is_ridden_out_only_for_so_long():
    def fail_during(outage):
        with outage.tolerated():
            raise ServiceUnavailable("Away.")

    outage = Outage(max_seconds=0.05)
    fail_during(outage)
    time.sleep(0.06)
    with pytest.raises(ServiceUnavailable):
        fail_during(outage)


def test_a_private_server_has_a_hidden_password_keeps_its_jobs_and_stops_with_its_last_user(own_redis, tmp_path):
    folder = tmp_path / "a 'queue"
    with pytest.raises(NotStarted):
        Queue(PrivateRedis(folder, None), "test", LEASE).connect()
    starter, joiner = (Queue(PrivateRedis(folder, host), "test", LEASE) for host in ("127.0.0.1", None))
    starter.add(["a"])
    try:
        joiner.connect()
        address = json.loads((folder / "address.json").read_text())
        assert stat.S_IMODE((folder / "address.json").stat().st_mode) == 0o600
        with pytest.raises(AuthenticationError):
            Redis(address["host"], address["port"], protocol=2).ping()
        command = psutil.Process(int(address["process"].partition("@")[0])).cmdline()
        assert address["password"] not in " ".join(command) + (folder / "log").read_text()
        starter.close()
        assert joiner.snapshot().waiting == 1
    finally:
        starter.close()
        joiner.close()
    eventually(lambda: has_died(address["process"]))
    assert starter.snapshot().waiting == 1
    starter.close()
