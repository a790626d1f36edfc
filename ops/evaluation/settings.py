"""Settings of evaluation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ops.envs.settings import PIXEL_GAMES, EnvSettings, Split
from ops.llm.labels.settings import LabellerSpec
from ops.llm.player.settings import PLAYER, PlayerSpec
from ops.settings import AddedLater, AnyCase, Conflict, Count, Positive, Seed, Settings, Whole

EPISODES, CURVE, VIDEO = "episodes.parquet", "curve.parquet", "episode.gif"
UNSEEN_TEXTS = "unseen_texts"  # a column of episodes, for a player that reads prompts
REFERENCES = ("ppo", PLAYER, "skills", "random")
"""Players that are evaluated beside the arms, to give the results a scale."""


class EvaluationSettings(Settings):
    episodes: Count = Field(32, description="Worlds that every policy plays, drawn apart from those of training.")
    seed: Seed = Field(0, description="Chooses those worlds.")
    actions: Annotated[Literal["sampled", "greedy"], AnyCase] = Field(
        "sampled", description="`sampled` from the policy, or `greedy`."
    )
    max_steps: Count = Field(10_000, description="An episode that lasts this long is stopped, and counts as `cut`.")
    num_envs: Count = Field(32, description="Worlds played side by side. When one ends, the next takes its place.")


Labels = Literal["live", "garbage", "zeroed", "stale"]
UNCHANGED = "unchanged"  # in reports, beside the conditions' names


class LabellerChange(Settings):
    template: str | None = Field(None, min_length=1)
    every: Count | None = None


class EnvChange(Settings):
    name: str | None = Field(None, min_length=1)
    time_limit: Count | None = None
    describe: str | None = None
    wordings: str | None = None
    split: Split | None = None


class Condition(Settings):
    """A change to play trained policies under. What it leaves empty stays as it was in training."""

    labels: Annotated[Labels, AnyCase] = "live"
    labeller: LabellerChange = LabellerChange()
    env: EnvChange = EnvChange()

    @model_validator(mode="after")
    def _all_has_an_effect(self) -> Self:
        unused = {"garbage": ("template",), "zeroed": ("template", "every"), "stale": ("every",)}.get(self.labels, ())
        if key := next((key for key in unused if getattr(self.labeller, key)), None):
            raise Conflict("labels", f"then labeller.{key} has no effect. Leave one of them out")
        return self


class MeasuringSettings(EvaluationSettings):
    curve: Whole = Field(
        0, ge=0, le=100, description="Also evaluate this many checkpoints along training. Changing it retrains AWR."
    )
    video: Annotated[str, AnyCase] = Field(
        "auto", description="Whose episode the report shows: `auto`, `none`, or a policy such as `real/0`."
    )
    conditions: dict[str, Condition] = Field(
        {},
        description="Changes to play every policy under as well: a list of `garbage`, `zeroed` and `stale`, or "
        "names that each set `labels`, `labeller.template`, `labeller.every` or keys of `env`.",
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
    def _names_a_condition(self) -> Self:
        if self.verdict_under not in (None, *self.conditions):
            known = ", ".join(self.conditions) or "it has none"
            raise Conflict("verdict_under", f"must be empty, or among evaluation.conditions: {known}")
        return self


class WorldsRecipe(Settings):
    env: EnvSettings
    evaluation: EvaluationSettings


class EvaluationRecipe(WorldsRecipe):
    player: str  # an arm or a reference
    training_seed: int
    labeller: LabellerSpec | None  # only for a player that reads live labels
    llm: Annotated[PlayerSpec | None, AddedLater(old_behaviour=None)] = None
    notes_unseen_texts: Annotated[bool, AddedLater(old_behaviour=False)] = False

    def identity(self) -> dict[str, Any]:
        # A store may hold evaluations on frames that were not rounded to bytes.
        return super().identity() | ({"frames": "bytes"} if self.env.name in PIXEL_GAMES else {})


class PinnedCondition(Settings):
    name: str
    env: EnvSettings  # whole, and as it is played
    labels: Labels
    every: int | None
    template: str | None


class ConditionRecipe(EvaluationRecipe):
    """Its other keys are as the policy was trained, so that a mismatch that nobody meant is still refused."""

    condition: PinnedCondition


class CurveRecipe(EvaluationRecipe):
    points: int


class VideoRecipe(EvaluationRecipe):
    world: int = 0
    steps: int = 300  # at most; a report's GIF must stay small
