"""Settings of the online arms. Their networks and seeds are those of `awr`, so that the two can be compared."""

from typing import Annotated, ClassVar

from pydantic import Field, field_validator

from ops.envs.settings import EnvSettings
from ops.labels.settings import LabellerSpec
from ops.offline.settings import Arm, Fusion
from ops.ppo.settings import UpdateSettings
from ops.settings import AnyCase, Settings

ONLINE = "online_"
"""With an arm, it names a player."""

SCRATCH, AWR = "scratch", "awr"


def arm_of(player: str) -> str:
    return player.removeprefix(ONLINE)


class OnlineTraining(UpdateSettings):
    section: ClassVar[str] = "online"

    start: str = Field(
        SCRATCH,
        min_length=1,
        description="`scratch`; `awr`, to fine-tune each arm's offline policy; or the folder of one `awr_policy`.",
    )

    @field_validator("start")
    @classmethod
    def _any_case(cls, start: str) -> str:
        return start.lower() if start.lower() in (SCRATCH, AWR) else start

    @property
    def starts_from_folder(self) -> bool:
        return self.start not in (SCRATCH, AWR)


class OnlineSettings(OnlineTraining):
    arms: tuple[Annotated[Arm, AnyCase], ...] = Field((), description="Arms to train with PPO. Empty trains none.")

    @field_validator("arms")
    @classmethod
    def _once_each(cls, arms: tuple[Arm, ...]) -> tuple[Arm, ...]:
        return tuple(dict.fromkeys(arms))


class FreshNetwork(Settings):
    width: int
    depth: int
    fusion: Fusion
    label_width: int | None
    shuffle_bank: int | None


class OnlineRecipe(Settings):
    env: EnvSettings
    online: OnlineTraining
    arm: Arm
    training_seed: int
    network: FreshNetwork | None  # None takes the starting policy's
    labeller: LabellerSpec | None  # only for the arm that reads live labels
