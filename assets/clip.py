"""The CLIP-PPO study. A partition is `arm/seed`."""

from assets.main.partitions import Partition, player_of, seed_of
from assets.pinning import Pinned
from assets.settings import Experiment
from assets.spec import AssetKind, Edge, in_study
from ops.algorithms.ppo.settings import UpdateSettings
from ops.envs.families import family_of
from ops.evaluation.settings import EvaluationSettings
from ops.report.settings import ReportRecipe
from ops.settings import Settings
from ops.studies.clip.resuming import pin_resumed
from ops.studies.clip.settings import (
    CLIP,
    Alignment,
    ClipRecipe,
    ClipSettings,
    Frames,
    RobustnessRecipe,
    StatesRecipe,
    Targets,
    weight_of,
)


def _policies(experiment: Experiment) -> list[str]:
    return [f"{arm}/{seed}" for arm in experiment.clip.arms for seed in experiment.clip.seeds]


def _with_levels(pinned: Pinned) -> ClipSettings:
    """Only Procgen has any."""
    clip = pinned.experiment.clip
    return clip if family_of(pinned.env.name) == "procgen" else clip.without("training_levels", "unseen_levels")


def _frames(pinned: Pinned) -> Frames:
    return Frames.part_of(_with_levels(pinned))


def _policy(pinned: Pinned, partition: Partition) -> ClipRecipe:
    clip, arm = pinned.experiment.clip, player_of(partition)
    ppo = UpdateSettings.part_of(pinned.experiment.ppo).without("resets", "reset_ratio")
    return ClipRecipe(
        env=pinned.env,
        arm=arm,
        training_seed=seed_of(partition),
        ppo=ppo.only_steps("gamma") if arm == "rainbow" else ppo,
        frames=_frames(pinned),
        training=clip.training if clip.training.kinds else clip.training.without("severity"),
        clip_rewards=clip.clip_rewards,
        alignment=Alignment.part_of(clip) if weight_of(arm) else None,
        encoder=pinned.encoder if weight_of(arm) or arm == "frozen_clip" else None,
        ppg=clip.ppg if arm == "ppg" else None,
        rainbow=clip.rainbow if arm == "rainbow" else None,
        resume=None,
    )


def _resumed(pinned: Pinned, partition: Partition) -> ClipRecipe:
    recipe = _policy(pinned, partition)
    if file := pinned.experiment.clip.resume:
        pinned.locations[name := pin_resumed(file, recipe)] = file
        return recipe.model_copy(update={"resume": name})
    return recipe


def _states(pinned: Pinned, _: Partition) -> StatesRecipe:
    clip = _with_levels(pinned)
    return StatesRecipe.part_of(
        clip, env=pinned.env, frames=_frames(pinned), alignment=Targets.part_of(clip), encoder=pinned.encoder
    )


def _evaluation(pinned: Pinned, _: Partition) -> RobustnessRecipe:
    worlds = EvaluationSettings.part_of(pinned.experiment.evaluation)
    return RobustnessRecipe.part_of(_with_levels(pinned), env=pinned.env, evaluation=worlds)


KINDS = in_study(
    CLIP,
    AssetKind(
        name="clip_policy",
        description="An agent that learned from frames, for one arm and one seed, with checkpoints along the way.",
        op="ops.studies.clip.clip_policy",
        code_version=1,
        recipe_type=ClipRecipe,
        recipe=_resumed,
        partitions=_policies,
    ),
    AssetKind(
        name="clip_evaluation",
        description="Its episodes on the fixed worlds, clean and under each disturbance, and what it saw in training.",
        op="ops.studies.clip.clip_evaluation",
        code_version=2,
        recipe_type=RobustnessRecipe,
        recipe=_evaluation,
        partitions=_policies,
        inputs=(Edge("clip_policy", same_partition=True),),
    ),
    AssetKind(
        name="clip_states",
        description="States from random play, with their descriptions and embeddings.",
        op="ops.studies.clip.clip_states",
        code_version=2,
        recipe_type=StatesRecipe,
        recipe=_states,
    ),
    AssetKind(
        name="clip_latents",
        description="A policy's latents on those states: what they retrieve, and what a linear probe reads.",
        op="ops.studies.clip.clip_latents",
        code_version=1,
        recipe_type=Settings,
        recipe=lambda pinned, _: Settings(),
        partitions=_policies,
        inputs=(Edge("clip_policy", same_partition=True), Edge("clip_states")),
    ),
    AssetKind(
        name="clip_report",
        description="The verdict on robustness, with curves, probes, similarity, sample frames and videos.",
        op="ops.studies.clip.report",
        code_version=2,
        recipe_type=ReportRecipe,
        recipe=lambda pinned, _: ReportRecipe(),
        inputs=(Edge("clip_policy"), Edge("clip_evaluation"), Edge("clip_states"), Edge("clip_latents")),
        is_report=True,
    ),
)
