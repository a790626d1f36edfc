"""One model writes and another reads, and no reply is paid for twice."""

import json
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from ops.execution.settings import ExecutionSettings
from ops.llm.labels.settings import WriterSettings
from ops.llm.labels.writer import Writer, extract_part
from pipeline import BadInput, load_experiment
from resources.errors import CraftlineError
from resources.store.arrays import StoredArray
from resources.store.label_cache import LabelCache
from resources.store.tables import read_table
from tests.chat import chat_endpoint
from tests.helpers import BUTTONS, CRAFTLINE, MODEL, ONE_POLICY, build_buttons, eventually, run_json

STORED_STEPS = 2 * 60


def predict(body):
    """Name the next button if the prompt shows it, and otherwise whatever it asks for."""
    words = body["messages"][0]["content"].split()
    return f"Headline: {words[1]}\n**Prediction:** I press {words[-1]}\nDone."


@pytest.fixture
def endpoint():
    with chat_endpoint(predict) as server:
        yield server


@pytest.fixture
def settings(tmp_path, endpoint):
    (tmp_path / "ahead.jinja").write_text("{{ scene }} Next: {{ future[0].action }}")
    (tmp_path / "now.jinja").write_text("{{ scene }} Aim: {{ instruction or 'red' }}")
    return [
        *ONE_POLICY,
        "dataset.steps_per_shard=60",
        "awr.steps=2",
        "evaluation.episodes=4",
        f"labeller={{template: {tmp_path}/ahead.jinja, play_template: {tmp_path}/now.jinja, captions: null}}",
        "labeller={writer: {backend: openai, model: seer}, extract: 'Prediction:'}",
        f"execution={{writer_url: '{endpoint.url}', workers: 1}}",
    ]


def prompts_asked(endpoint):
    return Counter(body["messages"][0]["content"] for body in endpoint.asked)


@pytest.mark.parametrize(
    ("reply", "pattern", "part"),
    [
        ("Headline: x\nPrediction: go left\nWhy: y", "Prediction:", "go left"),
        ("**Prediction:** go left **\r\n", "Prediction:", "go left"),
        ("Prediction:\n\ngo left", "Prediction:", "go left"),
        ("<think>Prediction: no</think>Prediction: yes", "Prediction:", "yes"),
        ("<think>Prediction: no", "Prediction:", ""),
        ("Prediction:  \n", "Prediction:", ""),
        ("I won't say.", "Prediction:", ""),
        ("a <plan>one\ntwo</plan>", "(?s)<plan>(.*)</plan>", "one\ntwo"),
        ("a\nPlan: b", "^Plan: (.*)$", "b"),
        (" all of it \n", None, "all of it"),
    ],
)
def test_the_wanted_part_of_a_reply_is_extracted(reply, pattern, part):
    assert extract_part(reply, pattern) == part


@pytest.mark.parametrize(("kept", "read"), [("Okay, so I could go", "I press blue."), ("I press red", "I press red")])
def test_an_older_kept_reply_is_read_unless_it_may_be_a_cut_off_thought(tmp_path, endpoint, monkeypatch, kept, read):
    endpoint.answer = lambda _: "I press blue."
    writer_settings = WriterSettings(backend="openai", model="seer", max_tokens=6)
    writer = Writer(writer_settings, None, {}, ExecutionSettings(writer_url=endpoint.url), tmp_path)
    put = LabelCache.put_or_raise
    with monkeypatch.context() as older_version:
        entry = json.dumps([kept, 100]).encode()
        older_version.setattr(LabelCache, "put_or_raise", lambda cache, key, _: put(cache, key, entry))
        writer.write(["Which?"])
    assert writer.write(["Which?"])[0].text == read


def test_every_reader_reads_the_same_writing_which_is_paid_for_once(tmp_path, endpoint, settings, labelled):
    built = build_buttons(tmp_path, *settings, "awr.arms=[real, lexical]")
    prompts = read_table(built["prompts[0]"], "prompts.parquet")["prompt"]
    texts = read_table(built["writings[0]"], "writings.parquet")["text"]
    assert texts.to_list() == [f"I press {prompt.split()[-1]}" for prompt in prompts]
    assert all(prompt.text.startswith("I press ") for prompt in labelled)
    assert "I press scarlet" in {prompt.text for prompt in labelled}  # so steering went through the writer
    assert "test the model that reads it, and not the writer" in built["report"].read_bytes("index.html").decode()

    another_reader = build_buttons(tmp_path, *settings, "labeller={backend: lexical, width: 9}", until="hidden_states")
    assert another_reader.rebuilt == {"hidden_states[0]", "hidden_states[1]"}
    assert "writings[0]" in build_buttons(tmp_path, *settings, "labeller.extract=Headline:", until="writings").rebuilt
    assert set(prompts_asked(endpoint).values()) == {1}


def test_a_checkpoint_alone_knows_its_writer(tmp_path, endpoint, settings, cli):
    built = build_buttons(tmp_path, *settings, until="evaluation")
    checkpoint = built["awr_policy[real/0]"].path
    url = f"--set=execution.writer_url={endpoint.url}"
    evaluated = cli("evaluate", checkpoint, url, "--set=evaluation={episodes: 4, num_envs: 48}", "--json")
    assert str(built["evaluation[real/0]"].path) in evaluated.out
    assert {state["written"] for state in cli("examine", checkpoint, url, "--json").json["states"]} == {"I press red"}


def test_a_reply_without_the_part_is_an_error_and_the_next_run_asks_only_for_that(tmp_path, endpoint, settings):
    refused = []

    def refuse_one_prompt(body):
        prompt = body["messages"][0]["content"]
        if not refused or refused[0] == prompt:
            refused.append(prompt)
            return "I won't say."
        return predict(body)

    endpoint.answer = refuse_one_prompt
    with pytest.raises(CraftlineError, match="The last was \"I won't say") as error:
        build_buttons(tmp_path, *settings, "execution.request_concurrency=1", until="writings")
    assert error.value.field == "labeller.extract"
    assert not (tmp_path / "store" / "writings").exists() or not list((tmp_path / "store" / "writings").glob("[!.]*"))

    endpoint.answer = predict
    build_buttons(tmp_path, *settings, until="writings")
    assert Counter(prompts_asked(endpoint).values()) == {1: STORED_STEPS - 1, 4: 1}
    assert len({body["seed"] for body in endpoint.asked if body["messages"][0]["content"] == refused[0]}) == 4


@pytest.mark.slow
def test_a_run_stops_at_its_cap_and_the_next_goes_on(tmp_path, endpoint, settings, cli):
    command = ["run", BUTTONS, "--until=writings", *(f"--set={setting}" for setting in settings)]
    capped = [*command, "--set=execution={token_cap: 5000, request_concurrency: 2, workers: 2}"]  # 100 tokens a reply
    stopped = cli(*capped)
    assert stopped.status == 1
    assert "execution.token_cap" in stopped.err
    assert 50 <= len(endpoint.asked) <= 50 + 2 * 2 + 1  # those in flight in two workers, and the trial before the run

    needs = cli(*command, "--dry-run", "--json").json["needs"]
    calls_before = len(endpoint.asked)
    assert cli(*capped).status == 1
    assert cli(*capped).status == 0
    assert set(prompts_asked(endpoint).values()) == {1}
    assert needs["writer_calls"] == len(endpoint.asked) - calls_before
    assert needs["writer_tokens"] == pytest.approx(100 * needs["writer_calls"], rel=0.02)


@pytest.mark.slow
def test_the_variants_of_a_sweep_share_one_cap(endpoint, settings, cli):
    settings += ["sweep.labeller.writer.seed=[1, 2, 3]", "execution={token_cap: 2000, request_concurrency: 1}"]
    assert cli("run", BUTTONS, "--until=writings", *(f"--set={setting}" for setting in settings)).status == 1
    assert 20 <= len(endpoint.asked) <= 20 + 3  # and the trial of each before the run


def test_a_reply_that_cannot_be_kept_stops_the_paying(tmp_path, endpoint):
    (tmp_path / "replies").write_text("not a folder")
    execution = ExecutionSettings(writer_url=endpoint.url, request_concurrency=1)
    writer = Writer(WriterSettings(backend="openai", model="seer"), None, {}, execution, tmp_path / "replies")
    with pytest.raises(NotADirectoryError):
        writer.write([f"prompt {number}" for number in range(50)])
    assert len(endpoint.asked) < 10


@pytest.mark.slow
def test_a_killed_run_repeats_only_the_requests_in_flight(tmp_path, endpoint, settings):
    def hang_after_fifty(body):
        if len(endpoint.asked) > 50:
            is_killed.wait()
        return predict(body)

    is_killed = threading.Event()
    endpoint.answer = hang_after_fifty
    command = ["run", BUTTONS, "--until=writings", "--home", tmp_path, *(f"--set={setting}" for setting in settings)]
    command.append("--set=execution={request_concurrency: 4, label_cache_gb: 0}")
    with subprocess.Popen([CRAFTLINE, *map(str, command)]) as process:
        eventually(lambda: len(endpoint.asked) >= 50 + 4)
        time.sleep(0.5)
        process.kill()
    is_killed.set()

    run_json(*command)
    assert Counter(prompts_asked(endpoint).values())[2] == 4
    assert len(endpoint.asked) == STORED_STEPS + 1 + 4


def test_a_dry_run_counts_the_calls_of_the_dataset_and_of_play(tmp_path, endpoint, settings, cli):
    settings += ["awr={arms: [baseline, real, lexical], seeds: [0]}", "steering.behaviours=", "evaluation.episodes=48"]
    needs = cli("run", BUTTONS, *(f"--set={setting}" for setting in settings), "--dry-run", "--json").json["needs"]
    assert endpoint.asked == []
    assert needs["writer_calls"] - needs["writer_calls_in_play"] == STORED_STEPS
    assert needs["writer_calls_in_play"] == pytest.approx(2 * 48 * 8, rel=0.01)  # two arms hear the writer


def test_a_slow_reply_holds_up_no_other(tmp_path, endpoint):
    def answer_the_first_last(body):
        if body["messages"][0]["content"] == "prompt 0":
            eventually(lambda: len(endpoint.asked) == 20, seconds=20)
        return predict(body)

    endpoint.answer = answer_the_first_last
    execution = ExecutionSettings(writer_url=endpoint.url, request_concurrency=2)
    writer = Writer(WriterSettings(backend="openai", model="seer"), "Prediction:", {}, execution, tmp_path)
    writings = writer.write([f"prompt {number}" for number in range(20)])
    assert [writing.text for writing in writings] == [f"I press {number}" for number in range(20)]


@contextmanager
def embeddings_endpoint():
    """It answers as OpenAI's does, but in reverse order. A text's vector is its length and its last letter."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["Authorization"]) == ("/v1/embeddings", "Bearer key")
            texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"]
            data = [
                {"object": "embedding", "index": index, "embedding": [len(text), ord(text[-1])]}
                for index, text in enumerate(texts)
            ]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps({"data": data[::-1], "usage": {"prompt_tokens": 5, "total_tokens": 5}}).encode()
            )

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def test_an_embeddings_endpoint_reads_the_writing(tmp_path, settings, endpoint, monkeypatch, cli):
    monkeypatch.setenv("CRAFTLINE_EMBEDDINGS_KEY", "key")
    with embeddings_endpoint() as url:
        settings += ["labeller={backend: openai, model: embedder, width: 2}", f"execution.embeddings_url={url}"]
        built = build_buttons(tmp_path, *settings, until="evaluation")
        urls = f"--set=execution={{writer_url: '{endpoint.url}', embeddings_url: '{url}'}}"
        assert cli("evaluate", built["awr_policy[real/0]"].path, urls, "--episodes=2").status == 0
        with pytest.raises(BadInput, match="width is 3, but embedder gives 2"):
            build_buttons(tmp_path, *settings, "labeller.width=3", until="hidden_states")

    texts = read_table(built["writings[1]"], "writings.parquet")["text"]
    expected = [[len(text), ord(text[-1])] for text in texts]
    np.testing.assert_array_equal(StoredArray(built["hidden_states[1]"], "vectors.zarr")[:], expected)


@pytest.mark.slow
def test_a_local_model_writes_for_another_that_stays_loaded_beside_it(tmp_path, settings):
    settings += [
        f"labeller={{writer: {{backend: transformers, model: {MODEL}, max_tokens: 6, temperature: 1}}, extract: null}}",
        "labeller={backend: transformers, model: sentence-transformers/all-MiniLM-L6-v2, width: null, every: 4}",
        "dataset={shards: 1, steps_per_shard: 32}",
    ]
    built = build_buttons(tmp_path, *settings, until="evaluation")
    assert read_table(built["writings[0]"], "writings.parquet")["text"].n_unique() > 1
    assert built["evaluation[real/0]"].manifest.summary["episodes"] == 4


@pytest.mark.parametrize(
    ("override", "field"),
    [
        ("labeller.writer.backend=openai", "labeller.writer.model"),
        ("labeller.extract=Plan:", "labeller.extract"),
        ("labeller={writer.model: a, extract: '('}", "labeller.extract"),
        ("labeller={writer.model: a, extract: '(a)(b)'}", "labeller.extract"),
        ("labeller={writer.model: a, inputs: both}", "labeller.inputs"),
        ("labeller={writer.model: a, generate_tokens: 3}", "labeller.generate_tokens"),
        ("labeller={backend: openai, width: null}", "labeller.width"),
        ("labeller={backend: openai, layer: 3}", "labeller.layer"),
    ],
)
def test_settings_that_cannot_work_are_refused(override, field):
    with pytest.raises(BadInput) as refusal:
        load_experiment(BUTTONS, [override])
    assert refusal.value.field == field
