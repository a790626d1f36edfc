"""The stages that no race times are run here to their reports, as `smoke` presets with tiny random models."""

import multiprocessing
import os
import time
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from assets.build import ensure
from assets.planner.run_state import RunState
from assets.registry import GRAPH
from benchmarks.presets.little_work import Overrides, tiny_model
from pipeline import load_experiment
from resources.home.layout import Home

_CORES_PER_STUDY = 2  # nearly all of a study's time goes to compiling
_FEW_STEPS = {"ppo.total_steps": 512, "awr.steps": 4, "awr.seeds": [0], "evaluation.max_steps": 10}
_STEERING = {"steering.behaviours": "craftax", "steering.worlds": 2, "steering.steps": 2}


class Study(NamedTuple):
    """A `Study` is a preset with some changes, and with tiny models in place of its own."""

    preset: str
    overrides: Overrides
    models: dict[str, str]  # each tiny model's name, by the key that takes it


STUDIES = {
    "writer, steering": Study(
        "imagination-smoke",
        _FEW_STEPS | _STEERING | {"labeller.extract": None},  # random weights never write its marker
        {"labeller.model": "minilm", "labeller.writer.model": "qwen3"},
    ),
    "generation, probes, online arms": Study(
        "finetune-smoke",
        _FEW_STEPS | {"labeller.layer": -1, "labeller.generate_tokens": 4, "online.total_steps": 256},
        {"labeller.model": "qwen3"},
    ),
    "frames": Study("pixels-smoke", _FEW_STEPS | {"labeller.layer": -1}, {"labeller.model": "clip"}),
    "memory, bonus": Study("rnn-smoke", _FEW_STEPS | {"ppo.bonus": "e3b"}, {}),
    "player": Study("player-smoke", _FEW_STEPS, {"player.model": "qwen3"}),
    "skills": Study(
        "skills-smoke",
        {"ppo.total_steps": 8192, "skills.steps_per_skill": 4096, "skills.success_state_rate": 0.01},
        {"skills.writer.model": "qwen3"},
    ),
    "CLIP": Study("clip-smoke", {"clip.seeds": [0], "clip.probe_states": 64}, {"clip.encoder.model": "clip"}),
    "preferences": Study("preferences-smoke", {}, {}),
}


class StudyRun(NamedTuple):
    """A `StudyRun` says what it took to build a study."""

    steps: int
    seconds: float
    devices: dict[str, str]  # by framework, as its last checkpoint's manifest has them


def new_pool() -> ProcessPoolExecutor:
    """Make a pool that gives each study a new process, since XLA keeps its memory."""
    workers = max(1, len(os.sched_getaffinity(0)) // _CORES_PER_STUDY)
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


def start_studies(pool: ProcessPoolExecutor, folder: Path, device: str) -> dict[str, Future[StudyRun]]:
    """Start every study, each in a home of its own in `folder`."""
    return {name: pool.submit(run_study, name, folder / name, device) for name in STUDIES}


def run_study(name: str, folder: Path, device: str) -> StudyRun:
    """Build each of a study's steps as a run does, with its checks, but without Dagster and MLflow."""
    started = time.perf_counter()
    study = STUDIES[name]
    models = {key: tiny_model(model, folder / "models") for key, model in study.models.items()}
    experiment = load_experiment(study.preset, study.overrides | models | {"execution.device": device})

    home = Home.at(folder / "home")
    with closing(RunState(experiment, home)) as run_state:
        plan = run_state.plan
        artifacts = [ensure(step, home.store, plan.experiment.execution).artifact for step in plan.steps.values()]
    # The report's own manifest would not do, since that runs a policy on the CPU on purpose.
    manifests = [artifact.manifest for artifact in artifacts if GRAPH[artifact.manifest.asset].is_checkpoint]
    return StudyRun(len(artifacts), time.perf_counter() - started, dict(manifests[-1].provenance.devices))
