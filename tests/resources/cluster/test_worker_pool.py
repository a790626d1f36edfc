import os
import signal
import time
from contextlib import closing

import pytest

from resources.cluster.worker_pool import ATTEMPTS, Requester, WorkerPool, connect_to_pool, serve_pool
from resources.runtime.processes import this_process
from tests.helpers import eventually

FIRST, SECOND = (Requester(name, this_process()) for name in ("first", "second"))
TWO_WORKERS = [{"MARK": "a"}, {"MARK": "b"}]


@pytest.fixture
def pool():
    with closing(WorkerPool()) as made:
        yield made


def collect(pool, requester, count):
    found = []
    eventually(lambda: found.extend(pool.collect(requester)) or len(found) >= count, 60)
    return found


def test_workers_live_on_with_their_own_variables_and_shared_work_is_done_once(pool):
    def work(_):
        time.sleep(0.3)
        return os.getpid(), os.environ["MARK"]

    for key in "123456":
        pool.submit(FIRST, key, key, work, (0,), TWO_WORKERS)
    pool.submit(SECOND, "6", "6", work, (0,), TWO_WORKERS)
    first, [second] = collect(pool, FIRST, 6), collect(pool, SECOND, 1)
    assert sorted(mark for _, mark in {done.value for done in first}) == ["a", "b"]
    assert [
        done._replace(is_first_requester=False) for done in first if done.key == "6" and done.is_first_requester
    ] == [second]


def test_a_run_that_joins_a_busy_pool_gets_its_own_variables_and_no_more_workers_than_it_has_room_for(pool):
    def work(_):
        time.sleep(0.2)
        return os.getpid(), os.environ["MARK"]

    for key in "123":
        pool.submit(FIRST, key, key, work, (0,), TWO_WORKERS)
    for key in "456":
        pool.submit(SECOND, key, key, work, (1,), [{"MARK": "gpu"}])
    assert {done.value[1] for done in collect(pool, FIRST, 3)} == {"a", "b"}
    [(_, mark)] = {done.value for done in collect(pool, SECOND, 3)}
    assert mark == "gpu"


def test_work_that_kills_every_worker_fails_alone(pool, tmp_path):
    def deadly(_):
        (tmp_path / str(os.getpid())).touch()
        os.kill(os.getpid(), signal.SIGKILL)

    pool.submit(FIRST, "deadly", "deadly", deadly, (0,), TWO_WORKERS)
    [failed] = collect(pool, FIRST, 1)
    assert "Check the machine's memory" in failed.problem
    assert len(list(tmp_path.iterdir())) == ATTEMPTS
    pool.submit(FIRST, "harmless", "harmless", lambda _: 7, (0,), TWO_WORKERS)
    assert collect(pool, FIRST, 1)[0].value == 7


@pytest.mark.parametrize("has_died", [False, True])
def test_work_that_nobody_waits_for_is_asked_to_stop(pool, tmp_path, monkeypatch, has_died):
    def work(should_stop):
        (tmp_path / "began").touch()
        while not should_stop():
            time.sleep(0.02)
        (tmp_path / "saved").touch()

    pool.submit(FIRST, "long", "long", work, (0,), TWO_WORKERS)
    eventually((tmp_path / "began").exists, 60)
    if has_died:
        monkeypatch.setattr("resources.cluster.worker_pool.has_died", lambda _: True)
    else:
        connect_to_pool(serve_pool(pool)).withdraw(FIRST)
    eventually((tmp_path / "saved").exists, 4)


def test_a_worker_that_cannot_start_fails_its_task_and_not_the_pool(pool, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("resources.cluster.worker_pool.WorkerProcess", lambda _: os.close(-1))
        pool.submit(FIRST, "first", "first", lambda _: 1, (0,), TWO_WORKERS)
        assert "No worker could be started" in collect(pool, FIRST, 1)[0].problem
    pool.submit(FIRST, "second", "second", lambda _: 2, (0,), TWO_WORKERS)
    assert collect(pool, FIRST, 1)[0].value == 2
