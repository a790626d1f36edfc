import re
import socket
import time

import dagster as dg
import pytest

from benchmarks.ui import link_to, query_dagster, running_ui
from pipeline.definitions import build_definitions
from pipeline.orchestration.dagster_instance import open_instance
from resources.home.layout import Home
from tests.helpers import ONE_POLICY, eventually
from tests.pipeline.browser import open_page
from tests.pipeline.orchestration.dagster_ui import Run, assets

TICKS = """{ repositoriesOrError { ... on RepositoryConnection { nodes { schedules { scheduleState {
    ticks { status skipReason runs { id status } } } } } } } }"""


@pytest.fixture
def template(study):
    path = study.folder / "prompt.jinja"
    path.write_text("Before: {{ scene }}")
    study.edit({"dataset.shards": 3, "labeller.template": path.name})
    return path


@pytest.fixture
def daemon(study, template):
    study.edit({"schedule": {"cron": "0 2 * * *", "timezone": "Asia/Tokyo", "sensor": True}})
    with open_instance(Home(study.home)) as instance:
        yield ByHand(build_definitions(str(study.file), Home(study.home)), instance)


class ByHand:
    """Ticks when told to. The definitions are built once, as the real daemon's are."""

    def __init__(self, definitions, instance):
        self.instance, self._repository, self._cursor = instance, definitions.get_repository_def(), None
        self.job, self.schedule = self._repository.get_job("run_study"), self._repository.get_schedule_def("relabel")

    def tick(self):
        context = dg.build_schedule_context(self.instance, repository_def=self._repository)
        return self._request_or_reason(self.schedule.evaluate_tick(context))

    def look(self):
        context = dg.build_sensor_context(self.instance, self._cursor, repository_def=self._repository)
        decision = self._repository.get_sensor_def("label_new_shards").evaluate_tick(context)
        self._cursor = decision.cursor
        return self._request_or_reason(decision)

    def run(self, request):
        """The names of what was built."""
        result = self.job.execute_in_process(request.run_config, self.instance, tags=request.tags)
        events = [event.materialization for event in result.get_asset_materialization_events()]
        return {(e.asset_key.path[-1], e.partition) for e in events if e.metadata["state"].value == "built"}

    def _request_or_reason(self, decision):
        return decision.run_requests[0] if decision.run_requests else decision.skip_message


def labelling(*shards):
    return {(asset, str(shard)) for asset in ("prompts", "hidden_states") for shard in shards}


@pytest.mark.slow
def test_a_tick_labels_exactly_what_an_edit_or_a_new_shard_calls_for(study, template, daemon):
    assert (daemon.schedule.cron_schedule, daemon.schedule.execution_timezone) == ("0 2 * * *", "Asia/Tokyo")
    study.build(until="hidden_states")
    assert daemon.tick() == "The labels of all 3 shards are fresh."

    study.edit({"dataset.shards": 4})
    assert daemon.run(daemon.tick()) == labelling(3) | {("trajectories", "3")}

    template.write_text("After: {{ scene }}")
    study.build("dataset.shards=1", until="hidden_states")
    request = daemon.tick()
    assert request.tags["craftline/shards"] == "1-3"
    assert "labeller.template" in request.tags["craftline/reason"]
    assert daemon.run(request) == labelling(1, 2, 3)
    assert "are fresh" in daemon.tick()


@pytest.mark.slow
def test_a_tick_goes_on_to_retrain_and_evaluate_if_asked(study, daemon):
    study.edit({"schedule.until": "report", "awr": {"arms": ["real"], "seeds": [0]}})
    study.build(*ONE_POLICY, until="hidden_states")
    assert {("awr_policy", "real/0"), ("evaluation", "real/0"), ("report", None)} <= daemon.run(daemon.tick())
    assert "so is all up to report" in daemon.tick()


@pytest.mark.slow
def test_nothing_starts_while_a_run_is_unfinished_and_a_killed_run_does_not_count(study, daemon):
    study.build(until="trajectories")
    run = daemon.instance.create_run_for_job(daemon.job, status=dg.DagsterRunStatus.STARTED, tags=daemon.job.tags)
    assert daemon.tick() == daemon.look() == f"Run {run.run_id[:8]} of study has not finished."
    daemon.instance.add_run_tags(run.run_id, {"craftline/process": f"{2**22 + 1}@{socket.gethostname()}"})
    assert daemon.look().tags["craftline/shards"] == "0-2"


@pytest.mark.slow
def test_the_sensor_labels_shards_as_they_arrive_and_ignores_edits(study, template, daemon):
    study.build("dataset.shards=2", until="trajectories")
    assert daemon.run(daemon.look()) == labelling(0, 1)
    assert daemon.look() == "No new shard has arrived."
    study.build(until="trajectories")
    assert daemon.run(daemon.look()) == labelling(2)
    template.write_text("After: {{ scene }}")
    assert daemon.look() == "No new shard has arrived."


@pytest.mark.slow
def test_the_controls_labels_are_scheduled_with_the_models(study, daemon):
    study.edit({"awr.arms": "auto"})
    study.build("dataset.shards=1", until="hidden_states")
    assert daemon.run(daemon.look()) == {("lexical_states", "0")}
    assert {shard for asset, shard in daemon.run(daemon.tick()) if asset == "lexical_states"} == {"1", "2"}


def test_a_mistake_in_the_file_fails_the_tick_with_its_message(study, daemon):
    study.edit({"labeller.evry": 2})
    with pytest.raises(Exception, match="Did you mean"):
        daemon.tick()


@pytest.mark.slow
def test_under_the_real_daemon_a_tick_after_an_edit_relabels_and_the_next_skips(study, template):
    study.build(until="hidden_states")
    with running_ui(study.file, study.home, cwd=study.folder) as addresses:
        template.write_text("After: {{ scene }}")
        study.build("dataset.shards=1", until="hidden_states")
        study.edit({"schedule.cron": "* * * * *"})

        def ticks_once_all_is_fresh():
            time.sleep(2)
            repositories = query_dagster(addresses["dagster"], TICKS).get("nodes", [])
            ticks = [t for r in repositories for schedule in r["schedules"] for t in schedule["scheduleState"]["ticks"]]
            return ticks and "are fresh" in (ticks[0]["skipReason"] or "") and ticks

        *skipped, first = eventually(ticks_once_all_is_fresh, seconds=420)
    assert [run["status"] for run in first["runs"]] == ["SUCCESS"]
    assert {tick["status"] for tick in skipped} == {"SKIPPED"}
    states = {event.partition: event.metadata["state"].value for event in study.materialisations("hidden_states")}
    assert states == {"0": "reused", "1": "built", "2": "built"}


@pytest.mark.slow
@pytest.mark.needs("chromium")
def test_on_slurm_a_failed_job_is_a_failed_step_and_terminating_a_run_cancels_its_job(cluster, study, gate):
    study.build(until="prompts")
    with running_ui(study.file, study.home, cwd=study.folder) as addresses, open_page() as page:
        with gate.broken():
            run = Run.of_job(
                addresses["dagster"], assets=["hidden_stats"], overrides=["execution.slurm.partitions_per_job=2"]
            )
            assert run.ending() == "FAILURE"
        assert run.steps("FAILURE") == {"build_hidden_states"}
        assert "build_hidden_stats" not in run.steps("SUCCESS")
        failure = r"hidden_states\[1\] failed: RuntimeError: the model fell over, in \S+toys\.py, line \d+\. Log: "
        assert re.search(failure, run.text())
        assert assets(addresses["dagster"])["hidden_states"]["partitionStats"]["numFailed"] == 2

        study.edit({"seed": 1})
        (study.folder / "set up.sh").write_text("echo loading modules; sleep 600")
        page.goto(link_to(addresses["dagster"], "/assets/study/ppo_policy"))
        page.get_by_role("button", name=re.compile("Materialize$")).click()
        page.get_by_role("link", name="View", exact=True).click()
        page.get_by_text("loading modules").wait_for(timeout=180_000)
        assert len(cluster.live()) == 1
        page.get_by_role("button", name="Terminate").click()
        page.get_by_role("button", name="Terminate 1 run").click()
        eventually(lambda: not cluster.live(), seconds=60)
