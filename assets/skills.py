"""The skills study's assets are declared here, with their partitions, recipes and inputs.

A skill's partition is its number, and it builds on all the skills before it. Those from files come first, and the
proposed ones follow. A control's partition is its kind and its skill's number, as in `goal/4`.

A *skill* is a short program that rewards a chain of tasks, with the PPO networks, or *experts*, that learn them. A
*proposed* skill is written by a language model, or drawn at random for comparison. A *control* is a single PPO network
that gets as many training steps as the skill had. `assets.registry` adds `STUDY` to the graph.

A *recipe* is the settings that shape one partition. It is made from a `Pinned`, which is the experiment with the names
of its models and files resolved to their content. `X.part_of(y)` makes an `X` from the keys that it shares with `y`. A
*clash* is a set of settings that can't work together.
"""

from collections.abc import Callable, Iterator

from assets.main import recipes
from assets.main.conflicts import describe_clashes
from assets.main.sizes import actor_critic_bytes
from assets.pinning import Pinned
from assets.settings import Experiment
from assets.spec import AssetKind, Clash, Edge, Partition, Sizing, Study, always_a_path, is_model_folder
from ops.algorithms.ppo.settings import PpoSettings
from ops.envs.settings import CLASSIC, FULL, OBSERVATION_SIZES
from ops.evaluation.settings import EvaluationSettings, WorldsRecipe
from ops.llm.chat.settings import SECTIONS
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


def _skill_partitions(experiment: Experiment) -> list[str]:
    settings = experiment.section(SkillsSettings)
    skill_count = len(read_library(settings.modules)) + settings.proposals
    return [str(number) for number in range(skill_count)]


def _proposed_partitions(experiment: Experiment) -> list[str]:
    """Return the partitions of the skills that an author writes, and that don't come from files."""
    file_count = len(read_library(experiment.section(SkillsSettings).modules))
    return _skill_partitions(experiment)[file_count:]


def _control_partitions(experiment: Experiment) -> list[str]:
    settings = experiment.section(SkillsSettings)
    skills = _skill_partitions(experiment)
    if settings.compared:
        last_number = len(skills) - 1  # a number past the last means the last
        skills = list(dict.fromkeys(skills[min(number, last_number)] for number in settings.compared))
    return [f"{control}/{skill}" for control in settings.controls for skill in skills]


def _skill_number(skill: Partition) -> int:
    return int(str(skill))


def _skill_number_of_control(control: Partition) -> int:
    return int(str(control).partition("/")[2])


def _is_earlier_skill(_: Experiment, upstream: Partition, downstream: Partition) -> bool:
    return _skill_number(upstream) < _skill_number(downstream)


def _is_skill_from_file(experiment: Experiment, skill: Partition, _: Partition) -> bool:
    return skill not in _proposed_partitions(experiment)


def _counts_toward_control(_: Experiment, skill: Partition, control: Partition) -> bool:
    """Tell whether a control gets this skill's steps, as it does for its own skill and all before that."""
    return _skill_number(skill) <= _skill_number_of_control(control)


def _ppo_settings(pinned: Pinned) -> PpoSettings:
    ppo = recipes.trained_ppo(pinned).ppo.without("snapshots")
    # Training stops when it succeeds, so there is no end to anneal towards.
    return ppo.model_copy(update={"anneal": False})


def _authoring_by_model(pinned: Pinned) -> Authoring:
    settings = pinned.experiment.section(SkillsSettings)
    writer = WriterSettings.part_of(settings.writer, **pinned.chat_model_settings(SECTIONS["writer"], settings.writer))
    templates = read_templates(settings.templates, pinned.env.name, settings.form)
    return Authoring.part_of(settings, writer=writer, templates=templates)


def _authoring_at_random(pinned: Pinned) -> Authoring:
    authoring = Authoring.part_of(pinned.experiment.section(SkillsSettings), writer=None, templates={})
    return authoring.without("retries", "token_budget")


def _skill_recipe(
    pinned: Pinned, partition: Partition, authoring_of: Callable[[Pinned], Authoring] = _authoring_by_model
) -> SkillRecipe:
    """Return a skill's recipe. `authoring_of` is called only for a proposed skill, since it may pin a model."""
    settings = pinned.experiment.section(SkillsSettings)
    number = _skill_number(partition)
    library = read_library(settings.modules)
    is_from_file = number < len(library)
    return SkillRecipe(
        seed=pinned.experiment.seed,
        env=pinned.env,
        ppo=_ppo_settings(pinned),
        skills=SkillTraining.part_of(settings),
        number=number,
        module=library[number].module.source if is_from_file else None,
        authoring=None if is_from_file else authoring_of(pinned),
    )


def _random_skill_recipe(pinned: Pinned, partition: Partition) -> SkillRecipe:
    return _skill_recipe(pinned, partition, _authoring_at_random)


def _control_recipe(pinned: Pinned, partition: Partition) -> ControlRecipe:
    experiment = pinned.experiment
    return ControlRecipe.part_of(
        experiment,
        env=pinned.env,
        ppo=_ppo_settings(pinned),
        skills=SkillTraining.part_of(experiment.section(SkillsSettings)),
        number=_skill_number_of_control(partition),
        arm=player_of(partition),
    )


def _evaluation_recipe(pinned: Pinned, _: Partition) -> WorldsRecipe:
    # A skill plays all its evaluation worlds at once.
    evaluation = EvaluationSettings.part_of(pinned.experiment.evaluation).without("num_envs")
    return WorldsRecipe(env=pinned.env, evaluation=evaluation)


def _one_network_bytes(sizing: Sizing) -> int:
    return 2 * actor_critic_bytes(sizing.experiment, sizing.settings["ppo"])


def _skill_bytes(sizing: Sizing) -> int:
    """Estimate a skill's size, as one expert for it and for each skill before it."""
    return (sizing.settings["number"] + 1) * _one_network_bytes(sizing)


def _has_controls(experiment: Experiment) -> bool:
    return bool(experiment.section(SkillsSettings).controls)


def _has_random_skills(experiment: Experiment) -> bool:
    settings = experiment.section(SkillsSettings)
    return settings.form == "structured" and settings.against_random and settings.proposals > 0


def _plays_the_dataset(experiment: Experiment) -> bool:
    """Tell whether the main study has a skill play its dataset."""
    return experiment.study == "main" and experiment.dataset.is_played_by(SKILLS)


def _trains_skills(experiment: Experiment) -> bool:
    return experiment.study == SKILLS or _plays_the_dataset(experiment)


def _clashes(experiment: Experiment) -> Iterator[Clash]:
    """Yield the settings that skills can't be trained with."""
    if experiment.study == SKILLS:
        yield from describe_clashes(experiment)

    settings = experiment.section(SkillsSettings)
    ppo = experiment.ppo
    game = experiment.env.name
    if game not in OBSERVATION_SIZES:
        problem = f"skills read Craftax's symbolic state, which {game} lacks. Set env.name to {CLASSIC} or {FULL}."
        yield Clash(problem, ("env.name", "study", "dataset.played_by"))
    if ppo.memory:
        yield Clash("a skill's experts have no memory. Set ppo.memory to 0.", ("ppo.memory",))

    step_budgets = {"skills.steps_per_skill": settings.steps_per_skill}
    if settings.proposals:
        step_budgets["skills.trial_steps"] = settings.trial_steps
    for key, steps in step_budgets.items():
        if steps < ppo.steps_per_update:
            problem = f"{key} must be at least ppo.num_envs × ppo.rollout_steps, {ppo.steps_per_update}."
            yield Clash(problem, (key, "ppo.num_envs", "ppo.rollout_steps"))

    if not read_library(settings.modules) and not settings.proposals:
        problem = "there are no skills to learn. Set skills.modules, such as to classic, or skills.proposals."
        yield Clash(problem, ("skills.modules", "skills.proposals", "study", "dataset.played_by"))


_ASSETS = (
    AssetKind(
        name="skill",
        description="One skill: the prompts and replies that wrote it, its code, its experts and its success curve.",
        op="ops.studies.skills.skill",
        recipe_type=SkillRecipe,
        recipe=_skill_recipe,
        partitions=_skill_partitions,
        inputs=(Edge("skill", reads_partition=_is_earlier_skill),),
        is_used=_trains_skills,
        size=_skill_bytes,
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
        recipe=_evaluation_recipe,
        partitions=_skill_partitions,
        inputs=(Edge("skill", same_partition=True),),
        episodes_file=ATTEMPTS,
    ),
    AssetKind(
        name="skill_control",
        description="One PPO network, paid for a skill's goal or for all its tasks, with the steps that the skill had.",
        op="ops.studies.skills.skill_control",
        recipe_type=ControlRecipe,
        recipe=_control_recipe,
        partitions=_control_partitions,
        inputs=(Edge("skill", reads_partition=_counts_toward_control),),
        is_used=_has_controls,
        size=_one_network_bytes,
        checks="ops.checks:POLICY_IF_TRAINED",
        is_checkpoint=True,
    ),
    AssetKind(
        name="skill_control_evaluation",
        description="A control's episodes, on the same worlds as its skill's.",
        op="ops.studies.skills.skill_evaluation",
        recipe_type=WorldsRecipe,
        recipe=_evaluation_recipe,
        partitions=_control_partitions,
        inputs=(Edge("skill_control", same_partition=True),),
        is_used=_has_controls,
        episodes_file=ATTEMPTS,
    ),
    AssetKind(
        name="random_skill",
        description="A skill from the same loop and budget as the model's, with every choice drawn at random.",
        op="ops.studies.skills.skill",
        recipe_type=SkillRecipe,
        recipe=_random_skill_recipe,
        partitions=_proposed_partitions,
        inputs=(
            Edge("skill", reads_partition=_is_skill_from_file),
            Edge("random_skill", reads_partition=_is_earlier_skill),
        ),
        is_used=_has_random_skills,
        size=_skill_bytes,
        checks="ops.checks:POLICY_IF_TRAINED",
        preview="ops.studies.skills.report:preview",
        is_checkpoint=True,
    ),
    AssetKind(
        name="random_skill_evaluation",
        description="Its episodes, on the same worlds as the model's skills.",
        op="ops.studies.skills.skill_evaluation",
        recipe_type=WorldsRecipe,
        recipe=_evaluation_recipe,
        partitions=_proposed_partitions,
        inputs=(Edge("random_skill", same_partition=True),),
        is_used=_has_random_skills,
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
        code_version=4,
        inputs=(
            Edge("skill"),
            Edge("skill_evaluation"),
            Edge("skill_control_evaluation"),
            Edge("evaluation"),  # of plain PPO, with `skills.against_ppo`
            Edge("random_skill"),
            Edge("random_skill_evaluation"),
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
    paper="ops.studies.skills.paper",
)
