import json
import os

import pytest
import torch
import transformers

from assets.planner.gpu_memory import estimate_gpu_memory
from assets.registry import GRAPH
from pipeline import load_experiment
from pipeline.commands import doctor
from pipeline.experiments import PRESETS
from resources.home.layout import Home
from resources.models.shapes import shape_of

GB = 10**9
QWEN3_4B = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}


def stages_of(preset, *overrides):
    experiment = load_experiment(preset, overrides)
    assets = [name for name, kind in GRAPH.items() if kind.is_used(experiment)]
    return {stage.stage: stage for stage in estimate_gpu_memory(experiment, assets)}


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_fits_80_gb(preset):
    stages = stages_of(preset).values()
    assert GB < max(stage.gpu_bytes for stage in stages) <= 80 * GB
    assert not [model for stage in stages for model in stage.unsized_models if model.startswith(("Qwen", "openai"))]


@pytest.mark.parametrize(
    "config",
    [
        transformers.Qwen3Config(**QWEN3_4B),
        transformers.Qwen3Config(**QWEN3_4B | {"tie_word_embeddings": False}),
        transformers.Qwen3MoeConfig(num_hidden_layers=2, num_experts=8, num_experts_per_tok=2),
    ],
)
def test_a_models_parameters_are_counted_as_torch_counts_them(config, tmp_path):
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert shape_of(str(tmp_path), None).parameters == pytest.approx(parameters, rel=0.001)


def test_the_published_shape_of_qwen3_4b_has_its_4_billion_parameters():
    assert shape_of("Qwen/Qwen3-4B", None).parameters == pytest.approx(4.02e9, rel=0.002)


def test_a_model_of_unknown_size_is_named_and_not_counted_as_nothing(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"depths": [2, 2, 2, 2]}))
    assert stages_of("smoke", f"labeller.model={tmp_path}")["labels"].unsized_models == (str(tmp_path),)


def test_a_model_behind_a_server_takes_nothing():
    served = stages_of(
        "online", "labeller={backend: vllm_server, layer: -1}", "execution.server_url=http://127.0.0.1:1"
    )
    assert "labels" not in served
    assert stages_of("online")["online"].gpu_bytes - served["online"].gpu_bytes > 8 * GB  # the weights, in bfloat16


def test_what_jax_took_for_ppo_still_counts_beside_the_labeller_unless_jobs_are_apart():
    rollout_bytes = 1024 * 64 * 8268 * 4
    together = stages_of("qwen3-4b")["labels"].gpu_bytes
    apart = stages_of("qwen3-4b", "execution.executor=slurm")["labels"].gpu_bytes
    assert together - apart > rollout_bytes


@pytest.mark.parametrize("share", [0.2, 0.98])
def test_vllm_needs_room_both_within_its_share_and_beside_it(share):
    labels = stages_of("qwen3-vl-4b", f"execution.gpu_memory_share={share}")["labels"]
    assert labels.gpu_bytes > 80 * GB
    assert labels.setting == "execution.gpu_memory_share"


def test_a_dry_run_gives_the_stages_that_it_would_build_and_a_sweep_takes_the_largest(cli):
    def dry_run(*options):
        return cli("run", "ppo", "--dry-run", "--until=ppo_policy", *options)

    large = dry_run("--json", "--set=ppo.num_envs=4096").json
    swept = dry_run("--json", "--set=sweep={ppo.num_envs: [4096, 64]}").json
    [stage] = large["gpu_stages"]
    assert stage["stage"] == "PPO"
    assert swept["needs"]["gpu_bytes"] == large["needs"]["gpu_bytes"] == stage["gpu_bytes"] > 4096 * 64 * 8268 * 4
    assert f"needs about {stage['gpu_bytes'] / GB:.1f} GB at its peak" in dry_run("--set=ppo.num_envs=4096").out


def memory_finding(home):
    """Run that check alone, since the others would load the model."""
    return doctor._run_check("memory", doctor._check_gpu_memory, load_experiment("qwen3-4b"), Home.at(home))


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    """A driver that has one GPU of 80 GiB, and one of 16."""
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho '0, GPU-aaaa-1111, 81920'\necho '1, GPU-bbbb-2222, 16384'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize(
    ("visible", "result", "size"),
    [("0", "ok", "85.9"), ("1", "warning", "17.2"), ("0,1", "warning", "17.2"), ("GPU-aaaa", "ok", "85.9")],
)
def test_doctor_warns_where_the_smallest_visible_gpu_is_too_small(visible, result, size, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    finding = memory_finding(tmp_path)
    assert finding.result == result
    assert f"The GPU here has {size} GB" in finding.detail
    assert finding.field == ("execution.label_batch_size" if result == "warning" else None)


def test_doctor_gives_the_estimate_on_a_machine_without_a_gpu(tmp_path):
    finding = memory_finding(tmp_path)
    assert finding.result == "ok"
    assert "at its peak (PPO" in finding.detail
    assert "The GPU here" not in finding.detail
