"""Settings of evaluation."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ops.envs.settings import PIXEL_GAMES, EnvSettings
from ops.llm.labels.settings import LabellerSpec
from ops.llm.player.settings import PLAYER, PlayerSpec
from ops.settings import AddedLater, AnyCase, Count, Seed, Settings, Whole

EPISODES, CURVE, VIDEO = "episodes.parquet", "curve.parquet", "episode.gif"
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


class MeasuringSettings(EvaluationSettings):
    curve: Whole = Field(
        0, ge=0, le=100, description="Also evaluate this many checkpoints along training. Changing it retrains AWR."
    )
    video: Annotated[str, AnyCase] = Field(
        "auto", description="Whose episode the report shows: `auto`, `none`, or a policy such as `real/0`."
    )


class WorldsRecipe(Settings):
    env: EnvSettings
    evaluation: EvaluationSettings


class EvaluationRecipe(WorldsRecipe):
    player: str  # an arm or a reference
    training_seed: int
    labeller: LabellerSpec | None  # only for a player that reads live labels
    llm: Annotated[PlayerSpec | None, AddedLater(old_behaviour=None)] = None

    def identity(self) -> dict[str, Any]:
        # A store may hold evaluations on frames that were not rounded to bytes.
        return super().identity() | ({"frames": "bytes"} if self.env.name in PIXEL_GAMES else {})


class CurveRecipe(EvaluationRecipe):
    points: int


class VideoRecipe(EvaluationRecipe):
    world: int = 0
    steps: int = 300  # at most; a report's GIF must stay small
