"""The skills study's settings, recipes and file names are declared here.

A *skill* is a list of tasks, written as a *module* of code by a person or by a language model, the *writer*. A proposed
skill is first trained briefly, in a *trial*, and a *test* measures its success on fresh episodes. A *control* is a
plain PPO agent that it is compared with. A *recipe* holds the settings that shape one partition of an asset.
"""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ops.algorithms.ppo.settings import PpoSettings
from ops.envs.settings import EnvSettings
from ops.llm.chat.settings import ChatSettings
from ops.settings import AddedLater, AnyCase, Count, CountedIn, EntryOf, Fraction, Listed, NonNegative, Settings, Whole

SKILLS = "skills"
"""The study has this name, and so has its policy among the players."""

RECORD = "skill.json"  # a `SkillRecord`
CODE = "skill.py"  # the skill's module
MODULES = "modules.json"  # the sources of the skills that were learned before it, and then that module
ATTEMPTS = "attempts.json"  # an evaluation's `StoredAttempts`

Control = Literal["goal", "tasks"]
CONTROLS: dict[Control, str] = {"goal": "PPO paid for the goal", "tasks": "PPO paid for each task"}

# A skill trains until it succeeds, so there is no end to anneal towards or to space snapshots by.
_UNUSED_PPO_KEYS = ("ppo.anneal", "ppo.snapshots")

_SortedSet = AfterValidator(lambda values: tuple(sorted(set(values))))
_Controls = Annotated[tuple[Annotated[Control, AnyCase], ...], Listed, _SortedSet]
_SkillNumbers = Annotated[tuple[Annotated[Whole, Field(ge=0)], ...], Listed, _SortedSet]


class Limits(Settings):
    """`Limits` bound the process in which a module is tried before it is trained on."""

    check_seconds: Count = Field(30, description="Processor time that a module may take in its trial process.")
    check_megabytes: Count = Field(2000, description="Memory that the process may take.")


class SkillTraining(Limits):
    """`SkillTraining` says how long a skill trains, and when it counts as learned."""

    success_state_rate: Fraction = Field(0.8, description="A skill is learned once this share of a test succeeds.")
    steps_per_skill: Count = Field(300_000, description="The most steps for one skill, with its trials.")
    episode_steps: Count = Field(500, description="An episode of training or of a test fails after this long.")
    saved_starts: Annotated[Fraction, Field(lt=1), AddedLater(old_behaviour=0)] = Field(
        0, description="The chance that a training episode starts from a saved state, with the early tasks done."
    )
    test_episodes: Count = Field(128, description="Fresh worlds in a test, each played to its end.")
    on_failure: Annotated[Literal["continue", "stop"], AnyCase] = Field(
        "continue", description="After a skill that fails, `continue` with the next, or `stop`."
    )


class WriterSettings(ChatSettings):
    """`WriterSettings` choose the chat model that writes skills."""

    temperature: NonNegative = Field(0.3, description="0 is greedy.")
    max_tokens: Count = Field(1024, description="The longest reply. One that is not code gets a quarter of it.")


class _Writing(Settings):
    """`_Writing` holds the keys about writing that go unchanged from the experiment file into a recipe."""

    form: Annotated[Literal["code", "structured"], AnyCase, AddedLater(old_behaviour="code")] = Field(
        "code", description="The writer gives `code`, or makes `structured` choices from menus, as a small model can."
    )
    retries: Whole = Field(3, ge=0, le=100, description="How often a rejected module goes back for repair.")
    refinements: Whole = Field(1, ge=0, le=100, description="How often the model may correct a skill after a trial.")
    trial_steps: Count = Field(50_000, description="Steps in the trial of a proposed skill.")
    trial_success: Fraction = Field(0.05, description="The success rate that the last trial must reach.")
    token_budget: Count = Field(500_000, description="Tokens read and written, over all skills. Then the loop stops.")


class SkillsSettings(_Writing, SkillTraining):
    """`SkillsSettings` is the `skills` section of an experiment file."""

    modules: Annotated[tuple[str, ...], Listed] = Field(
        (),
        description="Skills to learn first, with no model: `.py` files, folders of them, the shipped `classic` or "
        "`full`, or those up to one, as in `classic/collect_stone`.",
    )
    proposals: Whole = Field(0, ge=0, le=1000, description="Skills that the writer then proposes.")
    writer: WriterSettings = Field(WriterSettings(), description="The model that proposes and writes skills.")
    against_random: Annotated[bool, AddedLater(old_behaviour=True)] = Field(
        True, description="With `structured` writing, run the same loop again with choices drawn at random."
    )
    templates: str | None = Field(None, description="A folder of `.jinja` files, to replace those of the same name.")
    against_ppo: bool = Field(True, description="Also train plain PPO for `ppo.total_steps`, for the report.")
    controls: Annotated[_Controls, AddedLater(old_behaviour=())] = Field(
        ("goal", "tasks"),
        description="PPO to compare a skill with, at the same steps: paid for its `goal` alone, or for its `tasks`.",
    )
    compared: Annotated[_SkillNumbers, AddedLater(old_behaviour=())] = Field(
        (), description="The skills that get them, numbered from 0. A number past the last is the last. Empty is all."
    )


class Authoring(_Writing):
    """`Authoring` says how a proposed skill is written, with the model and the templates pinned to content."""

    writer: WriterSettings | None  # None chooses at random
    templates: dict[str, str]  # each template's text, by file name


class SkillRecipe(Settings):
    """A `SkillRecipe` holds all that shapes one `skill` or `random_skill`."""

    seed: int
    env: EnvSettings
    ppo: PpoSettings
    skills: SkillTraining
    number: int  # the skill's place in the study, from 0
    module: str | None  # the source of a skill that comes from a file
    authoring: Authoring | None  # how any other skill is written

    def unused_keys(self) -> list[str]:
        """Return the keys that a skill from a file, or one that is chosen at random, ignores."""
        if self.authoring is None:
            return [*_UNUSED_PPO_KEYS, "number"]
        if self.authoring.writer is None:
            return [*_UNUSED_PPO_KEYS, "authoring.retries", "authoring.token_budget"]
        return [*_UNUSED_PPO_KEYS]

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        return {"module": EntryOf("skills.modules"), "number": CountedIn("skills.proposals"), "authoring": SKILLS}


class ControlRecipe(Settings):
    """A `ControlRecipe` holds all that shapes one `skill_control`, the plain PPO that a skill is compared with."""

    seed: int
    env: EnvSettings
    ppo: PpoSettings
    skills: SkillTraining
    number: int  # of the skill that it is compared with
    arm: Control

    def unused_keys(self) -> list[str]:
        """Return the keys of `ppo` that a control ignores. It gets as many steps as its skill took."""
        return [*_UNUSED_PPO_KEYS, "ppo.total_steps"]

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        return {"arm": EntryOf("skills.controls"), "number": EntryOf("skills.compared")}
