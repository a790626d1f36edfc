"""The CLIP-PPO study's assets are declared here, with their partitions, recipes and inputs.

A partition is an arm and a training seed, as in `lambda_0.1/2`.

The study asks whether aligning PPO's latents to CLIP's embeddings makes it more robust to disturbed frames. An *arm* is
one of the agents compared, and `lambda_0.1` is PPO with that weight on the alignment loss. `assets.registry` adds
`STUDY` to the graph.

A *recipe* is the settings that shape one partition. It is made from a `Pinned`, which is the experiment with the names
of its models and files resolved to their content. `X.part_of(y)` makes an `X` from the keys that it shares with `y`.
`without` puts keys that have no effect back to their defaults, so that changing them rebuilds nothing. A *clash* is a
set of settings that can't work together.
"""

from collections.abc import Iterator

from assets.main.conflicts import plain_ppo_clashes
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


def _policy_partitions(experiment: Experiment) -> list[str]:
    settings = experiment.section(ClipSettings)
    return [f"{arm}/{seed}" for arm in settings.arms for seed in settings.seeds]


def _settings_for_game(pinned: Pinned) -> ClipSettings:
    """Return the `clip` section. Only Procgen has levels, so for other games their keys are put at their defaults."""
    settings = pinned.experiment.section(ClipSettings)
    if family_of(pinned.env.name) == "procgen":
        return settings
    return settings.without("training_levels", "unseen_levels")


def _pinned_encoder(pinned: Pinned) -> EncoderSettings:
    encoder = pinned.experiment.section(ClipSettings).encoder
    name, model = pinned.resolve_model("clip.encoder", encoder.model, encoder.revision)
    return EncoderSettings(model=name, revision=model.revision)


def _policy_recipe(pinned: Pinned, partition: Partition) -> ClipRecipe:
    recipe = _recipe_from_scratch(pinned, partition)
    resumed_file = pinned.experiment.section(ClipSettings).resume
    if not resumed_file:
        return recipe

    name = pin_resumed(resumed_file, recipe)
    pinned.locations[name] = resumed_file
    return recipe.model_copy(update={"resume": name})


def _recipe_from_scratch(pinned: Pinned, partition: Partition) -> ClipRecipe:
    """Return a policy's recipe, without the settings that have no effect on its arm."""
    settings = _settings_for_game(pinned)
    arm = player_of(partition)
    has_alignment_loss = weight_of(arm) > 0
    uses_encoder = has_alignment_loss or arm == "frozen_clip"

    ppo = UpdateSettings.part_of(pinned.experiment.ppo).without("resets", "reset_ratio")
    if arm == "rainbow":
        ppo = ppo.with_only_step_keys("gamma")
    disturbance = settings.training
    if not disturbance.kinds:
        disturbance = disturbance.without("severity")

    return ClipRecipe(
        env=pinned.env,
        arm=arm,
        training_seed=seed_of(partition),
        ppo=ppo,
        frames=Frames.part_of(settings),
        training=disturbance,
        clip_rewards=settings.clip_rewards,
        alignment=Alignment.part_of(settings) if has_alignment_loss else None,
        encoder=_pinned_encoder(pinned) if uses_encoder else None,
        ppg=settings.ppg if arm == "ppg" else None,
        rainbow=settings.rainbow if arm == "rainbow" else None,
        resume=None,
    )


def _states_recipe(pinned: Pinned, _: Partition) -> StatesRecipe:
    settings = _settings_for_game(pinned)
    return StatesRecipe.part_of(
        settings,
        env=pinned.env,
        frames=Frames.part_of(settings),
        alignment=Targets.part_of(settings),
        encoder=_pinned_encoder(pinned),
    )


def _evaluation_recipe(pinned: Pinned, _: Partition) -> RobustnessRecipe:
    evaluation = EvaluationSettings.part_of(pinned.experiment.evaluation)
    return RobustnessRecipe.part_of(_settings_for_game(pinned), env=pinned.env, evaluation=evaluation)


def _checkpoint_bytes(sizing: Sizing) -> int:
    """Estimate a `clip_policy`'s size. Each snapshot comes with its optimiser."""
    feature_map_side = sizing.settings["frames"]["frame_size"] // 8 - 3
    parameters = 80_000 + 512 * 64 * feature_map_side**2  # the convolutions, and the dense layer after them
    weight_bytes = 4 * parameters
    snapshot_bytes = 4 * weight_bytes  # the weights, and for resuming those again with Adam's two moments
    snapshots = min(sizing.experiment.ppo.snapshots, sizing.experiment.ppo.updates)
    return 2 * snapshots * snapshot_bytes


def _clashes(experiment: Experiment) -> Iterator[Clash]:
    """Yield the settings that the study can't be run with."""
    game = experiment.env.name
    if experiment.section(ClipSettings).target == "text" and not has_descriptions(game):
        yield Clash(
            f"{game} has no descriptions to align to. Set clip.target to image. Those that have are MiniGrid's, "
            f"Craftax's, {', '.join(DESCRIBED_ATARI)}.",
            ("clip.target", "env.name"),
        )
    yield from plain_ppo_clashes(experiment)


_ASSETS = (
    AssetKind(
        name="clip_policy",
        description="An agent that learned from frames, for one arm and one seed, with checkpoints along the way.",
        op="ops.studies.clip.clip_policy",
        plays="frames",
        recipe_type=ClipRecipe,
        recipe=_policy_recipe,
        partitions=_policy_partitions,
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
        recipe=_evaluation_recipe,
        partitions=_policy_partitions,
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
        recipe=_states_recipe,
        preflight="ops.studies.clip.clip_states:try_out",
    ),
    AssetKind(
        name="clip_latents",
        description="A policy's latents on those states: what they retrieve, and what a linear probe reads.",
        op="ops.studies.clip.clip_latents",
        partitions=_policy_partitions,
        inputs=(Edge("clip_policy", same_partition=True), Edge("clip_states")),
    ),
    AssetKind(
        name="clip_report",
        description="The verdict on robustness, with curves, probes, similarity, sample frames and videos.",
        op="ops.studies.clip.report",
        code_version=4,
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
    paper="ops.studies.clip.paper",
    has_jax_worlds=False,
)
