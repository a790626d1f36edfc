"""`craftline run` to a report, through each back end."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from serving import serve

TOY = Path(__file__).parents[1] / "toy.yaml"
COMMIT = "0" * 40


def assert_reports(home, model, *settings, **environment):
    overrides = [
        f"labeller={{model: {model}, width: null, template: plain}}",
        "awr={arms: [real, untrained], seeds: [0]}",
    ]
    overrides += ["dataset.shards=1", "execution={workers: 1, gpu_memory_share: 0.1}", *settings]
    command = [Path(sys.executable).with_name("craftline"), "run", TOY, "--home", home, "--json"]
    environment |= {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    done = subprocess.run(
        [*command, *(f"--set={override}" for override in overrides)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    summary = json.loads(Path(json.loads(done.stdout)["report"], "summary.json").read_text())
    assert list(summary["arms"]) == ["real", "untrained"]


def test_an_inner_layer_from_an_engine_that_cannot_reach_the_hub(text, tmp_path):
    cached = tmp_path / "hub" / "models--lab--tiny"
    shutil.copytree(text.folder, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_HUB_CACHE": str(cached.parent), "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        assert_reports(
            tmp_path / "home", "lab/tiny", "labeller={backend: vllm, layer: 2}", XDG_CACHE_HOME=str(tmp_path), **hub
        )


def test_a_server(text, tmp_path):
    pooler = (
        "--runner",
        "pooling",
        "--convert",
        "embed",
        "--pooler-config",
        '{"task": "embed", "pooling_type": "LAST"}',
    )
    with serve(text.folder, tmp_path / "log", *pooler) as url:
        assert_reports(tmp_path / "home", text.folder, "labeller.backend=vllm_server", f"execution.server_url={url}")
