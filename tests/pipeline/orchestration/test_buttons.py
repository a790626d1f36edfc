"""The UI's main buttons, on one `craftline ui` with two workers. Each test leaves everything built for the next."""

import json
import re
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import quote, urlsplit

import pytest
import requests
from mlflow import MlflowClient
from playwright.sync_api import expect

from benchmarks.ui import launch_backfill, link_to, query_dagster, running_ui, wait_for_backfill
from pipeline import load_experiment, materialize, status
from resources.home.layout import Home
from resources.tracking.reported import Reported
from tests.helpers import TOYS, eventually
from tests.pipeline.browser import open_page
from tests.pipeline.commands.guards import assert_guarded
from tests.pipeline.commands.mlflow_pages import assert_opens_on_the_runs
from tests.pipeline.executors.studies import Gate, Study
from tests.pipeline.orchestration.dagster_ui import (
    Run,
    assets,
    green_assets,
    red_assets,
    run_shown_after,
    states_of_checks,
    unsynced_partitions,
    wipe,
)

pytestmark = pytest.mark.slow
BACKFILLS = "{ partitionBackfillsOrError { ... on PartitionBackfills { results { id } } } }"
FAULTY_LABELLERS = """
import numpy as np
from resources.models.labeller import Labels

class Raises:
    def __init__(self, config):
        self.width = config.width

    def label(self, prompts):
        raise RuntimeError("the model fell over")

class Zeros(Raises):
    def label(self, prompts):
        return Labels(np.zeros((len(prompts), self.width)))
"""


class Ui:
    def __init__(self, study, gate):
        self.study, self.gate, self._running = study, gate, ExitStack()

    def start(self):
        started = running_ui(self.study.file, self.study.home, "--set=seed=3", "--workers=2", cwd=self.study.folder)
        self.links = self._running.enter_context(started)
        self.link = self.links["dagster"]

    def stop(self):
        self._running.close()

    @property
    def experiment(self):
        return load_experiment(self.study.file, ["seed=3"])

    def named(self, *states):
        """As Dagster names them: it has no partition for the one video."""
        found = status(self.experiment, self.study.home).assets
        return {state.name.replace("video[ppo/0]", "video") for state in found if state.state in states}

    def build_all(self):
        if self.named("missing", "stale"):
            assert Run.of_job(self.link).ending() == "SUCCESS"

    @contextmanager
    def labelling_with(self, backend):
        self.study.edit({"labeller.backend": backend})
        try:
            yield
        finally:
            self.study.edit({"labeller.backend": "mine:HashLabeller"})

    def backfills(self):
        return {backfill["id"] for backfill in query_dagster(self.link, BACKFILLS)["results"]}

    def runs_of(self, backfill, ending="COMPLETED_SUCCESS"):
        finished = wait_for_backfill(self.link, backfill, seconds=240)
        runs = [Run(self.link, run["id"]) for run in finished["runs"]]
        assert finished["status"] == ending, [run.text() for run in runs]
        return runs

    def launch_from_dialog(self, page):
        before = self.backfills()
        page.get_by_role("button", name="Launch backfill").click()
        [backfill] = eventually(lambda: self.backfills() - before)
        return self.runs_of(backfill)

    def mlflow_runs(self, fingerprint):
        client = MlflowClient(Home(self.study.home).tracking_uri)
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        return client.search_runs(experiments, f"tags.`craftline.fingerprint` = '{fingerprint}'")


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ui")
    with Study(folder) as study, pytest.MonkeyPatch.context() as patch:
        study.home = folder / "my %20home?"
        (study.folder / "pipeline.py").write_text("raise SystemExit('a script of the user')")
        (study.folder / "prompt.jinja").write_text("Before: {{ scene }}")
        study.edit({"awr": {"arms": ["baseline", "real"], "seeds": [0]}, "evaluation.video": "ppo/0"})
        (study.folder / "mine.py").write_text(TOYS.read_text())  # the game and the labeller, in one file
        (study.folder / "faulty.py").write_text(FAULTY_LABELLERS)
        study.edit({"env.name": "mine:Signs", "labeller.backend": "mine:HashLabeller"})
        study.edit({"labeller.template": "prompt.jinja"})
        patch.setenv("TOY_GATE", str(folder / "gate"))
        made = Ui(study, Gate(folder / "gate"))
        made.start()
        yield made
        made.stop()


@pytest.fixture(scope="module")
def page():
    with open_page() as opened:
        yield opened


def materialised(runs, *states):
    return sorted(name for run in runs for name in run.materialised(*states))


@pytest.mark.needs("chromium")
def test_materialize_all_reports_each_partition_once_and_leaves_nothing_for_the_command_line(ui, page):
    assert page.goto(ui.link.partition("/?")[0]).status == 403
    page.goto(link_to(ui.link, "/asset-groups"))
    assert "token" not in page.url
    page.get_by_role("button", name="Materialize all").click()
    runs = ui.launch_from_dialog(page)
    assert materialised(runs, "built", "reused") == sorted(ui.named("fresh", "stale", "missing"))
    assert len(runs) <= 12  # as against one for each of the 20 partitions
    assert {state.state for state in materialize(ui.experiment, ui.study.home).assets} == {"reused"}
    eventually(lambda: {node["staleStatus"] for node in assets(ui.link).values()} == {"FRESH"}, 20)


@pytest.mark.needs("chromium")
def test_a_labeller_that_always_raises_stops_a_backfill_at_once_and_only_its_asset_is_red_until_a_good_run(ui, page):
    ui.build_all()
    with ui.labelling_with("faulty:Raises"):
        [run] = ui.runs_of(launch_backfill(ui.link), "COMPLETED_FAILED")
    assert run.steps("FAILURE") == {"study__ppo_policy"}
    assert "fails on a first prompt (RuntimeError: the model fell over" in run.text()
    assert not run.materialised("built", "reused")

    every_asset = set(assets(ui.link))
    page.goto(link_to(ui.link, "/asset-groups"))
    eventually(lambda: red_assets(page) | green_assets(page) == every_asset, 60)
    assert red_assets(page) == {"hidden_states"}

    assert Run.of_job(ui.link).ending() == "SUCCESS"
    eventually(lambda: green_assets(page) == every_asset, 60)


@pytest.mark.needs("chromium")
def test_a_labeller_that_gives_zeros_fails_only_the_check_for_that(ui, page):
    ui.build_all()
    with ui.labelling_with("faulty:Zeros"):
        ui.runs_of(launch_backfill(ui.link, assets=["hidden_states"]), "COMPLETED_FAILED")
    page.goto(link_to(ui.link, "/assets/study/hidden_states") + "&view=checks")
    page.get_by_text(re.compile(r"^(no_label_is_zero)+Failed$")).click()
    expect(page.get_by_text("Failed on 0-1. The labeller gave a label of all zeros")).to_be_visible()
    for check in ("labels_differ", "rows_line_up", "values_are_finite"):
        expect(page.get_by_text(re.compile(rf"^({check})+Not evaluated$"))).to_be_visible()


@pytest.mark.needs("chromium")
def test_a_wiped_asset_is_shown_again_after_the_job_or_after_the_command_line(ui, page):
    ui.build_all()
    page.goto(link_to(ui.link, "/assets/study/ppo_policy"))
    page.get_by_role("button", name="Materialize").first.locator("xpath=following::button[1]").click()
    page.get_by_role("menuitem", name="Wipe materializations").click()
    page.get_by_role("button", name="Wipe", exact=True).click()
    eventually(lambda: not ui.study.materialisations("ppo_policy"), 60)
    run = Run.of_job(ui.link)
    assert run.ending() == "SUCCESS"
    assert "ppo_policy" in run.materialised("reused")

    wipe(ui.link, "returns")
    eventually(lambda: "returns[1]" not in Reported(Home(ui.study.home), "study").names_in_dagster, 20)
    materialize(ui.experiment, ui.study.home)
    page.goto(link_to(ui.link, "/asset-groups"))
    every_asset = set(assets(ui.link))
    eventually(lambda: green_assets(page) == every_asset, 60)


@pytest.mark.needs("chromium")
def test_after_an_edit_the_graph_says_why_and_materialize_unsynced_builds_what_status_lists(ui, page):
    ui.build_all()
    ui.study.edit({"awr.beta": 5})
    stale = ui.named("stale")
    assert len(stale) == 2 + 2 + 1
    eventually(lambda: unsynced_partitions(ui.link) == stale, 20)
    reason = "awr.beta changed from auto to 5"
    assert assets(ui.link)["evaluation"]["staleCauses"] == [{"reason": f"[baseline/0 real/0] {reason}"}]

    page.goto(link_to(ui.link, "/asset-groups"))
    page.get_by_role("button", name="Materialize all").locator("xpath=following::button[1]").click()
    page.get_by_text("Materialize unsynced").click()
    page.get_by_role("button", name="Materialize 3 assets").click()
    page.get_by_role("button", name="All", exact=True).click()
    assert materialised(ui.launch_from_dialog(page), "built") == sorted(stale)
    eventually(lambda: not unsynced_partitions(ui.link), 20)


def test_a_build_with_the_launchpads_overrides_is_not_shown_as_the_files_own(ui):
    ui.build_all()
    assert Run.of_job(ui.link, overrides=["returns.gamma=0.5"], assets=["returns"]).ending() == "SUCCESS"
    eventually(lambda: unsynced_partitions(ui.link) == {"returns[0]", "returns[1]"}, 20)
    assert "another build is shown" in assets(ui.link)["returns"]["staleCauses"][0]["reason"]
    assert Run.of_job(ui.link).ending() == "SUCCESS"


def test_after_relabelling_everything_behind_the_labels_is_unsynced(ui):
    ui.build_all()
    (ui.study.folder / "prompt.jinja").write_text("After: {{ scene }}")
    relabelling = Run.of_job(ui.link, assets=["hidden_states"])  # as the schedule asks
    assert relabelling.ending() == "SUCCESS"
    assert relabelling.steps("SUCCESS") == {"prepare", "build_prompts", "build_hidden_states"}
    behind = {"hidden_stats", "probes", "awr_policy[real/0]", "evaluation[real/0]", "report"}
    eventually(lambda: unsynced_partitions(ui.link) == behind, 20)


def test_a_failed_step_is_red_with_its_partitions_and_reexecuting_builds_the_rest(ui):
    ui.build_all()
    ui.study.edit({"labeller.width": 5, "awr.beta": 2})
    with ui.gate.broken():
        run = Run.of_job(ui.link)
        assert run.ending() == "FAILURE"
    assert run.steps("FAILURE") == {"build_hidden_states"}
    assert run.steps("SUCCESS") == {"prepare", "build_awr_policy_baseline", "build_evaluation_baseline"}
    assert re.search(r"hidden_states\[0\] failed: RuntimeError: the model fell over.*in pass_gate", run.text())
    failed = {
        name: node["partitionStats"]["numFailed"] for name, node in assets(ui.link).items() if node["partitionKeys"]
    }
    assert {name: count for name, count in failed.items() if count} == {"hidden_states": 2}

    ui.study.edit({"returns.gamma": 0.9})  # whose op had nothing to do, and so is not re-executed
    left, again = ui.named("stale"), run.again_from_failure()
    assert again.ending() == "SUCCESS"
    assert set(again.materialised("built")) == left
    assert not ui.named("stale", "missing")
    assert assets(ui.link)["hidden_states"]["partitionStats"]["numFailed"] == 0
    assert states_of_checks(ui.link) == {"SUCCEEDED"}


@pytest.mark.needs("chromium")
def test_a_backfill_ends_with_the_settings_template_and_code_that_it_began_with(ui, page):
    ui.build_all()
    ui.study.edit({"labeller.width": 4})
    edited_files = [ui.study.file, ui.study.folder / "prompt.jinja", ui.study.folder / "mine.py"]
    texts_at_start = {file: file.read_text() for file in edited_files}
    prompts_before = ui.gate.prompts().total()

    ui.gate.close()
    backfill = launch_backfill(ui.link, assets=["hidden_states", "hidden_stats", "probes"])
    try:
        eventually(lambda: ui.gate.prompts().total() > prompts_before)
        (ui.study.folder / "prompt.jinja").write_text("During: {{ scene }}")
        (ui.study.folder / "mine.py").write_text("raise SystemExit('half written')")
        ui.study.file.write_text(json.dumps(json.loads(texts_at_start[ui.study.file]) | {"probes": {"enabled": False}}))
        page.goto(link_to(ui.link, f"/runs/b/{backfill}"))
        time.sleep(3)  # in which `craftline ui` reads the file, and must not have Dagster drop the probes
        ui.gate.open()
        runs = ui.runs_of(backfill)
    finally:
        ui.gate.open()
        for file, text in texts_at_start.items():
            file.write_text(text)

    built = {"hidden_states[0]", "hidden_states[1]", "hidden_stats", "probes"}
    assert (len(runs), materialised(runs, "built")) == (2, sorted(built))
    assert built <= ui.named("fresh")
    expect(page.get_by_text(re.compile(r"^Status\s*Succeeded$"))).to_be_visible(timeout=60_000)


@pytest.mark.needs("chromium")
def test_reexecuting_a_backfills_failed_run_after_mending_the_games_own_file_ends_in_the_report(ui, page):
    ui.study.edit({"labeller.width": 3})
    with ui.gate.broken():
        runs = ui.runs_of(launch_backfill(ui.link), "COMPLETED_FAILED")
    [failed] = [run for run in runs if run.steps("FAILURE")]
    assert failed.steps("FAILURE") == {"study__hidden_states"}

    with (ui.study.folder / "mine.py").open("a") as code:
        code.write("# Mended.\n")
    assert not ui.named("fresh")
    page.goto(link_to(ui.link, f"/runs/{failed.id}"))
    page.get_by_role("button", name="Re-execute all").locator("xpath=following::button[1]").click()
    page.get_by_role("menuitem", name="From failure").click()
    again = Run(ui.link, run_shown_after(page, page.get_by_role("button", name="Confirm")))
    assert again.ending() == "SUCCESS", again.text()
    assert "report" in again.materialised("built")
    assert not ui.named("stale", "missing")
    assert states_of_checks(ui.link) == {"SUCCEEDED"}


def test_a_backfill_of_the_whole_graph_for_one_shard_builds_it_and_what_follows(ui):
    ui.build_all()
    ui.study.edit({"dataset.shards": 3, "evaluation.episodes": 5})  # the references are needed too
    eventually(lambda: len(assets(ui.link).get("returns", {}).get("partitionKeys", ())) == 3)
    left = ui.named("stale", "missing")
    runs = ui.runs_of(launch_backfill(ui.link, partitions=["2"]))
    assert materialised(runs, "built") == sorted(left)
    assert not [name for name in materialised(runs, "reused") if re.search(r"\[[01]\]", name)]


@contextmanager
def forwarded(link):
    """The link, on another port that leads to its own, as with `ssh -L`."""

    def pipe(source, sink):
        with suppress(OSError), source:
            while data := source.recv(65_536):
                sink.sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", urlsplit(link).port))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=pipe, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield link.replace(f":{urlsplit(link).port}/", f":{listener.getsockname()[1]}/")


def click_through(page, href):
    with page.expect_popup() as popup:
        page.locator(f"a[href^='{href}']").first.click()
    return popup.value


@pytest.mark.needs("chromium")
def test_the_report_and_the_viewer_open_in_one_click_through_a_forwarded_port(ui, page):
    ui.build_all()
    with forwarded(ui.link) as link:
        page.goto(link_to(link, "/assets/study/report"))
        with click_through(page, "/craftline/report/") as report:
            verdict = status(ui.experiment, ui.study.home).summary["verdict"]
            expect(report.locator(".verdict strong")).to_have_text(verdict.capitalize())
            assert urlsplit(report.url).port == urlsplit(link).port
            assert report.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert report.evaluate("window.origin") == "null"  # so its scripts can't use the login
            assert requests.get(report.url).status_code == 403
        page.goto(link_to(link, "/assets/study/hidden_states"))
        with click_through(page, "/craftline/viewer/") as viewer:
            viewer.click("#next")
            expect(viewer.locator("#prompt-title")).to_have_text("Prompt, held from step 0")
    assert "no longer has" in requests.get(link_to(ui.link, "/craftline/report/report/0f")).text


@pytest.mark.needs("chromium")
def test_the_mlflow_link_of_a_checkpoint_that_the_command_line_built_leads_to_its_run(ui, page):
    materialize(load_experiment(ui.study.file, ["seed=4"]), ui.study.home, until="ppo_policy")
    page.goto(link_to(ui.link, "/assets/study/ppo_policy"))
    page.get_by_role("row").filter(has_text="curves").get_by_text("[Show Markdown]").click()
    # Dagster's page forbids eval, which `wait_for_function` needs once it has to wait.
    eventually(lambda: page.evaluate("document.querySelector('img[alt=plot]')?.naturalWidth > 0"), 60)
    page.keyboard.press("Escape")
    with click_through(page, "/craftline/mlflow/") as mlflow:
        expect(mlflow.get_by_text("train/entropy").first).to_be_visible(timeout=180_000)
        assert urlsplit(mlflow.url).port == urlsplit(ui.links["mlflow"]).port


@pytest.mark.needs("chromium")
def test_the_printed_mlflow_link_opens_on_the_runs_and_an_expired_one_says_so(ui, page):
    ui.build_all()
    assert_opens_on_the_runs(ui.links["mlflow"], page.context.browser)


def test_nothing_is_served_without_the_link(ui):
    assert_guarded(ui.links, ui.study.home.parent)


def test_a_long_step_shows_its_curve_and_goes_on_in_the_same_mlflow_run_after_the_ui_was_stopped(ui):
    ui.study.edit({"ppo.total_steps": 10**8, "execution.checkpoint_seconds": 1})
    fingerprint = status(ui.experiment, ui.study.home).assets[0].fingerprint
    run = Run.of_job(ui.link, assets=["ppo_policy"])
    eventually(lambda: re.search(r"ppo_policy: [\d,]+/100,000,000 steps, [\d,.]+/s, [^']+ left, return ", run.text()))
    [tracked] = ui.mlflow_runs(fingerprint)
    assert (tracked.info.status, tracked.data.params["ppo.total_steps"]) == ("RUNNING", "100000000")
    assert "train/episode_return" in tracked.data.metrics

    ports = [urlsplit(link).port for link in ui.links.values()]
    ui.stop()
    for port in ports:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
    assert [tracked.info.status for tracked in ui.mlflow_runs(fingerprint)] == ["KILLED"]

    ui.start()
    assert Run(ui.link, run.id).now()["status"] == "FAILURE"
    again = Run.of_job(ui.link, assets=["ppo_policy"])
    eventually(lambda: "ppo_policy: " in again.text())
    assert [(resumed.info.run_id, resumed.info.status) for resumed in ui.mlflow_runs(fingerprint)] == [
        (tracked.info.run_id, "RUNNING")
    ]
    assert (again.terminate(), again.ending()) == ("TerminateRunSuccess", "CANCELED")
    assert [tracked.info.status for tracked in ui.mlflow_runs(fingerprint)] == ["KILLED"]


@pytest.fixture(scope="module")
def sweep(ui):
    """The experiment becomes a sweep, and stays one. So the tests of this come last."""
    ui.study.edit({"sweep": {"awr.beta": [1, 0.5]}})
    eventually(lambda: "--" in assets(ui.link).get("report", {}).get("assetKey", {}).get("path", [""])[0])


@pytest.mark.needs("chromium")
def test_under_lineage_each_graph_of_a_sweep_names_its_variant(ui, sweep, page):
    page.goto(link_to(ui.link, "/asset-groups"))
    for title in ("study__beta_1", "study__beta_0_5"):
        expect(page.locator("svg").get_by_text(title, exact=True)).to_be_visible(timeout=60_000)


@pytest.mark.needs("chromium")
def test_the_launchpad_refuses_to_override_a_swept_key(ui, sweep, page):
    config = quote("resources: {experiment: {config: {overrides: [awr.beta=7], assets: [returns]}}}")
    launchpad = "/locations/pipeline.definitions/jobs/run_study__beta_1/playground/setup"
    page.goto(f"{link_to(ui.link, launchpad)}&config={config}")
    run = Run(ui.link, run_shown_after(page, page.get_by_role("button", name="Launch Run")))
    assert run.ending() == "FAILURE"
    expect(page.get_by_text("awr.beta is swept, and this run's results are filed as study--beta-1").last).to_be_visible(
        timeout=60_000
    )
