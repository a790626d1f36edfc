"""The CLIP-PPO study. A partition is `arm/seed`."""

from collections.abc import Iterator

from assets.main.conflicts import with_plain_ppo
from assets.pinning import Pinned
from assets.settings import Experiment
from assets.spec import AssetKind, Clash, Edge, Partition, Sizing, Study, always_a_path, is_model_folder
from ops.algorithms.settings import UpdateSettings
from ops.envs.settings import DESCRIBED_ATARI, family_of, has_descriptions
from ops.evaluation.settings import EPISODES, EvaluationSettings
from ops.policies.arms import player_of, seed_of
from ops.studies.clip.resuming import pin_resumed
from ops.studies.clip.settings import (
    CLIP,
    Alignment,
    ClipRecipe,
    ClipSettings,
    EncoderSettings,
    Frames,
    RobustnessRecipe,
    StatesRecipe,
    Targets,
    weight_of,
)


def _policies(experiment: Experiment) -> list[str]:
    clip = experiment.section(ClipSettings)
    return [f"{arm}/{seed}" for arm in clip.arms for seed in clip.seeds]


def _with_levels(pinned: Pinned) -> ClipSettings:
    """Only Procgen has any."""
    clip = pinned.experiment.section(ClipSettings)
    return clip if family_of(pinned.env.name) == "procgen" else clip.without("training_levels", "unseen_levels")


def _frames(pinned: Pinned) -> Frames:
    return Frames.part_of(_with_levels(pinned))


def _encoder(pinned: Pinned) -> EncoderSettings:
    encoder = pinned.experiment.section(ClipSettings).encoder
    name, model = pinned.resolve("clip.encoder", encoder.model, encoder.revision)
    return EncoderSettings(model=name, revision=model.revision)


def _policy(pinned: Pinned, partition: Partition) -> ClipRecipe:
    clip, arm = pinned.experiment.section(ClipSettings), player_of(partition)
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
        encoder=_encoder(pinned) if weight_of(arm) or arm == "frozen_clip" else None,
        ppg=clip.ppg if arm == "ppg" else None,
        rainbow=clip.rainbow if arm == "rainbow" else None,
        resume=None,
    )


def _resumed(pinned: Pinned, partition: Partition) -> ClipRecipe:
    recipe = _policy(pinned, partition)
    if file := pinned.experiment.section(ClipSettings).resume:
        pinned.locations[name := pin_resumed(file, recipe)] = file
        return recipe.model_copy(update={"resume": name})
    return recipe


def _states(pinned: Pinned, _: Partition) -> StatesRecipe:
    clip = _with_levels(pinned)
    return StatesRecipe.part_of(
        clip, env=pinned.env, frames=_frames(pinned), alignment=Targets.part_of(clip), encoder=_encoder(pinned)
    )


def _evaluation(pinned: Pinned, _: Partition) -> RobustnessRecipe:
    worlds = EvaluationSettings.part_of(pinned.experiment.evaluation)
    return RobustnessRecipe.part_of(_with_levels(pinned), env=pinned.env, evaluation=worlds)


def _checkpoint_bytes(of: Sizing) -> int:
    """Each snapshot comes with its optimiser."""
    weights = 4 * (80_000 + 512 * 64 * (of.settings["frames"]["frame_size"] // 8 - 3) ** 2)
    return 2 * 4 * min(of.experiment.ppo.snapshots, of.experiment.ppo.updates) * weights


def _clashes(experiment: Experiment) -> Iterator[Clash]:
    if experiment.section(ClipSettings).target == "text" and not has_descriptions(game := experiment.env.name):
        yield Clash(
            f"{game} has no descriptions to align to. Set clip.target to image. Those that have are MiniGrid's, "
            f"Craftax's, {', '.join(DESCRIBED_ATARI)}.",
            ("clip.target", "env.name"),
        )
    yield from with_plain_ppo(experiment)


_ASSETS = (
    AssetKind(
        name="clip_policy",
        description="An agent that learned from frames, for one arm and one seed, with checkpoints along the way.",
        op="ops.studies.clip.clip_policy",
        plays="frames",
        recipe_type=ClipRecipe,
        recipe=_resumed,
        partitions=_policies,
        size=_checkpoint_bytes,
        scales_with=("ppo.total_steps",),
        preflight="ops.studies.clip.clip_policy:try_out",
        checks="ops.checks:POLICY",
        is_checkpoint=True,
    ),
    AssetKind(
        name="clip_evaluation",
        description="Its episodes on the fixed worlds, clean and under each disturbance, and what it saw in training.",
        op="ops.studies.clip.clip_evaluation",
        plays="frames",
        code_version=2,
        recipe_type=RobustnessRecipe,
        recipe=_evaluation,
        partitions=_policies,
        inputs=(Edge("clip_policy", same_partition=True),),
        episodes_file=EPISODES,
        results="ops.studies.clip.clip_evaluation:clean_results",
    ),
    AssetKind(
        name="clip_states",
        description="States from random play, with their descriptions and embeddings.",
        op="ops.studies.clip.clip_states",
        plays="frames",
        code_version=2,
        recipe_type=StatesRecipe,
        recipe=_states,
        preflight="ops.studies.clip.clip_states:try_out",
    ),
    AssetKind(
        name="clip_latents",
        description="A policy's latents on those states: what they retrieve, and what a linear probe reads.",
        op="ops.studies.clip.clip_latents",
        partitions=_policies,
        inputs=(Edge("clip_policy", same_partition=True), Edge("clip_states")),
    ),
    AssetKind(
        name="clip_report",
        description="The verdict on robustness, with curves, probes, similarity, sample frames and videos.",
        op="ops.studies.clip.report",
        code_version=3,
        inputs=(Edge("clip_policy"), Edge("clip_evaluation"), Edge("clip_states"), Edge("clip_latents")),
        is_report=True,
        plots="ops.studies.clip.report:plots_of",
    ),
)


STUDY = Study(
    name=CLIP,
    settings=ClipSettings,
    description="CLIP-PPO. It trains with `ppo`'s settings, but not its network.",
    assets=_ASSETS,
    clashes=_clashes,
    paths={"clip.resume": always_a_path, "clip.encoder.model": is_model_folder},
    policy_loader="ops.studies.clip.envs:ClipLoader",
    results_table="ops.studies.clip.results:results_table",
    has_jax_worlds=False,
)
