"""`estimate_gpu_memory` says how large a GPU each stage of an experiment needs, by arithmetic on its settings.

`--dry-run` and `craftline doctor` use it. A *stage* is the steps of some assets that use a GPU alike. Stages come one
after another and unload their models, but JAX keeps what it has taken, so that counts towards later stages too. A
*world* is one copy of the game, and a *label* is the vector that a model, the *labeller*, gives for one moment of it.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from assets.planner import model_memory, network_memory
from assets.planner.model_memory import ModelUse
from assets.registry import place_of
from assets.settings import Experiment
from ops.execution.settings import ExecutionSettings
from ops.policies.arms import live_labels_of
from resources.models.shapes import shape_of

_CONTEXT_BYTES = 1_000_000_000  # CUDA's own, with its libraries' workspaces
_JAX_SHARE = 0.75  # of a GPU, which is the most that JAX allows itself
_USUAL_LABEL_WIDTH = 4096  # an allowance, for a labeller whose width is unknown

_FEWER_PROMPTS = "execution.label_batch_size"
_VLLM_SHARE = "execution.gpu_memory_share"


@dataclass(frozen=True)
class StageMemory:
    """A `StageMemory` says how much memory a GPU must have for one stage. Its fields are keys of `--json`."""

    stage: str
    gpu_bytes: int
    setting: str  # the one to change, if that is too much
    unsized_models: tuple[str, ...] = ()  # left out of `gpu_bytes`, since their shapes are unknown


class _Stage(NamedTuple):
    name: str
    assets: tuple[str, ...]
    setting: str  # which does most to shrink its networks and worlds
    jax_bytes: int = 0
    torch_bytes: int = 0  # without models
    models: Sequence[ModelUse] = ()  # which are loaded together


def estimate_gpu_memory(experiment: Experiment, assets: Collection[str]) -> tuple[StageMemory, ...]:
    """Estimate each stage that builds any of these assets, in the order in which they run."""
    execution = experiment.execution
    estimates = []
    kept_by_jax = 0  # it gives nothing back until its process ends
    for stage in _stages(experiment):
        built = [asset for asset in stage.assets if asset in assets]
        if not built:
            continue
        jax_bytes = stage.jax_bytes
        if any(place_of(asset, execution) == "here" for asset in built):
            kept_by_jax = max(kept_by_jax, jax_bytes)
            jax_bytes = kept_by_jax
        estimates.append(_estimate(stage, jax_bytes, execution))
    return largest_of_each_stage(estimates)


def largest_of_each_stage(estimates: Iterable[StageMemory]) -> tuple[StageMemory, ...]:
    """Keep one estimate for each stage, as for the variants of a sweep."""
    largest: dict[str, StageMemory] = {}
    for estimate in estimates:
        if estimate.stage not in largest or estimate.gpu_bytes > largest[estimate.stage].gpu_bytes:
            largest[estimate.stage] = estimate
    return tuple(largest.values())


def gpu_memory_text(estimates: Sequence[StageMemory]) -> str:
    """Put the estimates of one or more stages into a sentence or two."""
    peak_bytes = max(estimate.gpu_bytes for estimate in estimates)
    by_stage = ", ".join(f"{estimate.stage} {estimate.gpu_bytes / 1e9:,.1f}" for estimate in estimates)
    text = f"On a GPU, it needs about {peak_bytes / 1e9:,.1f} GB at its peak ({by_stage})."
    unsized = dict.fromkeys(model for estimate in estimates for model in estimate.unsized_models)
    if unsized:
        text += f" That leaves out {' and '.join(unsized)}, whose size is unknown."
    return text


def _estimate(stage: _Stage, jax_bytes: int, execution: ExecutionSettings) -> StageMemory:
    """Return the smallest GPU on which the stage fits, with JAX and vLLM each within its share."""
    unsized_models = []
    transformers_bytes = 0
    vllm_bytes = 0
    for use in stage.models:
        model_bytes = use.gpu_bytes(execution)
        if model_bytes is None:
            unsized_models.append(use.model)
        elif use.is_in_vllm:
            vllm_bytes += model_bytes
        else:
            transformers_bytes += model_bytes

    network_bytes = jax_bytes + stage.torch_bytes
    process_bytes = _CONTEXT_BYTES + network_bytes + transformers_bytes
    process_setting = _FEWER_PROMPTS if transformers_bytes > network_bytes else stage.setting
    limits = [(process_bytes, process_setting), (math.ceil(stage.jax_bytes / _JAX_SHARE), stage.setting)]
    if any(use.is_in_vllm for use in stage.models):
        share = execution.gpu_memory_share
        limits.append((math.ceil(vllm_bytes / share), _VLLM_SHARE))
        if share < 1:
            limits.append((math.ceil(process_bytes / (1 - share)), _VLLM_SHARE))
    gpu_bytes, setting = max(limits)
    return StageMemory(stage.name, gpu_bytes, setting, tuple(unsized_models))


def _stages(experiment: Experiment) -> Iterator[_Stage]:
    yield from _further_studies_stages(experiment)  # the main study may use what they learn

    if not experiment.ppo.checkpoint:
        yield _Stage("PPO", ("ppo_policy",), "ppo.num_envs", network_memory.ppo_bytes(experiment))

    worlds = experiment.dataset.num_envs
    player = model_memory.player_use(experiment, worlds) if experiment.dataset.played_by == "player" else []
    world_bytes = network_memory.world_bytes(experiment, worlds)
    yield _Stage("dataset", ("trajectories",), "dataset.num_envs", world_bytes, models=player)

    writer = model_memory.label_writer_use(experiment)
    if writer:
        yield _Stage("labels", ("writings",), _FEWER_PROMPTS, models=writer)
    labeller = model_memory.labeller_use(experiment)
    if labeller:
        yield _Stage("labels", ("generations", "hidden_states", "untrained_states"), _FEWER_PROMPTS, models=labeller)

    label_width = _label_width(experiment)
    yield _Stage("AWR", ("awr_policy",), "awr.width", torch_bytes=network_memory.awr_bytes(experiment, label_width))

    online = experiment.online
    online_models = _live_models(experiment, online.arms, online.num_envs)
    online_bytes = network_memory.online_bytes(experiment, label_width)
    yield _Stage("online", ("online_policy",), "online.num_envs", online_bytes, models=online_models)

    yield from _evaluation_stages(experiment)


def _evaluation_stages(experiment: Experiment) -> Iterator[_Stage]:
    worlds = experiment.evaluation.num_envs
    assets = ("evaluation", "evaluation_condition", "evaluation_curve", "steering", "video")
    stage = _Stage("evaluation", assets, "evaluation.num_envs", network_memory.world_bytes(experiment, worlds))
    yield stage._replace(models=_live_models(experiment, (*experiment.awr.arms, *experiment.online.arms), worlds))
    if experiment.uses_language_model:
        yield stage._replace(models=model_memory.player_use(experiment, worlds))


def _further_studies_stages(experiment: Experiment) -> Iterator[_Stage]:
    yield _Stage(
        "skills",
        ("skill", "random_skill", "skill_control"),
        "ppo.num_envs",
        network_memory.skill_bytes(experiment),
        models=model_memory.skill_writer_use(experiment),
    )
    yield _Stage(
        "CLIP",
        ("clip_policy", "clip_states", "clip_evaluation"),
        "ppo.num_envs",
        network_memory.clip_bytes(experiment),
        models=model_memory.clip_encoder_use(experiment),
    )
    yield _Stage(
        "preferences",
        ("preference_policy",),
        "preferences.budget",
        network_memory.preference_bytes(experiment),
        models=model_memory.judge_use(experiment),
    )


def _live_models(experiment: Experiment, arms: Iterable[str], worlds: int) -> list[ModelUse]:
    """Return the models that are loaded while these arms play."""
    if not any(live_labels_of(arm) for arm in arms):
        return []
    return model_memory.label_writer_use(experiment, worlds) + model_memory.labeller_use(experiment, worlds)


def _label_width(experiment: Experiment) -> int:
    if not experiment.dataset.labelled:
        return 0
    labeller = experiment.labeller
    if labeller.width:
        return labeller.width
    shape = shape_of(labeller.model, labeller.revision)
    return shape.width if shape else _USUAL_LABEL_WIDTH
