"""Labels a second from `craftline serve` with 16 clients, as a ratio to one client, with every reply checked."""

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

from benchmarks.measuring import CRAFTLINE, measure
from ops.envs.craftax.layout import layout_of
from ops.envs.craftax.scenes import describe
from ops.envs.settings import CLASSIC
from pipeline import open_trajectories

CLIENTS, REQUESTS, ROUNDS = 16, 32, 3
ALONE = 8  # one client is slow, so it sends only the first few
CASES = {
    "the demo's labeller": [],
    "all layers, 32 generated tokens": ["labeller.layer=-1", "labeller.generate_tokens=32"],
}


@contextmanager
def _server(home: Path, overrides: list[str]) -> Iterator[str]:
    settings = [f"--set={override}" for override in ("execution.label_cache_gb=0", *overrides)]
    command = [CRAFTLINE, "serve", "demo", "--port=0", f"--home={home}", "--json", *settings]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = json.loads("".join(process.stdout.readline() for _ in range(3)))["url"]
            while not requests.get(f"{url}/health").ok:
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def _ask_all(url: str, observations: np.ndarray, clients: int) -> tuple[float, np.ndarray]:
    def ask(observation: np.ndarray) -> list[float]:
        return requests.post(f"{url}/get_hidden_state", json={"obs": observation.tolist()}).json()["hidden_state"]

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        vectors = np.array(list(pool.map(ask, observations)))
    return len(observations) / (time.perf_counter() - started), vectors / np.linalg.norm(vectors, axis=1)[:, None]


def _distinct_scenes(home: Path) -> np.ndarray:
    """No two have the same prompt, so that a batch gains nothing from repeats."""
    assets = measure("run", "smoke", "--until=trajectories", "--home", home).document["assets"]
    observations = np.vstack([episode.observations for episode in open_trajectories(assets[-1]["path"]).episodes()])
    rows = {scene.brief: row for row, scene in enumerate(describe(observations, layout_of(CLASSIC)))}
    return observations[np.random.default_rng(0).choice(list(rows.values()), REQUESTS, replace=False)]


def server(folder: Path) -> None:
    observations = _distinct_scenes(folder)
    for name, overrides in CASES.items():
        with _server(folder, overrides) as url:
            _ask_all(url, observations[:2], 1)
            rounds = [
                (_ask_all(url, observations[:ALONE], 1), _ask_all(url, observations, CLIENTS)) for _ in range(ROUNDS)
            ]
        alone, together = (statistics.median(pair[side][0] for pair in rounds) for side in (0, 1))
        cosine = min((one[1] * many[1][:ALONE]).sum(axis=1).min() for one, many in rounds)
        print(
            f"{name}: {alone:.2f}/s alone, {together:.2f}/s together, "
            f"{together / alone:.2f}×, lowest cosine {cosine:.6f}",
            flush=True,
        )
