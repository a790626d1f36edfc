"""The preferences study. A partition is `method/seed`."""

from assets.main.partitions import Partition, player_of, preference_policies, seed_of
from assets.pinning import Pinned
from assets.settings import Experiment
from assets.spec import AssetKind, Edge, in_study
from ops.algorithms.ppo.settings import UpdateSettings
from ops.evaluation.settings import EvaluationSettings
from ops.report.settings import ReportRecipe
from ops.studies.preferences.settings import (
    ON_TRUE_REWARD,
    PREFERENCES,
    Measuring,
    PreferenceRecipe,
    TrueReturnRecipe,
    learner_of,
)


def _policy(pinned: Pinned, partition: Partition) -> PreferenceRecipe:
    settings = pinned.experiment.preferences
    ppo = pinned.experiment.ppo
    method = player_of(partition)
    is_taught = method not in ON_TRUE_REWARD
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
        judge=pinned.judge if is_taught and settings.teacher == "model" else None,
        direct=settings.direct if method.startswith("direct") else None,
    )


def _evaluated(experiment: Experiment) -> list[str]:
    return [*preference_policies(experiment), "random/0"]


KINDS = (
    AssetKind(
        name="preference_policy",
        description="An agent for one method and one seed, with each round's queries, answers and reward model.",
        op="ops.studies.preferences.preference_policy",
        code_version=1,
        recipe_type=PreferenceRecipe,
        recipe=_policy,
        partitions=preference_policies,
        is_used=lambda experiment: bool(preference_policies(experiment)),
        group=PREFERENCES,
    ),
    *in_study(
        PREFERENCES,
        AssetKind(
            name="preference_evaluation",
            description="Its true returns on the fixed evaluation worlds. `random/0` gives the scale.",
            op="ops.studies.preferences.preference_evaluation",
            code_version=1,
            recipe_type=TrueReturnRecipe,
            recipe=lambda pinned, partition: TrueReturnRecipe(
                env=pinned.env,
                evaluation=EvaluationSettings.part_of(pinned.experiment.evaluation),
                training_seed=seed_of(partition),
            ),
            partitions=_evaluated,
            inputs=(Edge("preference_policy", same_partition=True, only_for=lambda _, own: own != "random/0"),),
        ),
        AssetKind(
            name="preferences_report",
            description="True return against steps and labels, and how well the learned reward matches the true one.",
            op="ops.studies.preferences.report",
            code_version=2,
            recipe_type=ReportRecipe,
            recipe=lambda pinned, _: ReportRecipe(),
            inputs=(Edge("preference_policy"), Edge("preference_evaluation")),
            is_report=True,
        ),
    ),
)
