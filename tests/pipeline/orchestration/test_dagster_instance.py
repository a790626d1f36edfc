import socket
import subprocess

import dagster as dg

from pipeline.orchestration.dagster_instance import PROCESS_TAG, close_abandoned_runs


def dead_process():
    with subprocess.Popen(["true"]) as process:
        return {PROCESS_TAG: f"{process.pid}@{socket.gethostname()}"}


def test_a_reexecution_is_not_taken_for_dead_by_the_process_of_the_run_that_it_repeats():
    with dg.DagsterInstance.ephemeral() as instance:
        first = instance.add_run(dg.DagsterRun("job", tags=dead_process(), status=dg.DagsterRunStatus.FAILURE))
        again = instance.add_run(
            dg.DagsterRun("job", tags=first.tags, root_run_id=first.run_id, parent_run_id=first.run_id)
        )
        assert not close_abandoned_runs(instance)
        instance.add_run_tags(again.run_id, dead_process())
        assert close_abandoned_runs(instance)
        assert instance.get_run_by_id(again.run_id).is_failure
