"""Bad replies, from a scripted server. tests/vllm_contract checks good ones, from the real vLLM."""

import base64
import json
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from resources.errors import BadInput, CraftlineError
from resources.models.labeller import Connection, Generation, LabellerConfig, Prompt
from resources.models.vllm_labeller import VllmLabeller
from resources.models.vllm_server import VllmServerLabeller
from tests.helpers import MODEL

PROMPT = Prompt("one two three", generation=Generation("", (7, 8)))
STATES = np.arange(20, dtype="<f4").reshape(5, 4)  # three prompt tokens, then two generated
CONFIG = LabellerConfig(MODEL, None, 30, "mean", False, "float32", 4, "", "cpu", 2, generate_tokens=2)


def pooled(states, tokens=5):
    return {"data": [{"data": base64.b64encode(states.tobytes()).decode()}], "usage": {"prompt_tokens": tokens}}


def completed(token_ids, reason, tokens=3):
    return {"choices": [{"token_ids": token_ids, "finish_reason": reason}], "usage": {"prompt_tokens": tokens}}


def models(name=MODEL, root=MODEL):
    return {"data": [{"id": name, "root": root, "max_model_len": 100}]}


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(self.server.replies[self.path])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_probe = self.path == "/pooling" and "encoding_format" not in body
        self._send({"data": [{"data": STATES[:2].tolist()}]} if is_probe else self.server.replies[self.path])

    def _send(self, reply):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


@pytest.fixture
def connect():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"

        def to(replies):
            server.replies = {"/v1/models": models(), **replies}
            return VllmServerLabeller(replace(CONFIG, pool_over="generated", connection=Connection(url, url)))

        yield to
        server.shutdown()


def test_label_is_the_mean_of_the_generated_rows(connect):
    assert connect({"/pooling": pooled(STATES)}).label([PROMPT]).vectors.tolist() == [[14, 15, 16, 17]]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (None, "malformed"),
        ({**pooled(STATES), "data": []}, "malformed"),
        ({**pooled(STATES), "data": [{"data": "not base64!"}]}, "malformed"),
        (pooled(STATES[:4]), "short"),
        (pooled(STATES, tokens=4), "read 4 tokens of a prompt that has 5"),
        (pooled(STATES * np.float32("nan")), "NaN"),
    ],
)
def test_bad_pooling_reply_fails_the_batch(connect, reply, cause):
    with pytest.raises(CraftlineError, match=cause):
        connect({"/pooling": reply}).label([PROMPT])


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (completed(None, "length"), "malformed"),
        (completed(["a", "b"], "length"), "malformed"),
        (completed([7], "length"), "generated 1 of 2"),
        (completed([7], "abort"), "abort"),
        (completed([], "stop"), "generated 0 of 2"),
        (completed([7, 8], "length", tokens=2), "read 2 tokens"),
    ],
)
def test_bad_generation_reply_fails_the_batch(connect, reply, cause):
    with pytest.raises(CraftlineError, match=cause):
        connect({"/v1/completions": reply}).generate([PROMPT])


@pytest.mark.parametrize(
    "served",
    [models("other/model", "other/model"), models(root="other/model"), models(root=f"/hub/snapshots/{'a' * 40}")],
)
def test_another_model_or_revision_is_refused(connect, served):
    with pytest.raises(BadInput, match=r"but labeller\.model is"):
        connect({"/v1/models": served})


def test_in_process_back_end_without_vllm_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(BadInput, match="`vllm` extra"):
        VllmLabeller(CONFIG)
