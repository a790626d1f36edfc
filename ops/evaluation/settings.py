"""These are the settings of evaluation, the recipes of its assets, and the names of their files.

The evaluation *worlds* are numbered starts of the game, and every policy plays the same ones, for one episode each. A
*player* is whatever chose the actions: an *arm*, which is one of the agents that the study compares, or a *reference*
such as random play, which gives the returns a scale. A *condition* is a change that policies meet only in evaluation:
to the game, or to the *labels*, which are vectors that a model, the *labeller*, makes from prompts. The *verdict* is
the report's answer to whether labels helped.

A *recipe* is the settings that shape one partition of an asset. They are hashed into its *fingerprint*, but a key
marked `AddedLater` stays out of that while it has its `old_behaviour` value.
"""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ops.envs.settings import PIXEL_GAMES, EnvSettings, Split
from ops.llm.labels.settings import LabellerSpec
from ops.llm.player.settings import PLAYER, PlayerSpec
from ops.llm.text.behaviours import Behaviour
from ops.settings import AddedLater, AnyCase, Conflict, Count, Listed, NonNegative, Positive, Seed, Settings, Whole

EPISODES = "episodes.parquet"
CURVE = "curve.parquet"
VIDEO = "episode.gif"
STARTS = "starts.parquet"  # the teacher's actions that lead to each world's start
TRIALS = "trials.parquet"  # what happened in each world, under each prompt of the steering test
BEHAVIOUR_COUNTS = "behaviours.json"

STEERING = "steering"  # the section, its asset, and the partition of `starts` that it reads
BEHAVIOURS_FIELD = "steering.behaviours"

UNSEEN_TEXTS = "unseen_texts"  # a column of episodes, for a player that reads prompts
UNCHANGED = "unchanged"  # stands beside the conditions' names in reports, for play under no condition

REFERENCES = ("ppo", PLAYER, "skills", "random")
"""These players are evaluated beside the arms, to give the results a scale."""


class EvaluationSettings(Settings):
    """These settings say which worlds a policy plays, and how. Every study shares them."""

    episodes: Count = Field(32, description="Worlds that every policy plays, drawn apart from those of training.")
    seed: Seed = Field(0, description="Chooses those worlds.")
    actions: Annotated[Literal["sampled", "greedy"], AnyCase] = Field(
        "sampled", description="`sampled` from the policy, or `greedy`."
    )
    max_steps: Count = Field(10_000, description="An episode that lasts this long is stopped, and counts as `cut`.")
    num_envs: Count = Field(32, description="Worlds played side by side. When one ends, the next takes its place.")
    guidance: Annotated[NonNegative, AddedLater(old_behaviour=0)] = Field(
        0, description="A weight w. A policy that reads labels acts on (1 + w) × its logits − w × those with no label."
    )


ConditionLabels = Literal["live", "garbage", "zeroed", "stale"]
"""Under a condition, a policy's labels are made as in training, from random letters, not at all, or only once."""

# A condition with these labels would ignore these keys of its `labeller`.
_IGNORED_LABELLER_KEYS = {
    "garbage": ("template", "play_template"),
    "zeroed": ("template", "play_template", "every"),
    "stale": ("every",),
}


class LabellerChange(Settings):
    """A condition may change these keys of `labeller`."""

    template: str | None = Field(None, min_length=1)
    play_template: str | None = Field(None, min_length=1)
    every: Count | None = None

    @model_validator(mode="after")
    def _refuse_two_templates(self) -> Self:
        if self.template and self.play_template:
            raise Conflict("template", "a condition has only the template for play. Keep one of the two")
        return self


class EnvChange(Settings):
    """A condition may change these keys of `env`."""

    name: str | None = Field(None, min_length=1)
    time_limit: Count | None = None
    describe: str | None = None
    wordings: str | None = None
    split: Split | None = None


class Start(Settings):
    """A `Start` is the situation in which a policy is given each world. By default that is a new game."""

    teacher_steps: tuple[Annotated[Whole, Field(ge=0)], ...] = Field(
        (0, 0), description="PPO plays first, for so many steps, or for a number between two, as in `[20, 60]`."
    )
    edits: Annotated[tuple[str, ...], Listed] = Field(
        (), description="Changes that are then made to a Craftax world, as `examine --edit` takes them: `[wood=3]`."
    )

    @field_validator("teacher_steps", mode="before")
    @classmethod
    def _read_one_number_as_a_range(cls, steps: Any) -> Any:
        if isinstance(steps, list | tuple):
            return steps
        return (steps or 0, steps or 0)

    @field_validator("teacher_steps")
    @classmethod
    def _require_a_range(cls, steps: tuple[int, ...]) -> tuple[int, ...]:
        if len(steps) not in (1, 2) or steps[0] > steps[-1]:
            raise ValueError("must be one number, or the least and the most, as in [20, 60]")
        return steps[0], steps[-1]

    @field_validator("edits")
    @classmethod
    def _rejoin_places(cls, edits: tuple[str, ...]) -> tuple[str, ...]:
        """Put an edit such as `water=2,-1` together again, since YAML splits it at the comma in a list in brackets."""
        joined: list[str] = []
        for edit in edits:
            if joined and re.fullmatch(r"[+-]?[0-9]+", edit):
                joined[-1] += f",{edit}"
            else:
                joined.append(edit)
        return tuple(joined)

    @property
    def has_teacher(self) -> bool:
        """A start has a teacher if PPO may play some steps first."""
        return self.teacher_steps[-1] > 0

    def in_words(self) -> str:
        """Describe the start, as in "a start after 20 to 60 of the teacher's steps, with wood=3"."""
        least, most = self.teacher_steps
        words = "a start in a new game"
        if self.has_teacher:
            count = f"{least} to {most}" if least < most else str(most)
            words = f"a start after {count} of the teacher's steps"
        if self.edits:
            words += f", with {' '.join(self.edits)}"
        return words

    def unused_keys(self) -> list[str]:
        """Return the teacher's steps, if it takes none."""
        return [] if self.has_teacher else ["teacher_steps"]


NEW_GAME = Start()


class Condition(Settings):
    """A `Condition` is a change to play trained policies under. What it leaves empty stays as it was in training."""

    labels: Annotated[ConditionLabels, AnyCase] = "live"
    labeller: LabellerChange = LabellerChange()
    env: EnvChange = EnvChange()
    start: Start = NEW_GAME

    @model_validator(mode="after")
    def _refuse_ignored_keys(self) -> Self:
        for key in _IGNORED_LABELLER_KEYS.get(self.labels, ()):
            if getattr(self.labeller, key):
                raise Conflict("labels", f"then labeller.{key} has no effect. Leave one of them out")
        return self


class EvaluationSection(EvaluationSettings):
    """An experiment's `evaluation` section adds what else is measured, and how the verdict is reached."""

    curve: Whole = Field(
        0, ge=0, le=100, description="Also evaluate this many checkpoints along training. Changing it retrains AWR."
    )
    video: Annotated[str, AnyCase] = Field(
        "auto", description="Whose episode the report shows: `auto`, `none`, or a policy such as `real/0`."
    )
    conditions: dict[str, Condition] = Field(
        {},
        description="Changes to play every policy under as well: a list of `garbage`, `zeroed` and `stale`, or "
        "names that each set `labels`, `labeller.template`, `labeller.every`, or keys of `env` or of `start`.",
    )
    verdict_under: str | None = Field(
        None, description="The condition that the verdict is about, such as a held-out split. Empty is no change."
    )
    margin: Positive | None = Field(
        None, description="The smallest gain in return worth having. If it is ruled out, that is `no useful gain`."
    )
    stage: Count | None = Field(
        None, description="`run --until-decided` sets it. The verdict then allows for having looked at each stage."
    )

    @model_validator(mode="after")
    def _refuse_an_unknown_condition(self) -> Self:
        if self.verdict_under not in (None, *self.conditions):
            known = ", ".join(self.conditions) or "it has none"
            raise Conflict("verdict_under", f"must be empty, or among evaluation.conditions: {known}")
        return self


class SteeringSettings(Settings):
    """The `steering` section lists behaviours to ask each policy for. With any, the verdict is about steering."""

    behaviours: str | None = Field(
        None, min_length=1, description="`craftax` for twelve of its goals, or your own file. Empty tests no steering."
    )
    split: Split = Field("test", description="The wordings to ask with: those for `test`, or for `train`.")
    worlds: Count = Field(128, description="How many of the evaluation worlds each behaviour is asked for in.")
    steps: Count = Field(24, description="How long a policy is given to do as it is asked.")
    start: Start = Field(NEW_GAME, description="The situation in which it is asked. A condition takes these keys too.")


class WorldsRecipe(Settings):
    """Any asset that plays the evaluation worlds has at least this in its recipe."""

    env: EnvSettings
    evaluation: EvaluationSettings

    def unused_keys(self) -> list[str]:
        """Return the guidance, which only a player that reads labels has."""
        return ["evaluation.guidance"]


class EvaluationRecipe(WorldsRecipe):
    """An `EvaluationRecipe` shapes one evaluation: a player with one training seed, on the evaluation worlds."""

    player: str  # an arm or a reference
    training_seed: int
    labeller: LabellerSpec | None  # only for a player that reads live labels
    llm: Annotated[PlayerSpec | None, AddedLater(old_behaviour=None)] = None  # only for a language model that plays
    notes_unseen_texts: Annotated[bool, AddedLater(old_behaviour=False)] = False

    def identity(self) -> dict[str, Any]:
        """Return the values that the fingerprint covers, with a mark for a game that is played from its frames."""
        identity = super().identity()
        if self.env.name in PIXEL_GAMES:  # a store may hold evaluations on frames that were not rounded to bytes
            identity["frames"] = "bytes"
        return identity

    def unused_keys(self) -> list[str]:
        """Return the keys that this player ignores."""
        unused = [] if self.labeller else ["evaluation.guidance"]
        if self.evaluation.actions == "greedy":
            unused.append("llm.temperature")
        return unused

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        return {"llm": "player"}


class PinnedCondition(Settings):
    """A `PinnedCondition` is a condition as a recipe holds it, with the names of files pinned to their content."""

    name: str
    env: EnvSettings  # all its keys, as it is played
    labels: ConditionLabels
    every: int | None
    template: str | None
    start: Annotated[Start, AddedLater(old_behaviour=NEW_GAME)] = NEW_GAME


class ConditionRecipe(EvaluationRecipe):
    """A `ConditionRecipe` shapes one evaluation under a condition.

    All but `condition` is as the policy was trained, so that a mismatch that nobody meant is still refused.
    """

    condition: PinnedCondition

    def unused_keys(self) -> list[str]:
        """Return also the keys that the condition leaves as they were in training."""
        unused = [*super().unused_keys(), "condition.name"]
        for key, value in self.condition.env:
            if value == getattr(self.env, key):
                unused.append(f"condition.env.{key}")
        if self.condition.labels == "live":
            unused.append("condition.labels")
        return unused

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        section = f"evaluation.conditions.{self.condition.name}"
        return {
            "condition.every": f"{section}.labeller.every",
            "condition.template": f"{section}.labeller.template",
            "condition": section,
        }


class StartsRecipe(WorldsRecipe):
    """A `StartsRecipe` shapes the teacher's play that leads to each world's start."""

    teacher_steps: tuple[int, ...]  # the least and the most

    def unused_keys(self) -> list[str]:
        """Return the worlds and the game, which the evaluation that begins at these starts states as its own."""
        return ["env", "evaluation"]


class SteeringTest(Settings):
    """A `SteeringTest` is the `steering` section as a recipe holds it, with its behaviours read from their file."""

    behaviours: tuple[Behaviour, ...]
    split: Split
    steps: int
    start: Start


class SteeringRecipe(EvaluationRecipe):
    """A `SteeringRecipe` shapes one policy's test of steering, on the evaluation worlds."""

    steering: SteeringTest

    def unused_keys(self) -> list[str]:
        """Return also the length of an episode, since a trial has its own."""
        return [*super().unused_keys(), "evaluation.max_steps"]

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        return {"evaluation.episodes": "steering.worlds"}


class BehavioursRecipe(Settings):
    """A `BehavioursRecipe` says which behaviours are counted, and in what share of the dataset."""

    env: EnvSettings
    behaviours: tuple[Behaviour, ...]  # without wordings
    best_share: float


class CurveRecipe(EvaluationRecipe):
    """A `CurveRecipe` shapes the evaluations of one policy along its training."""

    points: int  # snapshots to evaluate, at most

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        return {"points": "evaluation.curve"}


class VideoRecipe(EvaluationRecipe):
    """A `VideoRecipe` shapes the film of one evaluation episode."""

    world: int = 0
    steps: int = 300  # at most; a report's GIF must stay small
