"""For each preset that no benchmark runs whole, this gives the overrides that make it small enough for a CPU.

Only amounts of work change, such as steps, worlds, episodes, seeds and tokens. The game, the networks, the templates
and the arms stay. A model gives way to a tiny one of its architecture, and vLLM to transformers.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from benchmarks.presets import tiny_models
from pipeline import load_experiment

Overrides = dict[str, Any]  # by dotted key

# The game is compiled anew for each number of worlds, so every stage has the same.
_WORLDS = 16
_PPO = {"ppo.total_steps": 1024, "ppo.num_envs": _WORLDS}
_EVALUATION = {"evaluation.episodes": _WORLDS, "evaluation.num_envs": _WORLDS, "evaluation.max_steps": 6}
_OFFLINE = {
    "dataset.shards": 1,
    "dataset.steps_per_shard": 256,
    "dataset.num_envs": _WORLDS,
    "awr.steps": 4,
    "awr.seeds": [0],
}
_MAIN = _PPO | _OFFLINE | _EVALUATION
_ONLINE = _MAIN | {"online.total_steps": 128, "online.num_envs": _WORLDS, "online.rollout_steps": 8}
_WITHOUT_VLLM = {"labeller.backend": "transformers"}
_FEW_FRAMES = {"ppo.total_steps": 128, "ppo.rollout_steps": 8, "awr.steps": 2, "awr.batch_size": 16}
_IMAGINATION = {
    "dataset.steps_per_shard": 6400,  # `awr.best_share` chooses among whole episodes
    "steering.worlds": 2,
    "steering.steps": 2,
}
_PLAYER = {
    "player.backend": "transformers",
    "player.reasoning_tokens": 8,
    "dataset.steps_per_shard": 32,
    "evaluation.max_steps": 2,
}
_SKILLS = {
    "skills.modules": "full/collect_wood",  # random weights write no skill that passes its checks, so none would train
    "ppo.total_steps": 3072,  # the skills share these, and the writer is asked only while some are left
    "skills.proposals": 1,
    "skills.compared": [0],
    "skills.writer.max_tokens": 64,
    "skills.trial_steps": 1024,
    "skills.steps_per_skill": 1024,
    "skills.episode_steps": 20,
    "skills.test_episodes": _WORLDS,
    "skills.success_state_rate": 0.01,
}
_CLIP = {
    "ppo.total_steps": 128,
    "ppo.num_envs": 4,
    "ppo.rollout_steps": 16,
    "clip.seeds": [0],
    "clip.probe_states": 32,
    "evaluation.episodes": 2,
    "evaluation.num_envs": 2,
    "evaluation.max_steps": 3,
}
_PREFERENCES = {
    "env.time_limit": 50,  # as long as a segment
    "preferences.seeds": [0],
    "preferences.pairs": 4,
    "preferences.budget": 8,
    "preferences.curve_episodes": 2,
    "preferences.reward_model.epochs": 2,
    "evaluation.episodes": 2,
    "evaluation.num_envs": 2,
}
_QUADRUPED_PPO = _PREFERENCES | {
    "ppo.total_steps": 600,
    "ppo.num_envs": 2,
    "ppo.rollout_steps": 50,
    "preferences.pretraining_steps": 200,
    "preferences.round_steps": 200,
    "preferences.evaluate_every": 300,
}
_QUADRUPED_SAC = _PREFERENCES | {
    "ppo.total_steps": 200,
    "preferences.pretraining_steps": 100,
    "preferences.round_steps": 50,
    "preferences.evaluate_every": 100,
    "preferences.sac.warm_up": 90,
    "preferences.sac.replay_period": 10,
}

LITTLE_WORK: dict[str, Overrides] = {
    "ppo": _MAIN,
    "qwen3-4b": _MAIN,
    "online": _ONLINE,
    "finetune": _ONLINE,
    "qwen3-vl-4b": _MAIN | _WITHOUT_VLLM,
    "pixels": _MAIN | _WITHOUT_VLLM | _FEW_FRAMES,
    "player": _MAIN | _PLAYER,
    "imagination": _MAIN | _IMAGINATION,
    "skills-qwen3-4b": _PPO | _EVALUATION | _SKILLS,
    "instructions-full": _MAIN,
    "rnn": _MAIN,
    "rnd": _MAIN,
    "icm": _MAIN,
    "e3b": _MAIN,
    "clip-minigrid": _CLIP,
    "clip-procgen": _CLIP | {"clip.ppg.policy_updates": 2},
    "clip-atari": _CLIP | {"clip.rainbow.warm_up": 112},
    "quadruped-ppo": _QUADRUPED_PPO,
    "quadruped-pref-ppo": _QUADRUPED_PPO,
    "quadruped-direct-pref-ppo": _QUADRUPED_PPO,
    "quadruped-sac": _QUADRUPED_SAC,
    "quadruped-pebble": _QUADRUPED_SAC,
    "quadruped-direct-pebble": _QUADRUPED_SAC,
    # These are sized for a CPU, but their benchmarks stop at PPO's evaluation.
    "classic-1m": _MAIN,
    "craftax-1m": _MAIN,
    "craftax-teacher": _MAIN,
    "craftax-1m-plain": _MAIN,
}

_SAVERS: dict[str, Callable[[Path], None]] = {
    "deep-qwen3": partial(tiny_models.save_qwen3, layers=36),  # so that `labeller.layer` stays as it is
    "qwen3": partial(tiny_models.save_qwen3, layers=2),
    "qwen3-vl": tiny_models.save_qwen3_vl,
    "clip": tiny_models.save_clip,
    "minilm": tiny_models.save_minilm,
}
_STAND_INS = {
    ("labeller.model", "Qwen/Qwen3-4B"): "deep-qwen3",
    ("labeller.model", "Qwen/Qwen3-VL-4B-Instruct"): "qwen3-vl",
    ("labeller.model", "sentence-transformers/all-MiniLM-L6-v2"): "minilm",
    ("player.model", "Qwen/Qwen3-4B"): "qwen3",
    ("skills.writer.model", "Qwen/Qwen3-4B"): "qwen3",
}


def tiny_model(name: str, folder: Path) -> str:
    """Return the path of a tiny model in `folder`, and save the model there first if need be."""
    path = folder / name
    if not path.exists():
        _SAVERS[name](path)
    return str(path)


def small_overrides(preset: str, folder: Path) -> Overrides:
    """Return the overrides that give a preset little work and tiny models, which are saved in `folder`."""
    experiment = load_experiment(preset)
    overrides = dict(LITTLE_WORK[preset])
    for (key, model), stand_in in _STAND_INS.items():
        if attrgetter(key)(experiment) == model:
            overrides[key] = tiny_model(stand_in, folder)
    if experiment.study == "clip":
        overrides["clip.encoder.model"] = tiny_model("clip", folder)
    return overrides
