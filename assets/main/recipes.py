"""These functions make the main study's recipes: the settings that shape one partition of an asset.

A fingerprint covers the whole recipe. So a setting that has no effect on a partition is left out of its recipe, or is
put back to its default with `without`.

A *fingerprint* is the hash that decides whether a partition is built again. Each public function is given a `Pinned`,
which is the experiment with the names of its models and files resolved to their content. `X.part_of(y)` makes an `X`
from the keys that it shares with `y`.

The *labeller* is the model that reads a prompt about the game and gives a vector, its *label*. An *arm* is one of the
agents compared, and a *player* is anything that is evaluated: an arm, PPO, random play or a language model (`PLAYER`).
*Live* labels are made as a policy plays. A *shard* is one piece of the dataset, with a number of episodes.
"""

from assets.main.partitions import condition_in, teacher_starts
from assets.pinning import Pinned
from assets.spec import Partition
from ops.algorithms.offline.settings import CLONING_VALUES_EVERY, AwrRecipe, ShuffledSettings, TrainingSettings
from ops.algorithms.online.settings import SCRATCH, FreshNetwork, OnlineRecipe, OnlineTraining
from ops.algorithms.ppo.settings import GivenPolicyRecipe, PpoRecipe, PpoSettings
from ops.data.imports.settings import ImportedShard, RecordedRecipe
from ops.data.settings import AdoptedRecipe, ReturnsRecipe, ShardSettings, TrajectoriesRecipe
from ops.envs.settings import EnvSettings
from ops.evaluation.settings import (
    BehavioursRecipe,
    ConditionRecipe,
    CurveRecipe,
    EvaluationRecipe,
    EvaluationSettings,
    StartsRecipe,
    SteeringRecipe,
    VideoRecipe,
)
from ops.llm.labels.settings import LabellerSpec, LabelsRecipe, WritingsRecipe
from ops.llm.player.settings import PLAYER, PlayerSpec
from ops.llm.text.settings import PromptsRecipe
from ops.policies.arms import ARMS, MODEL, ONLINE, Arm, SecondInput, labels_of, live_labels_of, player_of, seed_of
from ops.probes.settings import ProbesRecipe
from ops.report.settings import ReportRecipe
from resources.errors import BadInput


def ppo(pinned: Pinned, _: Partition) -> PpoRecipe | GivenPolicyRecipe:
    """Return the recipe of `ppo_policy`, which either trains an agent or takes the one in `ppo.checkpoint`."""
    if pinned.ppo_checkpoint:
        return GivenPolicyRecipe(env=pinned.env, checkpoint=pinned.ppo_checkpoint)
    return trained_ppo(pinned)


def trained_ppo(pinned: Pinned) -> PpoRecipe:
    """Return the recipe that trains a PPO agent with the experiment's settings."""
    settings = PpoSettings.part_of(pinned.experiment.ppo, encoder=pinned.ppo_encoder)
    if settings.bonus == "none":
        settings = settings.without("bonus_weight", "bonus_learning_rate")
    return PpoRecipe(seed=pinned.experiment.seed, env=pinned.env, ppo=settings)


def trajectories(pinned: Pinned, shard: Partition) -> TrajectoriesRecipe | AdoptedRecipe:
    """Return the recipe of one shard of `trajectories`, which is either played or adopted from an import."""
    dataset = pinned.experiment.dataset
    imported = dataset.imported_shards.get(str(shard))
    if imported:
        return _adopted_shard(pinned, imported)

    is_played_by_model = dataset.played_by == "player"
    env = pinned.described_env if is_played_by_model else pinned.env

    shard_settings = ShardSettings.part_of(dataset)
    has_snapshots = dataset.played_by == "ppo" and not pinned.ppo_checkpoint
    if not has_snapshots:
        shard_settings = shard_settings.without("checkpoints")

    return TrajectoriesRecipe(
        seed=pinned.experiment.seed,
        env=env,
        dataset=shard_settings,
        shard=int(str(shard)),
        llm=pinned.player if is_played_by_model else None,
    )


def _adopted_shard(pinned: Pinned, imported: ImportedShard) -> AdoptedRecipe:
    source = imported.recipe
    if source.other_game:
        return AdoptedRecipe(env=pinned.env, other_game=source.other_game)
    if isinstance(source, RecordedRecipe):
        return AdoptedRecipe(env=source.game.env)
    return AdoptedRecipe(env=EnvSettings(name=source.environment))


def returns(pinned: Pinned, _: Partition) -> ReturnsRecipe:
    """Return the recipe of `returns`, which is the same for every shard."""
    return ReturnsRecipe(returns=pinned.experiment.returns)


def prompts(pinned: Pinned, _: Partition) -> PromptsRecipe:
    """Return the recipe of `prompts`, which depends on the template and not on the model."""
    return PromptsRecipe(env=pinned.described_env, labeller=pinned.prompts)


def writings(pinned: Pinned, _: Partition) -> WritingsRecipe:
    """Return the recipe of `writings`, which depends on the writer and not on the labeller that reads it."""
    return WritingsRecipe(writer=pinned.writer, extract=pinned.experiment.labeller.extract)


def generations(pinned: Pinned, _: Partition) -> LabelsRecipe:
    """Return the recipe of `generations`, which is the same for every layer and pooling."""
    return LabelsRecipe(labeller=pinned.labeller.for_generating())


def hidden_states(pinned: Pinned, shard: Partition) -> LabelsRecipe:
    """Return the recipe of one shard of `hidden_states`, which are computed or else kept from an import."""
    dataset = pinned.experiment.dataset
    labeller = pinned.labeller.for_saving()
    is_kept = dataset.keeps_labels_of(shard)
    if is_kept:
        width = dataset.imported_shards[str(shard)].recipe.label_width
        if labeller.width != width or labeller.layers:
            raise BadInput(
                f"dataset.keep_labels: the imported hidden states are one layer, {width} wide. Set labeller to the "
                f"model that made them, with no labeller.layers. {labeller.model} is {labeller.width} wide.",
                field="dataset.keep_labels",
            )
    return LabelsRecipe(labeller=labeller, kept=is_kept)


def probes(pinned: Pinned, _: Partition) -> ProbesRecipe:
    """Return the recipe of `probes`, which read the layer that the policies use."""
    return ProbesRecipe(probes=pinned.experiment.probes, labeller=pinned.labeller.for_using())


def awr(pinned: Pinned, partition: Partition) -> AwrRecipe:
    """Return the recipe of `awr_policy`, for the arm and training seed in `partition`."""
    arm = ARMS[player_of(partition)]
    training = _training_settings(pinned, arm)
    return AwrRecipe.model_validate(
        {
            "env": pinned.described_env if arm.live_labels else pinned.env,
            "awr": training,
            "arm": arm.name,
            "training_seed": seed_of(partition),
            "label_width": _label_width(pinned, arm),
            "snapshots": pinned.experiment.evaluation.curve,
            "values_every": 1 if training.is_weighted(arm) else CLONING_VALUES_EVERY,
        }
    )


def _training_settings(pinned: Pinned, arm: Arm) -> TrainingSettings:
    """Return the part of the section `awr` that has an effect on this arm."""
    settings_type = ShuffledSettings if arm.second_input is SecondInput.SHUFFLED else TrainingSettings
    training = settings_type.part_of(pinned.experiment.awr, encoder=pinned.awr_encoder, learner=pinned.learner)
    if not arm.is_weighted:
        training = training.without("critic", "learner")
    training = training.in_effect()
    if arm.second_input is SecondInput.NONE:
        training = training.without("fusion")
    if arm.labels is None:
        training = training.without("label_dropout")
    return training


def _label_width(pinned: Pinned, arm: Arm) -> int | None:
    if arm.second_input in (SecondInput.NONE, SecondInput.TEACHER):
        return None
    return pinned.labeller_of(arm.labels or MODEL).width  # the arm `zero` gets as many zeros as the model has values


def online(pinned: Pinned, partition: Partition) -> OnlineRecipe:
    """Return the recipe of `online_policy`, which takes its game, arm and network from the offline recipe."""
    offline = awr(pinned, partition)
    network = None  # a fine-tuned policy keeps the network that it starts from
    if pinned.experiment.online.start == SCRATCH:
        shuffle_bank = dict(offline.awr).get("shuffle_bank")
        network = FreshNetwork.part_of(offline.awr, label_width=offline.label_width, shuffle_bank=shuffle_bank)

    return OnlineRecipe.part_of(
        offline,
        online=OnlineTraining.part_of(pinned.experiment.online, start=pinned.online_start),
        network=network,
        labeller=_live_labeller(pinned, ONLINE + offline.arm),
    )


def evaluation(pinned: Pinned, partition: Partition) -> EvaluationRecipe:
    """Return the recipe of `evaluation`, for the player and training seed in `partition`."""
    player = player_of(partition)
    is_language_model = player == PLAYER
    reads_labels = live_labels_of(player) is not None
    return EvaluationRecipe(
        env=pinned.described_env if is_language_model or reads_labels else pinned.env,
        evaluation=evaluation_settings(pinned, has_labels=labels_of(player) is not None),
        player=player,
        training_seed=seed_of(partition),
        labeller=_live_labeller(pinned, player),
        notes_unseen_texts=reads_labels,
        llm=_evaluated_language_model(pinned) if is_language_model else None,
    )


def evaluation_settings(pinned: Pinned, *, has_labels: bool) -> EvaluationSettings:
    """Return the part of the section `evaluation` that has an effect on a player with labels, or on one without."""
    settings = EvaluationSettings.part_of(pinned.experiment.evaluation)
    return settings if has_labels else settings.without("guidance")


def _evaluated_language_model(pinned: Pinned) -> PlayerSpec:
    if pinned.experiment.evaluation.actions == "greedy":
        return PlayerSpec.part_of(pinned.player, temperature=0)
    return PlayerSpec.part_of(pinned.player)


def _live_labeller(pinned: Pinned, player: str) -> LabellerSpec | None:
    """Return the labeller that a player reads while it plays, or None if it reads none."""
    return _labeller_of_training(pinned, player) if live_labels_of(player) else None


def _labeller_of_training(pinned: Pinned, player: str) -> LabellerSpec | None:
    """Return the labeller whose labels a player was trained on, even if shuffled, or None if there is none."""
    labels = labels_of(player)
    if labels is None:
        return None
    trained = pinned.start_labeller if player.startswith(ONLINE) else None
    return pinned.labeller_of(labels, trained).for_using()


def condition(pinned: Pinned, partition: Partition) -> ConditionRecipe:
    """Return the recipe of `evaluation_condition`: a policy's plain evaluation, and what the condition changes."""
    plain = evaluation(pinned, partition)
    changes = pinned.condition(str(condition_in(partition)), plain.env, plain.labeller)
    return ConditionRecipe.part_of(plain, condition=changes)


def starts(pinned: Pinned, partition: Partition) -> StartsRecipe:
    """Return the recipe of `starts`, for the condition that `partition` names or else for the test of steering."""
    name = str(partition)
    teacher_steps = teacher_starts(pinned.experiment)[name].teacher_steps
    if name in pinned.experiment.evaluation.conditions:
        return starts_in(pinned.condition(name, pinned.env, prompts=None).env, pinned, teacher_steps)

    recipe = starts_in(pinned.env, pinned, teacher_steps)
    return StartsRecipe.part_of(recipe, evaluation=_for_steering(recipe.evaluation, pinned))


def starts_in(env: EnvSettings, pinned: Pinned, teacher_steps: tuple[int, ...]) -> StartsRecipe:
    """Return the recipe for the teacher to play the first steps of the evaluation worlds of `env`."""
    settings = evaluation_settings(pinned, has_labels=False).without("actions", "max_steps")
    return StartsRecipe(env=env.without_scenes(), evaluation=settings, teacher_steps=teacher_steps)


def steering(pinned: Pinned, partition: Partition) -> SteeringRecipe:
    """Return the recipe of `steering`. An arm that was trained on shuffled labels is given the true ones here."""
    plain = evaluation(pinned, partition)
    return SteeringRecipe.part_of(
        plain,
        env=pinned.described_env,  # a measure may read scenes
        evaluation=_for_steering(plain.evaluation, pinned),
        labeller=_labeller_of_training(pinned, plain.player),
        notes_unseen_texts=False,
        steering=pinned.steering,
    )


def _for_steering(settings: EvaluationSettings, pinned: Pinned) -> EvaluationSettings:
    """Return these settings for the test of steering, which has a number of worlds and a length apart."""
    return EvaluationSettings.part_of(settings.without("max_steps"), episodes=pinned.experiment.steering.worlds)


def behaviours(pinned: Pinned, _: Partition) -> BehavioursRecipe:
    """Return the recipe of `behaviours`, which depends on their measures and not on their wordings."""
    measured = tuple(behaviour.without("wordings") for behaviour in pinned.steering.behaviours)
    return BehavioursRecipe(env=pinned.described_env, behaviours=measured, best_share=pinned.experiment.awr.best_share)


def curve(pinned: Pinned, partition: Partition) -> CurveRecipe:
    """Return the recipe of `evaluation_curve`: a policy's evaluation, and how many checkpoints get it."""
    return CurveRecipe.part_of(evaluation(pinned, partition), points=pinned.experiment.evaluation.curve)


def video(pinned: Pinned, partition: Partition) -> VideoRecipe:
    """Return the recipe of `video`, which plays as the policy's evaluation does."""
    return VideoRecipe.part_of(evaluation(pinned, partition), notes_unseen_texts=False)


def report(pinned: Pinned, _: Partition) -> ReportRecipe:
    """Return the recipe of `report`: the part of the section `evaluation` that shapes the verdict."""
    return ReportRecipe.part_of(pinned.experiment.evaluation)
