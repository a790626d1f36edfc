"""The skills study: each skill is a partition, and builds on all those before it. A control is `kind/skill`."""

from collections.abc import Callable, Iterator

from assets.main import recipes
from assets.main.conflicts import with_own_scenes
from assets.main.sizes import towers
from assets.pinning import Pinned
from assets.settings import Experiment
from assets.spec import AssetKind, Clash, Edge, Partition, Sizing, Study, always_a_path, is_model_folder
from ops.algorithms.ppo.settings import PpoSettings
from ops.envs.settings import CLASSIC, FULL, OBSERVATION_SIZES
from ops.evaluation.settings import EvaluationSettings, WorldsRecipe
from ops.policies.arms import player_of
from ops.studies.skills.library import is_shipped, read_library, read_templates
from ops.studies.skills.settings import (
    ATTEMPTS,
    SKILLS,
    Authoring,
    ControlRecipe,
    SkillRecipe,
    SkillsSettings,
    SkillTraining,
    WriterSettings,
)


def _numbers(experiment: Experiment) -> list[str]:
    skills = experiment.section(SkillsSettings)
    return list(map(str, range(len(read_library(skills.modules)) + skills.proposals)))


def _proposed(experiment: Experiment) -> list[str]:
    return _numbers(experiment)[len(read_library(experiment.section(SkillsSettings).modules)) :]


def _is_earlier(_: Experiment, upstream: Partition, downstream: Partition) -> bool:
    return int(str(upstream)) < int(str(downstream))


def _controls(experiment: Experiment) -> list[str]:
    skills, numbers = experiment.section(SkillsSettings), _numbers(experiment)
    compared = dict.fromkeys(numbers[min(number, len(numbers) - 1)] for number in skills.compared)
    return [f"{control}/{number}" for control in skills.controls for number in compared or numbers]


def _skill_of(control: Partition) -> int:
    return int(str(control).partition("/")[2])


def _ppo(pinned: Pinned) -> PpoSettings:
    # Training stops when it succeeds, so there is no end to anneal towards.
    return recipes.trained_ppo(pinned).ppo.without("snapshots").model_copy(update={"anneal": False})


def _authoring(pinned: Pinned) -> Authoring:
    skills = pinned.experiment.section(SkillsSettings)
    writer = WriterSettings.part_of(skills.writer, **pinned.chat("writer", skills.writer))
    return Authoring.part_of(
        skills, writer=writer, templates=read_templates(skills.templates, pinned.env.name, skills.form)
    )


def _at_random(pinned: Pinned) -> Authoring:
    authoring = Authoring.part_of(pinned.experiment.section(SkillsSettings), writer=None, templates={})
    return authoring.without("retries", "token_budget")


def _skill(pinned: Pinned, partition: Partition, authoring: Callable[[Pinned], Authoring] = _authoring) -> SkillRecipe:
    number, modules = int(str(partition)), read_library(pinned.experiment.section(SkillsSettings).modules)
    return SkillRecipe(
        seed=pinned.experiment.seed,
        env=pinned.env,
        ppo=_ppo(pinned),
        skills=SkillTraining.part_of(pinned.experiment.section(SkillsSettings)),
        number=number,
        module=modules[number][1].source if number < len(modules) else None,
        authoring=None if number < len(modules) else authoring(pinned),
    )


def _control(pinned: Pinned, partition: Partition) -> ControlRecipe:
    experiment = pinned.experiment
    return ControlRecipe.part_of(
        experiment,
        env=pinned.env,
        ppo=_ppo(pinned),
        skills=SkillTraining.part_of(experiment.section(SkillsSettings)),
        number=_skill_of(partition),
        arm=player_of(partition),
    )


def _worlds(pinned: Pinned, _: Partition) -> WorldsRecipe:
    evaluation = EvaluationSettings.part_of(pinned.experiment.evaluation).without("num_envs")
    return WorldsRecipe(env=pinned.env, evaluation=evaluation)


def _size(of: Sizing) -> int:
    return 2 * (of.settings["number"] + 1) * towers(of.experiment, of.settings["ppo"])


def _has_controls(experiment: Experiment) -> bool:
    return bool(experiment.section(SkillsSettings).controls)


def _has_random_control(experiment: Experiment) -> bool:
    skills = experiment.section(SkillsSettings)
    return skills.form == "structured" and skills.against_random and skills.proposals > 0


def _plays_the_dataset(experiment: Experiment) -> bool:
    return experiment.study == "main" and experiment.dataset.is_played_by(SKILLS)


def _clashes(experiment: Experiment) -> Iterator[Clash]:
    if experiment.study == "skills":
        yield from with_own_scenes(experiment)
    skills, ppo = experiment.section(SkillsSettings), experiment.ppo
    if (game := experiment.env.name) not in OBSERVATION_SIZES:
        problem = f"skills read Craftax's symbolic state, which {game} lacks. Set env.name to {CLASSIC} or {FULL}."
        yield Clash(problem, ("env.name", "study", "dataset.played_by"))
    if ppo.memory:
        yield Clash("a skill's experts have no memory. Set ppo.memory to 0.", ("ppo.memory",))
    for key in ("steps_per_skill", *["trial_steps"] * bool(skills.proposals)):
        if getattr(skills, key) < ppo.steps_per_update:
            problem = f"skills.{key} must be at least ppo.num_envs × ppo.rollout_steps, {ppo.steps_per_update}."
            yield Clash(problem, (f"skills.{key}", "ppo.num_envs", "ppo.rollout_steps"))
    if not read_library(skills.modules) and not skills.proposals:
        problem = "there are no skills to learn. Set skills.modules, such as to classic, or skills.proposals."
        yield Clash(problem, ("skills.modules", "skills.proposals", "study", "dataset.played_by"))


_ASSETS = (
    AssetKind(
        name="skill",
        description="One skill: the prompts and replies that wrote it, its code, its experts and its success curve.",
        op="ops.studies.skills.skill",
        recipe_type=SkillRecipe,
        recipe=_skill,
        partitions=_numbers,
        inputs=(Edge("skill", keeps=_is_earlier),),
        is_used=lambda experiment: experiment.study == SKILLS or _plays_the_dataset(experiment),
        size=_size,
        preflight="ops.studies.skills.skill:try_out",
        checks="ops.checks:POLICY_IF_TRAINED",
        preview="ops.studies.skills.report:preview",
        is_checkpoint=True,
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
        episodes_file=ATTEMPTS,
    ),
    AssetKind(
        name="skill_control",
        description="One PPO network, paid for a skill's goal or for all its tasks, with the steps that the skill had.",
        op="ops.studies.skills.skill_control",
        recipe_type=ControlRecipe,
        recipe=_control,
        partitions=_controls,
        inputs=(Edge("skill", keeps=lambda _, skill, control: int(str(skill)) <= _skill_of(control)),),
        is_used=_has_controls,
        size=lambda of: 2 * towers(of.experiment, of.settings["ppo"]),
        checks="ops.checks:POLICY_IF_TRAINED",
        is_checkpoint=True,
    ),
    AssetKind(
        name="skill_control_evaluation",
        description="A control's episodes, on the same worlds as its skill's.",
        op="ops.studies.skills.skill_evaluation",
        recipe_type=WorldsRecipe,
        recipe=_worlds,
        partitions=_controls,
        inputs=(Edge("skill_control", same_partition=True),),
        is_used=_has_controls,
        episodes_file=ATTEMPTS,
    ),
    AssetKind(
        name="random_skill",
        description="A skill from the same loop and budget as the model's, with every choice drawn at random.",
        op="ops.studies.skills.skill",
        recipe_type=SkillRecipe,
        recipe=lambda pinned, partition: _skill(pinned, partition, _at_random),
        partitions=_proposed,
        inputs=(
            Edge("skill", keeps=lambda experiment, skill, _: skill not in _proposed(experiment)),
            Edge("random_skill", keeps=_is_earlier),
        ),
        is_used=_has_random_control,
        size=_size,
        checks="ops.checks:POLICY_IF_TRAINED",
        preview="ops.studies.skills.report:preview",
        is_checkpoint=True,
    ),
    AssetKind(
        name="random_skill_evaluation",
        description="Its episodes, on the same worlds as the model's skills.",
        op="ops.studies.skills.skill_evaluation",
        recipe_type=WorldsRecipe,
        recipe=_worlds,
        partitions=_proposed,
        inputs=(Edge("random_skill", same_partition=True),),
        is_used=_has_random_control,
        episodes_file=ATTEMPTS,
    ),
    AssetKind(
        name="skill_policy",
        description="The last skill that was learned, as the policy that plays the dataset.",
        op="ops.studies.skills.skill_policy",
        inputs=(Edge("skill"),),
        is_used=_plays_the_dataset,
        is_checkpoint=True,
    ),
    AssetKind(
        name="skills_report",
        description="The skill graph, each skill's code, errors and success, and its episodes in words.",
        op="ops.studies.skills.report",
        code_version=3,
        inputs=(
            *(Edge("skill"), Edge("skill_evaluation"), Edge("skill_control_evaluation"), Edge("evaluation")),
            *(Edge("random_skill"), Edge("random_skill_evaluation")),
        ),
        is_report=True,
        plots="ops.studies.skills.report:plots_of",
    ),
)


STUDY = Study(
    name=SKILLS,
    settings=SkillsSettings,
    description="Skills as programs. They train with `ppo`'s settings and share its steps.",
    assets=_ASSETS,
    shared=("skill", "skill_policy"),
    clashes=_clashes,
    paths={
        "skills.modules": lambda typed, _: not is_shipped(typed),
        "skills.templates": always_a_path,
        "skills.writer.model": is_model_folder,
    },
    policy_loader="ops.studies.skills.policy:SkillLoader",
    results_table="ops.studies.skills.results:results_table",
)
