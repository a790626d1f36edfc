"""Picking out of an experiment the settings that shape one partition of an asset."""

from assets.main.partitions import condition_in
from assets.pinning import Pinned
from assets.spec import Partition
from ops.algorithms.offline.settings import CLONING_VALUES_EVERY, AwrRecipe, ShuffledSettings, TrainingSettings
from ops.algorithms.online.settings import SCRATCH, FreshNetwork, OnlineRecipe, OnlineTraining
from ops.algorithms.ppo.settings import GivenPolicyRecipe, PpoRecipe
from ops.data.imports.settings import RecordedRecipe
from ops.data.settings import AdoptedRecipe, ShardSettings, TrajectoriesRecipe
from ops.envs.settings import EnvSettings
from ops.evaluation.settings import ConditionRecipe, EvaluationRecipe, EvaluationSettings
from ops.llm.labels.settings import LabellerSpec, LabelsRecipe
from ops.llm.player.settings import PLAYER, PlayerSpec
from ops.policies.arms import ARMS, MODEL, ONLINE, Arm, SecondInput, live_labels_of, player_of, seed_of
from resources.errors import BadInput


def ppo(pinned: Pinned, _: Partition) -> PpoRecipe | GivenPolicyRecipe:
    if checkpoint := pinned.ppo_checkpoint:
        return GivenPolicyRecipe(env=pinned.env, checkpoint=checkpoint)
    return trained_ppo(pinned)


def trained_ppo(pinned: Pinned) -> PpoRecipe:
    stated = pinned.experiment.ppo
    used = stated.without("bonus_weight", "bonus_learning_rate") if stated.bonus == "none" else stated
    return PpoRecipe(seed=pinned.experiment.seed, env=pinned.env, ppo=used)


def trajectories(pinned: Pinned, shard: Partition) -> TrajectoriesRecipe | AdoptedRecipe:
    if imported := pinned.experiment.dataset.imported_shards.get(str(shard)):
        if (source := imported.recipe).other_game:
            return AdoptedRecipe(env=pinned.env, other_game=source.other_game)
        return AdoptedRecipe(
            env=source.game.env if isinstance(source, RecordedRecipe) else EnvSettings(name=source.environment)
        )
    dataset = ShardSettings.part_of(pinned.experiment.dataset)
    player = pinned.experiment.dataset.played_by
    return TrajectoriesRecipe(
        seed=pinned.experiment.seed,
        env=pinned.described_env if player == "player" else pinned.env,
        dataset=dataset if player == "ppo" and not pinned.ppo_checkpoint else dataset.without("checkpoints"),
        shard=int(str(shard)),
        llm=pinned.player if player == "player" else None,
    )


def hidden_states(pinned: Pinned, shard: Partition) -> LabelsRecipe:
    dataset = pinned.experiment.dataset
    labeller = pinned.labeller.for_saving()
    if kept := dataset.keeps_labels_of(shard):
        width = dataset.imported_shards[str(shard)].recipe.label_width
        if labeller.width != width or labeller.layers:
            raise BadInput(
                f"dataset.keep_labels: the imported hidden states are one layer, {width} wide. Set labeller to the "
                f"model that made them, with no labeller.layers. {labeller.model} is {labeller.width} wide.",
                field="dataset.keep_labels",
            )
    return LabelsRecipe(labeller=labeller, kept=kept)


def awr(pinned: Pinned, partition: Partition) -> AwrRecipe:
    arm = ARMS[player_of(partition)]
    has_input = arm.second_input is not SecondInput.NONE
    settings = ShuffledSettings if arm.second_input is SecondInput.SHUFFLED else TrainingSettings
    own = settings.part_of(pinned.experiment.awr, learner=pinned.learner)
    own = (own if arm.is_weighted else own.without("critic", "learner")).in_effect()
    return AwrRecipe.model_validate(
        {
            "env": pinned.described_env if arm.live_labels else pinned.env,
            "awr": own if has_input else own.without("fusion"),
            "arm": arm.name,
            "training_seed": seed_of(partition),
            "label_width": _label_width(pinned, arm),
            "snapshots": pinned.experiment.evaluation.curve,
            "values_every": 1 if arm.is_weighted else CLONING_VALUES_EVERY,
        }
    )


def _label_width(pinned: Pinned, arm: Arm) -> int | None:
    if arm.second_input in (SecondInput.NONE, SecondInput.TEACHER):
        return None
    return pinned.labeller_of(arm.labels or MODEL).width


def online(pinned: Pinned, partition: Partition) -> OnlineRecipe:
    offline, network = awr(pinned, partition), None
    if pinned.experiment.online.start == SCRATCH:
        bank = dict(offline.awr).get("shuffle_bank")
        network = FreshNetwork.part_of(offline.awr, label_width=offline.label_width, shuffle_bank=bank)
    return OnlineRecipe.part_of(
        offline,
        online=OnlineTraining.part_of(pinned.experiment.online, start=pinned.online_start),
        network=network,
        labeller=_live_labeller(pinned, ONLINE + offline.arm),
    )


def evaluation(pinned: Pinned, partition: Partition) -> EvaluationRecipe:
    player = player_of(partition)
    is_greedy = pinned.experiment.evaluation.actions == "greedy"
    return EvaluationRecipe(
        env=pinned.described_env if player == PLAYER or live_labels_of(player) else pinned.env,
        evaluation=EvaluationSettings.part_of(pinned.experiment.evaluation),
        player=player,
        training_seed=seed_of(partition),
        labeller=_live_labeller(pinned, player),
        notes_unseen_texts=live_labels_of(player) is not None,
        llm=PlayerSpec.part_of(pinned.player, **{"temperature": 0} if is_greedy else {}) if player == PLAYER else None,
    )


def condition(pinned: Pinned, partition: Partition) -> ConditionRecipe:
    trained, name = evaluation(pinned, partition), str(condition_in(partition))
    return ConditionRecipe.part_of(trained, condition=pinned.condition(name, trained.env, trained.labeller))


def _live_labeller(pinned: Pinned, player: str) -> LabellerSpec | None:
    if (labels := live_labels_of(player)) is None:
        return None
    return pinned.labeller_of(labels, pinned.start_labeller if player.startswith(ONLINE) else None).for_using()
