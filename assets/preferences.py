"""The preferences study's assets are declared here, with their partitions, recipes and inputs.

A partition is a method and a training seed, as in `pebble/0`.

The study learns a reward from a *teacher*, who says which of two clips is better. If that is a model, it is the
*judge*. A *method* is a way to train the agent, and those in `ON_TRUE_REWARD` have no teacher. `assets.registry` adds
`STUDY` to the graph.

A *recipe* is the settings that shape one partition. It is made from a `Pinned`, which is the experiment with the names
of its models and files resolved to their content. `X.part_of(y)` makes an `X` from the keys that it shares with `y`. A
*clash* is a set of settings that can't work together.
"""

from collections.abc import Iterator

from assets.main.conflicts import plain_ppo_clashes
from assets.main.partitions import preference_policies
from assets.pinning import Pinned
from assets.settings import Experiment
from assets.spec import AssetKind, Clash, Edge, Partition, Study, is_model_folder
from ops.algorithms.settings import UpdateSettings
from ops.envs.settings import CRAFTAX_GAMES, PIXEL_GAMES, has_descriptions, usual_time_limit
from ops.evaluation.settings import EPISODES, EvaluationSettings
from ops.llm.chat.settings import SECTIONS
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

_RANDOM_PLAY = "random/0"  # the one evaluation that has no policy


def _evaluation_partitions(experiment: Experiment) -> list[str]:
    return [*preference_policies(experiment), _RANDOM_PLAY]


def _evaluates_a_policy(_: Experiment, evaluation: Partition) -> bool:
    return evaluation != _RANDOM_PLAY


def _policy_recipe(pinned: Pinned, partition: Partition) -> PreferenceRecipe:
    """Return a policy's recipe, without the settings that have no effect on its method."""
    settings = pinned.experiment.section(PreferenceSettings)
    ppo = pinned.experiment.ppo
    method = player_of(partition)
    has_teacher = method not in ON_TRUE_REWARD
    is_sac = learner_of(method) == "sac"

    judge = None
    if has_teacher and settings.teacher == "model":
        judge = JudgeSettings.part_of(settings.model, **pinned.chat_model_settings(SECTIONS["teacher"], settings.model))

    return PreferenceRecipe.part_of(
        ppo,  # for its width and depth
        env=pinned.env,
        arm=method,
        training_seed=seed_of(partition),
        ppo=ppo.with_only_step_keys() if is_sac else UpdateSettings.part_of(ppo).without("resets", "reset_ratio"),
        measuring=Measuring.part_of(settings),
        sac=settings.sac if is_sac else None,
        feedback=settings.in_effect() if has_teacher else None,
        judge=judge,
        direct=settings.direct if method.startswith("direct") else None,
        judge_version=2 if judge else 1,
    )


def _evaluation_recipe(pinned: Pinned, partition: Partition) -> TrueReturnRecipe:
    evaluation = EvaluationSettings.part_of(pinned.experiment.evaluation)
    return TrueReturnRecipe(env=pinned.env, evaluation=evaluation, training_seed=seed_of(partition))


def _report_recipe(pinned: Pinned, _: Partition) -> Reporting:
    return Reporting.part_of(pinned.experiment.section(PreferenceSettings))


def _clashes(experiment: Experiment) -> Iterator[Clash]:
    """Yield the settings that the study's policies can't be trained with."""
    if experiment.study == PREFERENCES:
        yield from plain_ppo_clashes(experiment)

    game = experiment.env.name
    if game in PIXEL_GAMES:
        problem = f"a reward is learned from vectors, and {game} has frames. Use {CRAFTAX_GAMES[game].symbolic}."
        yield Clash(problem, ("env.name", "returns.reward"))

    methods = [player_of(partition) for partition in preference_policies(experiment)]
    if any(method not in ON_TRUE_REWARD for method in methods):
        yield from _teaching_clashes(experiment)


def _teaching_clashes(experiment: Experiment) -> Iterator[Clash]:
    """Yield the settings under which a teacher can't be asked all that the budget promises."""
    settings = experiment.section(PreferenceSettings)
    game = experiment.env.name

    time_limit = experiment.env.time_limit or usual_time_limit(game)
    if time_limit and settings.segment_steps > time_limit:
        problem = f"preferences.segment_steps is longer than an episode, which has {time_limit} steps. Lower it."
        yield Clash(problem, ("preferences.segment_steps", "env.time_limit", "env.name"))

    schedule = settings.round_schedule(experiment.ppo)
    total_pairs = max(schedule.values(), default=0)
    if total_pairs < settings.budget:
        keys = ("budget", "pairs", "last_pairs", "pieces", "schedule", "round_steps", "pretraining_steps")
        yield Clash(
            f"preferences.budget is {settings.budget}, but the {len(schedule)} rounds that fit in ppo.total_steps ask "
            f"for {total_pairs} pairs. Lower it, or have more rounds or more pairs in each.",
            (*(f"preferences.{key}" for key in keys), "ppo.total_steps"),
        )

    if settings.teacher == "model" and settings.model.inputs == "text" and not has_descriptions(game):
        problem = f"{game} has no descriptions. Set preferences.model.inputs to image, with a vision model."
        yield Clash(problem, ("preferences.model.inputs", "preferences.teacher", "env.name"))


_ASSETS = (
    AssetKind(
        name="preference_policy",
        description="An agent for one method and one seed, with each round's queries, answers and reward model.",
        op="ops.studies.preferences.preference_policy",
        plays="vectors",
        recipe_type=PreferenceRecipe,
        recipe=_policy_recipe,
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
        recipe=_evaluation_recipe,
        partitions=_evaluation_partitions,
        inputs=(Edge("preference_policy", same_partition=True, only_for=_evaluates_a_policy),),
        episodes_file=EPISODES,
        results="ops.evaluation.results:Results.read",
    ),
    AssetKind(
        name="preferences_report",
        description="True return against steps and labels, and how well the learned reward matches the true one.",
        op="ops.studies.preferences.report",
        code_version=5,
        recipe_type=Reporting,
        recipe=_report_recipe,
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
    paper="ops.studies.preferences.paper",
    has_jax_worlds=False,
)
