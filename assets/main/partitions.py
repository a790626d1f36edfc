"""These functions list the policies that an experiment trains, evaluates and films.

Each policy is a partition, whose key is `player/seed`, as in `real/0`. A player is an arm, an online arm such as
`online_real`, or a reference such as `ppo` or `random`.

An *arm* is one of the agents that the main study compares. Arms differ in what they get beside the observation, such as
a model's *labels*, which are its hidden states for the game's scenes. A *condition* is a change that a policy meets
only in evaluation, such as zeroed labels. The studies' declarations of their assets call these functions.
"""

from assets.settings import Experiment
from ops.algorithms.online.settings import SCRATCH
from ops.data.settings import GAME_REWARD
from ops.envs.settings import CRAFTAX_GAMES, INSTRUCTION_GAMES
from ops.evaluation.settings import STEERING, Start
from ops.llm.player.settings import PLAYER
from ops.policies.arms import ONLINE, ORACLE, labels_of, player_of, seed_of
from ops.studies.preferences.settings import PREFERENCES, PreferenceSettings
from ops.studies.skills.settings import SKILLS, SkillsSettings


def online_arms_from_scratch(experiment: Experiment) -> tuple[str, ...]:
    """Return the online arms if they start from scratch, and none if they fine-tune a policy."""
    return experiment.online.arms if experiment.online.start == SCRATCH else ()


def arms_on_stored_labels(experiment: Experiment) -> tuple[str, ...]:
    """Return the arms whose training reads stored labels or their statistics, if they use labels at all.

    A fine-tuned arm is not among them: it has what it needs from the policy that it starts from.
    """
    return (*experiment.awr.arms, *online_arms_from_scratch(experiment))


def offline_policies(experiment: Experiment) -> list[str]:
    """Return the partitions of `awr_policy`: each offline arm with each training seed."""
    return [f"{arm}/{seed}" for arm in experiment.awr.arms for seed in experiment.awr.seeds]


def online_policies(experiment: Experiment) -> list[str]:
    """Return the partitions of `online_policy`: each online arm with each training seed."""
    return [f"{arm}/{seed}" for arm in experiment.online.arms for seed in experiment.awr.seeds]


def preference_policies(experiment: Experiment) -> list[str]:
    """Return the partitions of `preference_policy`: each method with each seed.

    The main study has at most one, whose learned reward takes the place of the game's.
    """
    if experiment.study == PREFERENCES:
        settings = experiment.section(PreferenceSettings)
        return [f"{method}/{seed}" for method in settings.methods for seed in settings.seeds]
    if experiment.study == "main" and experiment.returns.reward != GAME_REWARD:
        return [experiment.returns.reward]
    return []


def policies_of_arms(experiment: Experiment) -> list[str]:
    """Return the offline policies and then the online ones, which are the partitions of `steering`."""
    return [*offline_policies(experiment), *(ONLINE + policy for policy in online_policies(experiment))]


def _learned_policies(experiment: Experiment) -> list[str]:
    """Return the offline policies, the online ones, and PPO's if anything uses it."""
    policies = policies_of_arms(experiment)
    if experiment.dataset.is_played_by("ppo") or ORACLE.name in experiment.awr.arms or teacher_starts(experiment):
        policies.append("ppo/0")
    return policies


def teacher_starts(experiment: Experiment) -> dict[str, Start]:
    """Return the starts that PPO plays up to, by their partitions of `starts`: a condition's name, or `steering`."""
    starts = {name: condition.start for name, condition in experiment.evaluation.conditions.items()}
    if experiment.steering.behaviours and experiment.steering.start.has_teacher:
        starts[STEERING] = experiment.steering.start
    return {name: start for name, start in starts.items() if start.has_teacher}


def policies_with_snapshots(experiment: Experiment) -> list[str]:
    """Return the policies that keep checkpoints from along their training. An imported PPO agent has none."""
    policies = _learned_policies(experiment)
    if experiment.ppo.checkpoint:
        return [policy for policy in policies if policy != "ppo/0"]
    return policies


def evaluated_policies(experiment: Experiment) -> list[str]:
    """Return the partitions of `evaluation`: the learned policies, and then the references that give the scale."""
    if experiment.study != "main":
        compares_with_ppo = experiment.study == SKILLS and experiment.section(SkillsSettings).against_ppo
        return ["ppo/0"] if compares_with_ppo else []

    policies = _learned_policies(experiment)
    if experiment.uses_language_model:
        policies.append(f"{PLAYER}/0")
    if experiment.dataset.is_played_by(SKILLS):
        policies.append(f"{SKILLS}/0")
    policies.append("random/0")
    return policies


def policies_under_conditions(experiment: Experiment) -> list[str]:
    """Return the partitions of `evaluation_condition`, whose keys are `player/condition/seed`.

    The language model is left out, since it is slow and has its own prompt.
    """
    policies = [policy for policy in evaluated_policies(experiment) if player_of(policy) != PLAYER]
    conditions = experiment.evaluation.conditions
    return [f"{player_of(policy)}/{condition}/{seed_of(policy)}" for condition in conditions for policy in policies]


def policy_of(partition: str | None) -> str:
    """Return the `player/seed` of an evaluation's partition, without any condition."""
    return f"{player_of(partition)}/{seed_of(partition)}"


def condition_in(partition: str | None) -> str | None:
    """Return the condition in a `player/condition/seed` partition, or None for a plain `player/seed`."""
    parts = str(partition).split("/")
    return parts[1] if len(parts) > 2 else None


def filmed_policies(experiment: Experiment) -> list[str]:
    """Return the partitions of `video`, of which there is one or none."""
    choice = experiment.evaluation.video
    if choice == "none":
        return []
    if choice != "auto":
        return [choice]

    if experiment.env.name not in (*CRAFTAX_GAMES, *INSTRUCTION_GAMES):  # only Craftax is sure to have frames
        return []
    return sorted(_learned_policies(experiment), key=_cost_of_filming)[:1]


def _cost_of_filming(policy: str) -> int:
    """Rank PPO first, then the arms that need no model, and then those that do."""
    if policy == "ppo/0":
        return 0
    return 1 if labels_of(player_of(policy)) is None else 2
