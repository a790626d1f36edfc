"""The skills study: each skill is a partition, and builds on all those before it. A control is `kind/skill`."""

from assets.main import recipes
from assets.main.partitions import Partition, player_of
from assets.pinning import Pinned
from assets.settings import Experiment
from assets.spec import AssetKind, Edge
from ops.algorithms.ppo.settings import PpoSettings
from ops.evaluation.settings import EvaluationSettings, WorldsRecipe
from ops.report.settings import ReportRecipe
from ops.settings import Settings
from ops.studies.skills.library import read_library
from ops.studies.skills.settings import SKILLS, ControlRecipe, Learning, SkillRecipe


def _numbers(experiment: Experiment) -> list[str]:
    return list(map(str, range(len(read_library(experiment.skills.modules)) + experiment.skills.proposals)))


def _controls(experiment: Experiment) -> list[str]:
    skills, numbers = experiment.skills, _numbers(experiment)
    compared = dict.fromkeys(numbers[min(number, len(numbers) - 1)] for number in skills.compared)
    return [f"{control}/{number}" for control in skills.controls for number in compared or numbers]


def _skill_of(control: Partition) -> int:
    return int(str(control).partition("/")[2])


def _ppo(pinned: Pinned) -> PpoSettings:
    # Training stops when it succeeds, so there is no end to anneal towards.
    return recipes.ppo(pinned, None).ppo.without("snapshots").model_copy(update={"anneal": False})


def _skill(pinned: Pinned, partition: Partition) -> SkillRecipe:
    number, modules = int(str(partition)), pinned.skill_modules
    return SkillRecipe(
        seed=pinned.experiment.seed,
        env=pinned.env,
        ppo=_ppo(pinned),
        skills=Learning.part_of(pinned.experiment.skills),
        number=number,
        module=modules[number] if number < len(modules) else None,
        authoring=None if number < len(modules) else pinned.authoring,
    )


def _control(pinned: Pinned, partition: Partition) -> ControlRecipe:
    experiment = pinned.experiment
    return ControlRecipe.part_of(
        experiment,
        env=pinned.env,
        ppo=_ppo(pinned),
        skills=Learning.part_of(experiment.skills),
        number=_skill_of(partition),
        arm=player_of(partition),
    )


def _worlds(pinned: Pinned, _: Partition) -> WorldsRecipe:
    evaluation = EvaluationSettings.part_of(pinned.experiment.evaluation).without("num_envs")
    return WorldsRecipe(env=pinned.env, evaluation=evaluation)


def _is_the_study(experiment: Experiment) -> bool:
    return experiment.study == SKILLS


def _has_controls(experiment: Experiment) -> bool:
    return _is_the_study(experiment) and bool(experiment.skills.controls)


KINDS = (
    AssetKind(
        name="skill",
        description="One skill: the prompts and replies that wrote it, its code, its experts and its success curve.",
        op="ops.studies.skills.skill",
        code_version=1,
        recipe_type=SkillRecipe,
        recipe=_skill,
        partitions=_numbers,
        inputs=(Edge("skill", keeps=lambda upstream, downstream: int(str(upstream)) < int(str(downstream))),),
        is_used=lambda experiment: experiment.uses_skills,
        group=SKILLS,
    ),
    AssetKind(
        name="skill_evaluation",
        description="A skill's episodes on the fixed evaluation worlds, with the game's own achievements.",
        op="ops.studies.skills.skill_evaluation",
        code_version=2,
        recipe_type=WorldsRecipe,
        recipe=_worlds,
        partitions=_numbers,
        inputs=(Edge("skill", same_partition=True),),
        is_used=_is_the_study,
        group=SKILLS,
    ),
    AssetKind(
        name="skill_control",
        description="One PPO network, paid for a skill's goal or for all its tasks, with the steps that the skill had.",
        op="ops.studies.skills.skill_control",
        code_version=1,
        recipe_type=ControlRecipe,
        recipe=_control,
        partitions=_controls,
        inputs=(Edge("skill", keeps=lambda skill, control: int(str(skill)) <= _skill_of(control)),),
        is_used=_has_controls,
        group=SKILLS,
    ),
    AssetKind(
        name="skill_control_evaluation",
        description="A control's episodes, on the same worlds as its skill's.",
        op="ops.studies.skills.skill_control_evaluation",
        code_version=1,
        recipe_type=WorldsRecipe,
        recipe=_worlds,
        partitions=_controls,
        inputs=(Edge("skill_control", same_partition=True),),
        is_used=_has_controls,
        group=SKILLS,
    ),
    AssetKind(
        name="skill_policy",
        description="The last skill that was learned, as the policy that plays the dataset.",
        op="ops.studies.skills.skill_policy",
        code_version=1,
        recipe_type=Settings,
        recipe=lambda pinned, _: Settings(),
        inputs=(Edge("skill"),),
        is_used=lambda experiment: experiment.uses_skills and not _is_the_study(experiment),
        group=SKILLS,
    ),
    AssetKind(
        name="skills_report",
        description="The skill graph, each skill's code, errors and success, and its episodes in words.",
        op="ops.studies.skills.report",
        code_version=2,
        recipe_type=ReportRecipe,
        recipe=lambda pinned, _: ReportRecipe(),
        inputs=(Edge("skill"), Edge("skill_evaluation"), Edge("skill_control_evaluation"), Edge("evaluation")),
        is_used=_is_the_study,
        group=SKILLS,
        is_report=True,
    ),
)
