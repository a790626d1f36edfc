"""Which policies an experiment trains, evaluates and films. A partition is `player/seed`."""

from assets.settings import Experiment
from ops.algorithms.online.settings import SCRATCH
from ops.data.settings import GAME
from ops.envs.settings import GAMES, INSTRUCTION_GAMES
from ops.llm.player.settings import PLAYER
from ops.policies.arms import ONLINE, ORACLE, labels_of, player_of, seed_of
from ops.studies.preferences.settings import PREFERENCES, PreferenceSettings
from ops.studies.skills.settings import SKILLS, SkillsSettings


def arms_on_stored_labels(experiment: Experiment) -> tuple[str, ...]:
    """A fine-tuned arm is not among them: it has what it needs from the policy that it starts from."""
    return (*experiment.awr.arms, *experiment.online.arms * (experiment.online.start == SCRATCH))


def offline_policies(experiment: Experiment) -> list[str]:
    return [f"{arm}/{seed}" for arm in experiment.awr.arms for seed in experiment.awr.seeds]


def online_policies(experiment: Experiment) -> list[str]:
    return [f"{arm}/{seed}" for arm in experiment.online.arms for seed in experiment.awr.seeds]


def preference_policies(experiment: Experiment) -> list[str]:
    """In the main study, only the one whose reward takes the game's place."""
    if experiment.study == PREFERENCES:
        settings = experiment.section(PreferenceSettings)
        return [f"{method}/{seed}" for method in settings.methods for seed in settings.seeds]
    return [experiment.returns.reward] * (experiment.study == "main" and experiment.returns.reward != GAME)


def learners(experiment: Experiment) -> list[str]:
    online = [ONLINE + policy for policy in online_policies(experiment)]
    has_ppo = experiment.dataset.is_played_by("ppo") or ORACLE.name in experiment.awr.arms
    return [*offline_policies(experiment), *online, *["ppo/0"] * has_ppo]


def with_snapshots(experiment: Experiment) -> list[str]:
    return [policy for policy in learners(experiment) if not (policy == "ppo/0" and experiment.ppo.checkpoint)]


def evaluated(experiment: Experiment) -> list[str]:
    if experiment.study != "main":
        return ["ppo/0"] * (experiment.study == SKILLS and experiment.section(SkillsSettings).against_ppo)
    references = [
        *[f"{PLAYER}/0"] * experiment.uses_language_model,
        *[f"{SKILLS}/0"] * experiment.dataset.is_played_by(SKILLS),
        "random/0",
    ]
    return [*learners(experiment), *references]


def under_conditions(experiment: Experiment) -> list[str]:
    """Each is `player/condition/seed`. The language model is left out, since it is slow and has its own prompt."""
    policies = [policy for policy in evaluated(experiment) if player_of(policy) != PLAYER]
    names = experiment.evaluation.conditions
    return [f"{player_of(policy)}/{name}/{seed_of(policy)}" for name in names for policy in policies]


def policy_of(partition: str | None) -> str:
    """Without its condition, if it has one."""
    return f"{player_of(partition)}/{seed_of(partition)}"


def condition_in(partition: str | None) -> str | None:
    return next(iter(str(partition).split("/")[1:-1]), None)


def filmed(experiment: Experiment) -> list[str]:
    """One or none. `auto` takes a policy that needs no model, and only Craftax is sure to have frames."""
    if (chosen := experiment.evaluation.video) != "auto":
        return [] if chosen == "none" else [chosen]
    by_cost = sorted(learners(experiment), key=lambda key: (key != "ppo/0", labels_of(player_of(key)) is not None))
    return by_cost[:1] if experiment.env.name in (*GAMES, *INSTRUCTION_GAMES) else []
