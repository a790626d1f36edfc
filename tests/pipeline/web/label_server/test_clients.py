"""The `http` back end, and `evaluate --server-url`."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import polars as pl
import pytest
import zarr

from benchmarks.ui import free_ports
from pipeline import BadInput, CraftlineError, open_trajectories
from tests.helpers import ONE_POLICY, TOY, build
from tests.pipeline.web.label_server.servers import older_server, serving

RICH = "labeller={inputs: both, history: 1, generate_tokens: 2}"


def through(url):
    return "labeller.backend=http", f"execution.server_url={url}"


def vectors_of(built):
    return zarr.open_array(built["hidden_states[0]"].path / "vectors.zarr")[:]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), RICH, CRAFTLINE_TOKEN="hunter2") as (address, _):
        yield address


@pytest.fixture
def token(monkeypatch):
    monkeypatch.setenv("CRAFTLINE_TOKEN", "hunter2")


@pytest.mark.slow
@pytest.mark.usefixtures("token")
def test_a_run_through_the_server_equals_a_local_one_and_records_no_token(cli, url, toy_home):
    settings = [f"--set={setting}" for setting in (RICH, *ONE_POLICY, *through(url))]
    reply = cli("run", TOY, "--home", toy_home, *settings)
    assert reply.status == 0
    remote, local = build(toy_home, RICH, *ONE_POLICY, *through(url)), build(toy_home, RICH, *ONE_POLICY)
    for name in ("hidden_states[1]", "evaluation[real/0]"):
        assert remote[name].manifest.files.keys() == local[name].manifest.files.keys()
        assert remote[name].manifest.digest == local[name].manifest.digest
    assert "hunter2" not in reply.out + reply.err
    assert not [path for path in toy_home.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.slow
@pytest.mark.usefixtures("token")
@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("labeller.model=other/model", "labeller.model changed from other/model"),
        ("labeller.layer=2", "labeller.layer changed from 2 to -1"),
        ("labeller.pooling=mean", "labeller.pooling changed from mean to last"),
        ("labeller.pool_over=both", "labeller.pool_over changed from both to generated"),
        ("labeller.template=TEMPLATE", "labeller.template changed"),
    ],
)
def test_evaluation_refuses_a_server_with_another_labeller(cli, url, toy_home, tmp_path, override, words):
    template = tmp_path / "t.jinja"
    template.write_text("{{ history | length }} {{ scene }}")
    built = build(toy_home, RICH, *ONE_POLICY, override.replace("TEMPLATE", str(template)), until="awr_policy")
    reply = cli("evaluate", built["awr_policy[real/0]"].path, "--server-url", url)
    assert reply.status == 2
    assert words in reply.err


@pytest.mark.slow
def test_without_the_token_the_client_says_what_to_set(url, toy_home):
    with pytest.raises(BadInput, match="CRAFTLINE_TOKEN"):
        build(toy_home, RICH, *through(url), until="hidden_states")


def test_an_absent_server_is_refused_before_any_work(cli, toy_home):
    settings = [f"--set={setting}" for setting in through(f"http://127.0.0.1:{free_ports(1)[0]}")]
    reply = cli("run", TOY, "--home", toy_home, "--json", *settings)
    assert (reply.status, reply.json["error"]["field"]) == (2, "execution.server_url")


@pytest.mark.slow
def test_a_server_that_is_killed_and_restarted_in_mid_shard_loses_no_label(toy_home, labelled):
    settings = ("labeller.every=1", "dataset.shards=1")
    slowly = "execution={label_batch_size: 1, request_concurrency: 2}"
    with ThreadPoolExecutor(1) as background:
        with serving(toy_home, TOY_FAULT="slow") as (url, server):
            run = background.submit(build, toy_home, *settings, *through(url), slowly, until="hidden_states")
            while len(labelled) < 6 and not run.done():
                time.sleep(0.01)
            server.kill()
        assert not run.done()
        with serving(toy_home, port=urlsplit(url).port):
            remote = run.result()
    np.testing.assert_array_equal(vectors_of(remote), vectors_of(build(toy_home, *settings, until="hidden_states")))


@pytest.mark.slow
def test_a_real_checkpoint_scores_the_same_through_a_server_with_the_real_model(cli, smoke_run, tmp_path):
    checkpoint, settings = smoke_run[1]["awr_policy", "real/0"], ("--episodes=4", "--set=evaluation.max_steps=100")
    with serving(tmp_path, source="smoke") as (url, _):
        served = cli("evaluate", checkpoint, "--server-url", url, "--home", tmp_path, *settings, "--json").json
    episodes = pl.read_parquet(f"{smoke_run[1]['evaluation', 'real/0']}/episodes.parquet")
    assert pl.read_parquet(f"{served['path']}/episodes.parquet").equals(episodes)


def echo(obs):
    return 200, {"hidden_state": [*np.ravel(obs)[:4].tolist(), 1, 2], "shape": [6], "generated_text": "I see."}


@pytest.mark.slow
def test_an_older_server_gets_each_steps_observation_through_failures_with_bounded_concurrency(toy_home):
    lock, state = threading.Lock(), {"calls": 0, "now": 0, "most": 0}

    def flaky(obs):
        with lock:
            state["calls"], state["now"] = state["calls"] + 1, state["now"] + 1
            state["most"], fails = max(state["most"], state["now"]), state["calls"] % 7 == 0
        time.sleep(0.02)
        with lock:
            state["now"] -= 1
        return (503, {}) if fails else echo(obs)

    with older_server(flaky) as url:
        built = build(toy_home, *ONE_POLICY, *through(url), "execution.request_concurrency=3")
    episodes = open_trajectories(built["trajectories[0]"].path).episodes()
    np.testing.assert_array_equal(vectors_of(built)[:, :4], np.vstack([e.observations[:-1:3] for e in episodes]))
    assert set(pl.read_parquet(built["hidden_states[0]"].path / "generations.parquet")["text"]) == {"I see."}
    assert state["most"] == 3


def test_an_older_server_gets_frames_from_0_to_1(toy_home):
    with older_server(echo) as url:
        built = build(toy_home, *through(url), "labeller.inputs=image", until="hidden_states")
    np.testing.assert_allclose(vectors_of(built)[:, 2], 200 / 255)


@pytest.mark.parametrize(
    ("answer", "settings", "words"),
    [
        (lambda _: (200, {"hidden_state": [1] * 5}), (), "6 numbers"),
        (lambda _: (200, {"hidden_state": [0] * 6}), (), "all zeros"),
        (lambda _: (200, {"hidden_state": [None] * 6}), (), "NaN"),
        (lambda _: (500, {"error": "it broke"}), (), "it broke"),
        (lambda obs: time.sleep(0.3) or echo(obs), ("execution.request_timeout=0.05",), "timed out"),
        (echo, ("labeller.history=1",), "can't follow labeller.history"),
        (echo, ("labeller.model=another/model",), "Make them agree"),
    ],
)
def test_an_older_servers_failure_is_never_stored(toy_home, answer, settings, words):
    before = sorted((toy_home / "store" / "hidden_states").iterdir())
    with older_server(answer) as url, pytest.raises(CraftlineError, match=words):
        build(toy_home, *through(url), "execution.request_retries=1", *settings, until="hidden_states")
    assert sorted((toy_home / "store" / "hidden_states").iterdir()) == before


def test_an_older_server_that_gives_other_vectors_is_caught_by_the_canaries(cli, toy_home):
    with older_server(echo) as url:
        reply = cli("evaluate", build(toy_home)["awr_policy[real/0]"].path, "--server-url", url)
    assert reply.status == 2
    assert "canary" in reply.err
