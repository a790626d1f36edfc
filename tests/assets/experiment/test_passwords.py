import traceback

import pytest
from mlflow import MlflowClient

from assets.experiment import loading
from pipeline import BadInput, load_experiment
from pipeline.executors.executor import Failure
from resources.home.layout import Home
from tests.helpers import ONE_POLICY, TOY, build

URL = "https://me:hunter2@models.invalid/v1"
MODELS = ["labeller.model", "player.model", "skills.writer.model", "preferences.model.model", "clip.encoder.model"]


def refusal(source, overrides=()):
    with pytest.raises(BadInput) as raised:
        load_experiment(source, overrides)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + str(raised.value.field)
    return raised.value


@pytest.mark.parametrize("key", [*MODELS, "labeller.revision", "env.name", "ppo.checkpoint", "labeller.template"])
def test_no_setting_takes_a_password(key):
    error = refusal(TOY, [f"{key}={URL}"])
    assert error.field == key
    assert "environment variable" in error.message


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@host",
        "https://me@lab.invalid:hunter2@host",
        "https://me:a/b#hunter2@host",
        "https://hunter2@host/model",
        "https://host/v1?model=a&api_key=hunter2",
        "https://host/v1?key=hunter2",
        "me:hunter2@host:8000/model",
    ],
)
def test_a_password_is_known_wherever_an_address_holds_it(url):
    assert refusal(TOY, {"labeller.model": url}).field == "labeller.model"


@pytest.mark.parametrize(
    "name",
    ["http://host:8000/models/a@v1", "http://[::1]:80/a@v1", "ssh://git@host/a", "llama3:8b@sha256:12ab", "a?tokens=9"],
)
def test_an_address_without_one_is_taken(name):
    assert load_experiment(TOY, {"labeller.model": name}).labeller.model == name


@pytest.mark.parametrize(
    "line",
    [
        f"labeller: {{model: '{URL}'}}",
        f"sweep: {{labeller.model: [plain, '{URL}']}}",
        f"sweep: {{variants: {{far: {{labeller.model: '{URL}'}}}}}}",
        f"extends: '{URL}'",
        f"execution: {{server_url: ['https://me:hunter2{'x' * 80}@host']}}",
        "execution: {queue: {url: 'redis://me:/hunter2@host'}}",
        f"'{URL}': 1",
    ],
)
def test_the_refusal_names_the_line_and_not_the_password(tmp_path, line):
    (tmp_path / "study.yaml").write_text(f"seed: 1\n{line}")
    assert "study.yaml, line 2" in refusal(tmp_path / "study.yaml").message


def test_an_endpoints_refusal_names_the_variable_that_it_reads():
    assert "CRAFTLINE_TEACHER_KEY" in refusal(TOY, [f"execution.teacher_url={URL}"]).message


def test_a_failed_step_reports_no_password():
    assert "hunter2" not in Failure.of(ConnectionError(f"401 for url: {URL}")).model_dump_json()


@pytest.mark.slow
def test_a_home_that_holds_one_opens_and_shows_it_nowhere(cli, tmp_path, monkeypatch):
    home = tmp_path / ".craftline"
    with monkeypatch.context() as patch:
        patch.setattr(loading, "_require_no_password", lambda _: None, raising=False)  # as the releases did
        built = build(home, *ONE_POLICY, f"labeller.model={URL}")
    checkpoint = built["awr_policy[real/0]"].path
    replies = [
        cli("verify"),
        cli("status", TOY, *(f"--set={setting}" for setting in ONE_POLICY)),
        cli("lineage", checkpoint),
        cli("evaluate", checkpoint, "--episodes=2"),
        cli("results", "--format=csv"),
        cli("reindex"),
        cli("gc"),
    ]
    for reply in replies:
        assert reply.status == 0, reply.err
        assert "hunter2" not in reply.out + reply.err
    assert "https://***@models.invalid/v1" in replies[4].out
    client = MlflowClient(Home(home).tracking_uri)
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert {run.data.params.get("labeller.model") for run in runs} == {None, "https://***@models.invalid/v1"}
    assert not [path for path in (home / "dagster").rglob("*.db*") if b"hunter2" in path.read_bytes()]
