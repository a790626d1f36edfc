import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests

from ops.llm.labels.labelling import Label
from ops.llm.text.template import TemplateInput, load_template, read_template
from pipeline.web.label_server.server import Batcher
from resources.errors import BadInput
from resources.models.labeller import Generation, Prompt
from tests.helpers import TOY
from tests.pipeline.web.label_server.servers import serving
from tests.toys import hashed_vector

TEMPLATE = load_template(read_template("full"), {})
FRAME = np.random.default_rng(0).integers(256, size=(8, 9, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server")) as (address, _):
        yield address


def observation(step):
    return [0, 1, 0, step / 10]


def vector(step):
    return hashed_vector(Prompt(TEMPLATE.render([TemplateInput(f"Sign 1 at step {step}.")])[0])).tolist()


@pytest.mark.slow
def test_the_existing_wire_format(url):
    assert requests.get(f"{url}/health").json() == {"status": "ready", "model": "toys:HashLabeller"}
    reply = requests.post(f"{url}/get_hidden_state", json={"obs": observation(3)})
    assert reply.json() == {"hidden_state": vector(3), "shape": [6], "generated_text": ""}


def test_the_batch_route_takes_observations_or_prompts(url):
    reply = requests.post(f"{url}/get_hidden_states", json={"observations": [{"obs": observation(n)} for n in (1, 2)]})
    assert [label["hidden_state"] for label in reply.json()["labels"]] == [vector(1), vector(2)]
    [label] = requests.post(f"{url}/get_hidden_states", json={"prompts": [{"text": "Hello"}]}).json()["labels"]
    assert label["hidden_state"] == hashed_vector(Prompt("Hello")).tolist()


def test_sixteen_clients_each_get_their_own_replies(url):
    def ask(step):
        return requests.post(f"{url}/get_hidden_state", json={"obs": observation(step)}).json()["hidden_state"]

    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(ask, range(160))) == [vector(step) for step in range(160)]


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("get_hidden_state", "{}", 400, 'no "obs"'),
        ("get_hidden_state", '{"obs": [0, 1', 400, "not JSON"),
        ("get_hidden_state", "[" * 100_000, 400, "not JSON"),
        ("get_hidden_state", "[1]", 400, "JSON object"),
        ("get_hidden_state", '{"obs": [0, 1]}', 400, "list of 4 numbers"),
        ("get_hidden_state", '{"obs": [[0], [1, 2]]}', 400, "different lengths"),
        ("get_hidden_state", '{"obs": [0, 1, 0, NaN]}', 400, "finite numbers"),
        ("get_hidden_state", '{"obs": [0, 1, 0, "a"]}', 400, "finite numbers"),
        ("get_hidden_state", " " * ((32 << 20) + 1), 413, "32 MiB"),
        ("get_hidden_states", '{"prompts": []}', 400, "one or more"),
        ("get_hidden_states", '{"prompts": [{"txet": "a"}]}', 400, "prompts.text"),
        ("get_hidden_states", '{"prompts": [' + ",".join(['{"text": "a"}'] * 257) + "]}", 413, "at most 256"),
        ("get_hidden_states", '{"digest": "other", "prompts": [{"text": "a"}]}', 409, "no longer"),
        ("elsewhere", "{}", 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_its_cause_and_the_server_goes_on(url, route, body, status, words):
    reply = requests.post(f"{url}/{route}", data=body)
    assert reply.status_code == status
    assert words in reply.json()["error"]
    assert requests.post(f"{url}/get_hidden_state", json={"obs": observation(1)}).json()["hidden_state"] == vector(1)


def test_web_pages_are_turned_away(url):
    assert requests.get(f"{url}/identity", headers={"Origin": "http://127.0.0.1:1"}).status_code == 403


@pytest.mark.slow
def test_loading_a_token_frames_in_either_range_and_a_full_queue(tmp_path):
    settings = ("labeller={inputs: image, generate_tokens: 2}", "execution={server_queue: 2, label_batch_size: 1}")
    with serving(tmp_path, *settings, wait=False, CRAFTLINE_TOKEN="hunter2", TOY_FAULT="slow") as (url, _):

        def ask(obs, token="hunter2"):
            return requests.post(
                f"{url}/get_hidden_state", json={"obs": obs}, headers={"Authorization": f"Bearer {token}"}
            )

        states = [requests.get(f"{url}/health")]
        while not states[-1].ok:
            time.sleep(0.05)
            states.append(requests.get(f"{url}/health"))
        assert (states[0].status_code, states[0].json()["status"]) == (503, "loading")
        assert ask(FRAME.tolist(), token="wrong").status_code == requests.get(f"{url}/identity").status_code == 401

        prompt = Prompt(TEMPLATE.render([TemplateInput("")])[0], FRAME)
        written = Generation("", (int(prompt.key[:4], 16), 2))
        expected = hashed_vector(Prompt(prompt.text, FRAME, written)).tolist()
        reply = {"hidden_state": expected, "shape": [6], "generated_text": f"<b>{prompt.key[:6]}</b>"}
        assert ask(FRAME.tolist()).json() == ask((FRAME / 255).tolist()).json() == reply
        assert [ask(bad.tolist()).status_code for bad in (FRAME[..., :2], FRAME[0], FRAME * 2.0)] == [400] * 3

        with ThreadPoolExecutor(10) as clients:
            replies = list(clients.map(ask, [FRAME.tolist()] * 10))
        assert {reply.status_code for reply in replies} == {200, 503}
        assert all("Retry-After" in reply.headers for reply in replies if not reply.ok)


def test_waiting_requests_share_a_batch_and_a_bad_one_fails_alone():
    batcher, batches = Batcher(batch_size=4, capacity=10), []

    def label(prompts):
        batches.append("".join(prompt.text for prompt in prompts))
        if "!" in batches[-1]:
            raise BadInput("too long")
        return [Label(prompt.text, None) for prompt in prompts]

    replies = [batcher.submit([Prompt(letter) for letter in word]) for word in ("a", "bc", "d", "e", "!", "f")]
    batcher.run(label, keep_going=lambda: not replies[-1].done())
    assert batches == ["abcd", "e!f", "e", "!", "f"]
    assert isinstance(replies.pop(4).exception(), BadInput)
    assert ["".join(text for text, _ in reply.result()) for reply in replies] == ["a", "bc", "d", "e", "f"]


def test_beyond_loopback_it_wants_a_token_before_it_listens(cli):
    reply = cli("serve", TOY, "--host", "0.0.0.0", "--port", 0)
    assert reply.status == 2
    assert "CRAFTLINE_TOKEN" in reply.err


def test_a_busy_port_is_refused(cli):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        assert cli("serve", TOY, "--port", ours.getsockname()[1], "--json").json["error"]["field"] == "port"
