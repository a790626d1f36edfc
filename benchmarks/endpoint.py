"""A study's writer may be behind a slow endpoint. Here its evaluation is timed, and its `--dry-run` is checked.

The *writer* is the chat model whose replies the labeller reads. A small server stands in for it, which counts tokens
with a real tokenizer, and takes as long for each reply as it is told to.
"""

import json
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks.measuring import as_set_options, run_craftline
from pipeline.experiments import PRESETS

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PLANS = ("walk to the nearest tree and chop it", "look for water", "mine some stone", "keep away from the zombie")
_STUDY = (
    "dataset.shards=1",
    f"labeller.template={PRESETS['imagination'].with_name('imagination-hindsight.jinja')}",
    f"labeller.play_template={PRESETS['imagination'].with_name('imagination-play.jinja')}",
    "labeller={every: 5, future: 15, captions: null, extract: 'Prediction:'}",
    "labeller.writer={backend: openai, model: stand-in, max_tokens: 128}",
    "awr={arms: [real], seeds: [0]}",
    "evaluation={episodes: 50, max_steps: 10_000, guidance: 0, video: none}",
    "steering.behaviours=",
)


class _Endpoint(ThreadingHTTPServer):
    """An `_Endpoint` answers chat requests on loopback, and counts them and their tokens."""

    request_queue_size = 256

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.seconds_per_reply = 0.0
        self.calls = 0
        self.tokens = 0
        self._tokenizer = AutoTokenizer.from_pretrained(_TOKENIZER)
        self._lock = threading.Lock()

    def reply(self, messages: list[dict[str, str]]) -> dict[str, Any]:
        plan = _PLANS[zlib.crc32(messages[0]["content"].encode()) % len(_PLANS)]
        message = {"role": "assistant", "content": f"Prediction: The player will {plan}."}
        with self._lock:
            tokens = len(self._tokenizer.apply_chat_template([*messages, message], return_dict=False))
            self.calls += 1
            self.tokens += tokens
        time.sleep(self.seconds_per_reply)
        return {"choices": [{"message": message}], "usage": {"total_tokens": tokens}}


class _Handler(BaseHTTPRequestHandler):
    server: _Endpoint

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.reply(request["messages"])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_: object) -> None:  # type: ignore[override]
        pass


def endpoint(folder: Path) -> None:
    """Label a shard through a quick endpoint. Then evaluate one policy, and two more at once, at a second a reply."""
    with _Endpoint() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"execution.writer_url=http://127.0.0.1:{server.server_port}/v1"
        command = ["run", "steering", *as_set_options([*_STUDY, url])]

        foreseen = run_craftline(*command, "--dry-run", "--home", folder / "empty").document["needs"]
        print("From an empty home:", {key: value for key, value in foreseen.items() if key.startswith("writer")})

        command += ["--home", str(folder)]
        _measure("labelling", server, *command, "--until=awr_policy")
        server.seconds_per_reply = 1
        _measure("one policy", server, *command, "--until=evaluation")

        command += as_set_options(["awr.seeds=[0, 1, 2]", "execution.request_concurrency=64"])
        run_craftline(*command, "--until=awr_policy")
        _measure("two policies, 64 requests each", server, *command, "--until=evaluation")
        server.shutdown()


def _measure(name: str, server: _Endpoint, *command: str) -> None:
    """Run a command after its dry run, and print what it used beside what was foreseen."""
    needs = run_craftline(*command, "--dry-run").document["needs"]
    server.calls = 0
    server.tokens = 0
    seconds = run_craftline(*command).seconds
    print(
        f"{name}: {seconds:.0f} s, {server.calls:,} calls (foreseen {needs['writer_calls']:,}), "
        f"{server.tokens:,} tokens (foreseen {needs['writer_tokens']:,}), "
        f"{server.calls * server.seconds_per_reply / seconds:.1f} requests in flight on average",
        flush=True,
    )
