"""The benchmark `server` measures labels a second from `craftline serve`, with 16 clients against one."""

import json
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import requests

from benchmarks.measuring import CRAFTLINE, as_set_options, run_craftline
from ops.envs.craftax.layout import layout_of
from ops.envs.craftax.scenes import describe
from ops.envs.settings import CLASSIC
from pipeline import open_trajectories

_CLIENTS = 16
_REQUESTS = 32
_REQUESTS_OF_ONE_CLIENT = 8  # one client is slow, so it sends only the first few
_ROUNDS = 3
_CASES = {
    "the demo's labeller": [],
    "all layers, 32 generated tokens": ["labeller.layer=-1", "labeller.generate_tokens=32"],
}


def server(folder: Path) -> None:
    """Print both rates for each labeller, and the lowest cosine between a label made alone and made in a batch."""
    observations = _distinct_scenes(folder)
    for name, overrides in _CASES.items():
        rates_alone = []
        rates_together = []
        cosines = []
        with _running_server(folder, overrides) as url:
            _request_labels(url, observations[:2], clients=1)  # to warm it up
            for _ in range(_ROUNDS):
                rate, labels_alone = _request_labels(url, observations[:_REQUESTS_OF_ONE_CLIENT], clients=1)
                rates_alone.append(rate)
                rate, labels_together = _request_labels(url, observations, _CLIENTS)
                rates_together.append(rate)
                cosines.append((labels_alone * labels_together[:_REQUESTS_OF_ONE_CLIENT]).sum(axis=1).min())

        alone = statistics.median(rates_alone)
        together = statistics.median(rates_together)
        print(
            f"{name}: {alone:.2f}/s alone, {together:.2f}/s together, "
            f"{together / alone:.2f}×, lowest cosine {min(cosines):.6f}",
            flush=True,
        )


def _distinct_scenes(home: Path) -> np.ndarray:
    """Return observations (requests, size) whose prompts all differ, so that a batch gains nothing by repeats."""
    assets = run_craftline("run", "smoke", "--until=trajectories", "--home", home).document["assets"]
    observations = np.vstack([episode.observations for episode in open_trajectories(assets[-1]["path"]).episodes()])
    row_by_text = {scene.brief: row for row, scene in enumerate(describe(observations, layout_of(CLASSIC)))}
    rows = np.random.default_rng(0).choice(list(row_by_text.values()), _REQUESTS, replace=False)
    return observations[rows]


@contextmanager
def _running_server(home: Path, overrides: list[str]) -> Iterator[str]:
    """Run the demo's label server without its cache during the block, and yield its URL once it is ready."""
    options = as_set_options(["execution.label_cache_gb=0", *overrides])
    command = [CRAFTLINE, "serve", "demo", "--port=0", f"--home={home}", "--json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            # The JSON has three lines. The command goes on running, so its output can't be read to the end.
            url = json.loads("".join(process.stdout.readline() for _ in range(3)))["url"]
            while not requests.get(f"{url}/health").ok:
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def _request_labels(url: str, observations: np.ndarray, clients: int) -> tuple[float, np.ndarray]:
    """Send one request for each observation. Return the labels a second, and the labels (N, width) at unit length."""

    def request_label(observation: np.ndarray) -> list[float]:
        return requests.post(f"{url}/get_hidden_state", json={"obs": observation.tolist()}).json()["hidden_state"]

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        labels = np.array(list(pool.map(request_label, observations)))
    rate = len(observations) / (time.perf_counter() - started)
    return rate, labels / np.linalg.norm(labels, axis=1)[:, None]
