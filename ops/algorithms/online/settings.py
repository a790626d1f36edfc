"""Settings of the online arms. Their networks and seeds are those of `awr`, so that the two can be compared."""

from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field, field_validator

from ops.algorithms.settings import UpdateSettings
from ops.envs.settings import EnvSettings
from ops.llm.labels.settings import LabellerSpec
from ops.policies.arms import ArmName
from ops.policies.settings import Fusion
from ops.settings import Listed, Settings
from resources.errors import BadInput
from resources.plugins import Locations
from resources.store.artifact import Artifact
from resources.store.lineage import start_name

# An offline policy from outside the experiment, as the start of fine-tuning.


FIELD = "online.start"


def open_start(folder: str) -> Artifact:
    try:
        return Artifact.open(Path(folder), "awr_policy")
    except BadInput as error:
        raise BadInput(f"{FIELD} is not scratch or awr. {error.message}", file=error.file, field=FIELD) from None


def open_pinned_start(pinned: str, locations: Locations) -> Artifact:
    checkpoint = open_start(locations[pinned])
    if start_name(checkpoint.manifest) != pinned:
        raise BadInput(f"{FIELD}: {checkpoint.path} has changed since the run began. Run again.", field=FIELD)
    return checkpoint


SCRATCH, AWR = "scratch", "awr"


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
    arms: Annotated[tuple[ArmName, ...], Listed] = Field(
        (), description="Arms to train with PPO, as in `awr.arms`. Empty trains none."
    )


class FreshNetwork(Settings):
    width: int
    depth: int
    fusion: Fusion
    label_width: int | None
    shuffle_bank: int | None


class OnlineRecipe(Settings):
    env: EnvSettings
    online: OnlineTraining
    arm: ArmName
    training_seed: int
    network: FreshNetwork | None  # None takes the starting policy's
    labeller: LabellerSpec | None  # only for an arm that reads live labels
