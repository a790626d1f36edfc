"""Sharing one device, keeping off it or on it, and saying which it was. The GPUs here are injected."""

import os
import subprocess
import sys
from contextlib import closing

import jax
import numpy as np
import psutil
import pytest
import torch

from assets.devices import refuse_long_training_on_cpu
from assets.planner.plan import make_plan
from assets.planner.run_state import RunState
from assets.preflight import Preflight
from ops.algorithms import training
from ops.algorithms.offline import awr_policy
from ops.algorithms.ppo import ppo_policy
from ops.llm import loading
from pipeline import load_experiment, load_labeller, load_policy, materialize
from pipeline.executors.queue import _local_launcher
from resources.cluster.launcher import JobRequest
from resources.errors import BadInput
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from resources.runtime.devices import move_to_device, torch_device
from resources.store.artifact import Artifact
from resources.store.store import verify
from resources.store.tensors import WEIGHTS
from tests.helpers import CRAFTLINE, ONE_POLICY, ROOT, TOY, build, flip_a_bit


@pytest.fixture
def unusable_gpu(monkeypatch):
    """The machine has a GPU, and neither JAX nor torch was built for it."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


def test_a_manifest_names_its_devices(toy_run):
    assert Artifact.open(toy_run[1].path("awr_policy", "real/0")).manifest.provenance.devices["torch"] == "cpu"
    assert Artifact.open(toy_run[1].path("ppo_policy")).manifest.provenance.devices["jax"] == "cpu"


@pytest.mark.parametrize(
    ("changes", "is_kept"),
    [
        (["seed=9"], False),
        (["labeller.width=5"], True),
        (["awr.steps=11"], False),
        (["labeller.width=5", "execution.queue.enabled=true"], False),
    ],
)
def test_the_preflights_model_is_kept_only_if_this_process_labels_next(toy_home, changes, is_kept):
    with closing(RunState(load_experiment(TOY, changes), Home(toy_home))) as run:
        Preflight.of(run.plan, run.to_build, run.home.store)()
    assert bool(loading._loaded) == is_kept


def test_torch_says_why_it_has_no_gpu(monkeypatch):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.cuda.init", too_old)
    with pytest.raises(BadInput, match=r"too old.*cuda12"):
        torch_device("cuda")


def test_no_model_stays_loaded_through_awr_or_a_sweeps_next_ppo(toy_home, monkeypatch):
    loaded_at_start = {}
    for op in (awr_policy, ppo_policy):

        def spy(job, real_build=op.build):
            loaded_at_start[job.name] = len(loading._loaded)
            return real_build(job)

        monkeypatch.setattr(op, "build", spy)

    build(toy_home, *ONE_POLICY, "labeller.width=5", until="evaluation")
    assert loading._loaded
    build(toy_home, "seed=9", until="ppo_policy")
    assert loaded_at_start == {"awr_policy[real/0]": 0, "ppo_policy": 0}


@pytest.mark.slow
def test_a_step_that_trains_with_a_model_leaves_it_in_no_worker(toy_home, labelled):
    online = "online={arms: [real], total_steps: 64, num_envs: 8, rollout_steps: 8, snapshots: 1}"
    build(toy_home, online, "awr.seeds=[0]", assets=["online_policy"])
    assert labelled
    assert not loading._loaded


@pytest.mark.parametrize(
    ("change", "framework", "step"),
    [("ppo.total_steps=1e9", "JAX", "ppo_policy"), ("awr.steps=100000", "torch", r"awr_policy\[real/0\]")],
)
def test_long_training_on_the_cpu_beside_a_gpu_is_refused_before_any_work(
    tmp_path, unusable_gpu, change, framework, step
):
    with pytest.raises(BadInput, match=f"GPU that {framework} can't use.* steps of {step} would") as refusal:
        materialize(load_experiment(TOY, [*ONE_POLICY, change]), tmp_path)
    assert refusal.value.field == "execution.device"
    assert not Home(tmp_path).store.fingerprints("ppo_policy")


def test_a_job_or_a_worker_refuses_it_too(tmp_path, unusable_gpu):
    with pytest.raises(BadInput, match="1,000,000,000 steps of ppo_policy"):
        build(tmp_path, "ppo.total_steps=1e9", until="ppo_policy")


def refuses(home, preset, *overrides):
    experiment = load_experiment(preset, overrides)
    plan = make_plan(experiment, ModelResolver(Home(home).models, online=False))
    try:
        for step in plan.steps.values():
            refuse_long_training_on_cpu(step, experiment.execution)
    except BadInput:
        return True
    return False


def test_the_presets_that_are_refused_are_those_sized_for_a_gpu(tmp_path, unusable_gpu):
    for_a_cpu = ["demo", "craftax-teacher", "steering", "skills-classic", "clip-demo", "preferences-cartpole"]
    for_a_gpu = ["qwen3-4b", "ppo", "pixels", "instructions-full", "skills-qwen3-4b", "clip-minigrid"]
    assert [preset for preset in for_a_cpu + for_a_gpu if refuses(tmp_path, preset)] == for_a_gpu


def test_the_cpu_can_be_chosen_and_needs_no_choosing_without_a_gpu(tmp_path, unusable_gpu, monkeypatch):
    assert not refuses(tmp_path, "ppo", "execution.device=cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not refuses(tmp_path, "ppo")


def test_a_large_model_is_not_left_on_the_cpu_beside_a_gpu(unusable_gpu):
    large = torch.nn.Module()
    large.weight = torch.nn.Parameter(torch.zeros(1).expand(4_000_000_000))
    with pytest.raises(BadInput, match=r"a model of 4\.0 billion weights would run on the CPU"):
        move_to_device(large, "auto")
    assert move_to_device(large, "cpu") is large
    assert move_to_device(torch.nn.Linear(2, 2), "auto").weight.is_cpu


def test_loading_on_the_cpu_leaves_the_rest_of_a_users_jax_alone(toy_run):
    jax.config.update("jax_default_device", None)
    policy = load_policy(toy_run[1].path("ppo_policy"), device="cpu")
    policy.logits(np.zeros((1, 4), np.float32))
    load_labeller(toy_run[1].path("awr_policy", "real/0"), device="cpu")
    assert jax.config.values["jax_default_device"] is None


_NOTEBOOK = """
import sys, jax, pipeline
experiment = pipeline.load_experiment(sys.argv[1], ["execution={device: cpu, workers: 1}"])
print(pipeline.materialize(experiment, sys.argv[2], until="ppo_policy").path("ppo_policy"), flush=True)
jax.devices()
"""


@pytest.mark.slow
def test_the_cpu_is_enough_while_the_gpu_is_busy(tmp_path):
    variables = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/tests/busy_gpu", "CUDA_VISIBLE_DEVICES": "0"}
    del variables["JAX_PLATFORMS"]

    def run(*command):
        return subprocess.run(command, env=variables, capture_output=True, text=True, cwd=ROOT)

    notebook = run(sys.executable, "-c", _NOTEBOOK, TOY, tmp_path)
    checkpoint = notebook.stdout.splitlines()[-1]
    assert Artifact.open(checkpoint).manifest.provenance.devices["jax"] == "cpu"
    assert "CUDA_ERROR_DEVICE_UNAVAILABLE" in notebook.stderr.splitlines()[-1]  # its own JAX still wants the GPU

    settings = ["--set", "execution.device=cpu", "--set", "evaluation.episodes=2"]
    evaluated = run(CRAFTLINE, "evaluate", checkpoint, "--home", tmp_path, *settings)
    assert evaluated.returncode == 0, evaluated.stderr


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("{queue: {workers: 3}}", ["a", "b", "c"]),
        ("{queue: {workers: 2}, tensor_parallel: 2}", ["a,b", "c,d"]),
        ("{queue: {workers: 2}, device: cpu}", ["", ""]),
    ],
)
def test_local_queue_workers_get_their_own_gpus_and_a_replacement_gets_the_free_one(
    tmp_path, monkeypatch, settings, expected
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "a,b,c,d")
    home = Home(tmp_path)
    experiment = load_experiment(TOY, [f"execution={settings}"])
    processes = []

    def start_worker():
        folder = home.jobs / str(len(processes))
        folder.mkdir(parents=True)
        # Each has a launcher of its own, as a second run's workers do.
        arguments = ["-c", "import time; time.sleep(60)", "-m", str(folder)]
        [job] = _local_launcher(experiment, home).submit(JobRequest(folder, arguments))
        processes.append(psutil.Process(int(job.id)))
        return processes[-1].environ()["CUDA_VISIBLE_DEVICES"]

    try:
        assert [start_worker() for _ in expected] == expected
        processes[1].kill()
        processes[1].wait()
        assert start_worker() == expected[1]
    finally:
        for process in processes:
            if process.is_running():
                process.kill()


@pytest.mark.slow
def test_a_repair_that_gives_other_bytes_as_a_gpu_may_rebuilds_all_that_was_made_from_the_old(toy_home, monkeypatch):
    before = build(toy_home, *ONE_POLICY)
    flip_a_bit(before["ppo_policy"].path / WEIGHTS)
    verify(Home(toy_home).store, repair=True)

    def rounded_otherwise(params, exact=training.weights_of):
        return {name: np.nextafter(weights, np.float32(9)) for name, weights in exact(params).items()}

    monkeypatch.setattr(training, "weights_of", rounded_otherwise)
    after = build(toy_home, *ONE_POLICY)
    assert after["ppo_policy"].manifest.digest != before["ppo_policy"].manifest.digest
    assert {"ppo_policy", "trajectories[0]", "trajectories[1]"} <= after.rebuilt

    present = {artifact.manifest.ref for artifact in after.values()}
    assert all(set(artifact.manifest.inputs) <= present for artifact in after.values())
    assert verify(Home(toy_home).store).damaged == []
