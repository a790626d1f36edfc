import dagster as dg
import pytest
from dagster._core.execution.backfill import BulkActionStatus, PartitionBackfill
from dagster._core.test_utils import create_run_for_test

from pipeline.orchestration import backfill_ticks
from pipeline.orchestration.backfill_ticks import BackfillTicks
from pipeline.orchestration.backfills import BACKFILL_TAG


class Daemon:
    def __init__(self, instance):
        self.instance = instance
        self.ticks = BackfillTicks(instance)
        self.refreshes = 0

    def refresh(self):
        self.refreshes += 1

    def looks(self, count):
        return [self.ticks.is_due(self.refresh) for _ in range(count)]

    def add_backfill(self, name):
        backfill = PartitionBackfill(
            name, BulkActionStatus.REQUESTED, from_failure=False, tags={}, backfill_timestamp=0.0
        )
        self.instance.add_backfill(backfill)
        return backfill

    def start_run(self, backfill):
        tags = {BACKFILL_TAG: backfill.backfill_id}
        return create_run_for_test(self.instance, tags=tags, status=dg.DagsterRunStatus.STARTED)


@pytest.fixture
def daemon():
    with dg.DagsterInstance.ephemeral() as instance:
        yield Daemon(instance)


def test_a_backfill_ticks_until_it_has_a_run_and_then_once_for_each_run_that_ends(daemon):
    assert daemon.looks(1) == [False]
    backfill = daemon.add_backfill("first")
    assert daemon.looks(2) == [True, True]

    short_run = daemon.start_run(backfill)
    long_run = daemon.start_run(backfill)
    assert daemon.looks(2) == [False, False]
    daemon.instance.report_run_failed(short_run)
    assert daemon.looks(2) == [True, False]
    daemon.instance.report_run_failed(long_run)
    assert daemon.looks(2) == [True, True]

    daemon.instance.update_backfill(backfill.with_status(BulkActionStatus.COMPLETED_FAILED))
    assert daemon.looks(1) == [False]


def test_each_new_backfill_gets_the_newest_definitions_and_need_not_wait_for_another(daemon):
    daemon.start_run(daemon.add_backfill("first"))
    assert daemon.looks(2) == [True, False]
    assert daemon.refreshes == 1

    daemon.add_backfill("second")
    assert daemon.looks(2) == [True, True]
    assert daemon.refreshes == 2


def test_a_cancelled_backfill_ticks_while_its_run_is_still_going(daemon):
    backfill = daemon.add_backfill("first")
    daemon.start_run(backfill)
    assert daemon.looks(2) == [True, False]

    daemon.instance.update_backfill(backfill.with_status(BulkActionStatus.CANCELING))
    assert daemon.looks(2) == [True, True]


def test_a_long_run_does_not_hold_up_what_its_finished_partitions_allow(daemon, monkeypatch):
    daemon.start_run(daemon.add_backfill("first"))
    assert daemon.looks(2) == [True, False]

    monkeypatch.setattr(backfill_ticks, "MOST_SECONDS_BETWEEN_TICKS", 0)
    assert daemon.looks(1) == [True]
