"""The preferences study. A partition is `method/seed`."""

from collections.abc import Iterator

from assets.main.conflicts import with_plain_ppo
from assets.main.partitions import preference_policies
from assets.pinning import Pinned
from assets.settings import Experiment
from assets.spec import AssetKind, Clash, Edge, Partition, Study, is_model_folder
from ops.algorithms.settings import UpdateSettings
from ops.envs.settings import GAMES, PIXEL_GAMES, has_descriptions, usual_time_limit
from ops.evaluation.settings import EPISODES, EvaluationSettings
from ops.policies.arms import player_of, seed_of
from ops.studies.preferences.settings import (
    ON_TRUE_REWARD,
    PREFERENCES,
    JudgeSettings,
    Measuring,
    PreferenceRecipe,
    PreferenceSettings,
    Reporting,
    TrueReturnRecipe,
    learner_of,
)


def _policy(pinned: Pinned, partition: Partition) -> PreferenceRecipe:
    settings = pinned.experiment.section(PreferenceSettings)
    ppo = pinned.experiment.ppo
    method = player_of(partition)
    is_taught = method not in ON_TRUE_REWARD
    asks_a_model = is_taught and settings.teacher == "model"
    is_sac = learner_of(method) == "sac"
    return PreferenceRecipe.part_of(
        ppo,
        env=pinned.env,
        arm=method,
        training_seed=seed_of(partition),
        ppo=ppo.only_steps() if is_sac else UpdateSettings.part_of(ppo).without("resets", "reset_ratio"),
        measuring=Measuring.part_of(settings),
        sac=settings.sac if is_sac else None,
        feedback=settings.in_effect() if is_taught else None,
        judge=JudgeSettings.part_of(settings.model, **pinned.chat("teacher", settings.model)) if asks_a_model else None,
        direct=settings.direct if method.startswith("direct") else None,
        judge_version=2 if asks_a_model else 1,
    )


def _evaluated(experiment: Experiment) -> list[str]:
    return [*preference_policies(experiment), "random/0"]


def _clashes(experiment: Experiment) -> Iterator[Clash]:
    settings, env = experiment.section(PreferenceSettings), experiment.env
    if experiment.study == PREFERENCES:
        yield from with_plain_ppo(experiment)
    if env.name in PIXEL_GAMES:
        problem = f"a reward is learned from vectors, and {env.name} has frames. Use {GAMES[env.name].symbolic}."
        yield Clash(problem, ("env.name", "returns.reward"))
    if set(map(player_of, preference_policies(experiment))) <= set(ON_TRUE_REWARD):
        return
    if settings.segment_steps > (limit := env.time_limit or usual_time_limit(env.name) or settings.segment_steps):
        problem = f"preferences.segment_steps is longer than an episode, which has {limit} steps. Lower it."
        yield Clash(problem, ("preferences.segment_steps", "env.time_limit", "env.name"))
    totals = list(settings.rounds(experiment.ppo).values())
    if max(totals, default=0) < settings.budget:
        keys = ("budget", "pairs", "last_pairs", "pieces", "schedule", "round_steps", "pretraining_steps")
        yield Clash(
            f"preferences.budget is {settings.budget}, but the {len(totals)} rounds that fit in ppo.total_steps ask "
            f"for {max(totals, default=0)} pairs. Lower it, or have more rounds or more pairs in each.",
            (*(f"preferences.{key}" for key in keys), "ppo.total_steps"),
        )
    if settings.teacher == "model" and settings.model.inputs == "text" and not has_descriptions(env.name):
        problem = f"{env.name} has no descriptions. Set preferences.model.inputs to image, with a vision model."
        yield Clash(problem, ("preferences.model.inputs", "preferences.teacher", "env.name"))


_ASSETS = (
    AssetKind(
        name="preference_policy",
        description="An agent for one method and one seed, with each round's queries, answers and reward model.",
        op="ops.studies.preferences.preference_policy",
        plays="vectors",
        recipe_type=PreferenceRecipe,
        recipe=_policy,
        partitions=preference_policies,
        is_used=lambda experiment: bool(preference_policies(experiment)),
        preflight="ops.studies.preferences.preference_policy:try_out",
        checks="ops.checks:POLICY",
        scales_with=("ppo.total_steps",),
        is_checkpoint=True,
    ),
    AssetKind(
        name="preference_evaluation",
        description="Its true returns on the fixed evaluation worlds. `random/0` gives the scale.",
        op="ops.studies.preferences.preference_evaluation",
        plays="vectors",
        recipe_type=TrueReturnRecipe,
        recipe=lambda pinned, partition: TrueReturnRecipe(
            env=pinned.env,
            evaluation=EvaluationSettings.part_of(pinned.experiment.evaluation),
            training_seed=seed_of(partition),
        ),
        partitions=_evaluated,
        inputs=(Edge("preference_policy", same_partition=True, only_for=lambda _, own: own != "random/0"),),
        episodes_file=EPISODES,
        results="ops.evaluation.results:Results.read",
    ),
    AssetKind(
        name="preferences_report",
        description="True return against steps and labels, and how well the learned reward matches the true one.",
        op="ops.studies.preferences.report",
        code_version=4,
        recipe_type=Reporting,
        recipe=lambda pinned, _: Reporting.part_of(pinned.experiment.section(PreferenceSettings)),
        inputs=(Edge("preference_policy"), Edge("preference_evaluation")),
        is_report=True,
        plots="ops.studies.preferences.report:plots_of",
    ),
)


STUDY = Study(
    name=PREFERENCES,
    settings=PreferenceSettings,
    description="Learning from comparisons. It trains with `ppo`'s settings.",
    assets=_ASSETS,
    shared=("preference_policy",),  # its reward can take the game's place in the main study
    clashes=_clashes,
    paths={"preferences.model.model": is_model_folder},
    policy_loader="ops.studies.preferences.preference_evaluation:PreferenceLoader",
    results_table="ops.studies.preferences.results:results_table",
    has_jax_worlds=False,
)
