"""These are the settings of the online arms, which an experiment file has as its `online` section.

An *arm* is one of the agents that a study compares, and an online arm is trained with PPO. Its network and seeds are
those of the offline section, `awr`, so that the two can be compared. Some arms read a *label* beside the observation: a
vector from a model, the *labeller*. A *recipe* is the settings that shape one trained policy.
"""

from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field, field_validator

from ops.algorithms.settings import UpdateSettings
from ops.envs.settings import EnvSettings
from ops.llm.labels.settings import LabellerSpec
from ops.policies.arms import ARMS, ArmName, SecondInput
from ops.policies.settings import NO_ENCODER, EncoderName, Fusion
from ops.settings import EntryOf, Listed, Settings
from resources.errors import BadInput
from resources.plugins import Locations
from resources.store.artifact import Artifact
from resources.store.lineage import start_name

# `online.start` is one of these two, or else a folder.
SCRATCH = "scratch"
AWR = "awr"

_START_FIELD = "online.start"


class OnlineTraining(UpdateSettings):
    """`OnlineTraining` holds what shapes one online policy: PPO's update, and the weights that it starts from."""

    section: ClassVar[str] = "online"

    start: str = Field(
        SCRATCH,
        min_length=1,
        description="`scratch`; `awr`, to fine-tune each arm's offline policy; or the folder of one `awr_policy`.",
    )

    @field_validator("start")
    @classmethod
    def _any_case(cls, start: str) -> str:
        """Accept the two words in any case, and leave a folder's name as it is."""
        return start.lower() if start.lower() in (SCRATCH, AWR) else start

    @property
    def starts_from_folder(self) -> bool:
        """Training starts from a folder if it fine-tunes an offline policy from outside the experiment."""
        return self.start not in (SCRATCH, AWR)


class OnlineSettings(OnlineTraining):
    """`OnlineSettings` is an experiment's whole `online` section: how to train a policy, and which ones to train."""

    arms: Annotated[tuple[ArmName, ...], Listed] = Field(
        (), description="Arms to train with PPO, as in `awr.arms`. Empty trains none."
    )


class FreshNetwork(Settings):
    """A `FreshNetwork` describes the network of an arm that starts from scratch, with the values of `awr`."""

    width: int
    depth: int
    encoder: EncoderName = NO_ENCODER
    fusion: Fusion
    label_width: int | None
    shuffle_bank: int | None  # only for the `shuffled` arm


class OnlineRecipe(Settings):
    """An `OnlineRecipe` holds all that shapes one `online_policy`, apart from its inputs."""

    env: EnvSettings
    online: OnlineTraining
    arm: ArmName
    training_seed: int
    network: FreshNetwork | None  # None takes the starting policy's
    labeller: LabellerSpec | None  # only for an arm that reads live labels

    def unused_keys(self) -> list[str]:
        """Return the network's keys that only an arm with a second input has."""
        if ARMS[self.arm].second_input is SecondInput.NONE:
            return ["network.label_width", "network.fusion"]
        return ["network.label_width"]

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        return {"arm": EntryOf("online.arms"), "training_seed": EntryOf("awr.seeds"), "network": "awr"}


def open_start(folder: str) -> Artifact:
    """Open the `awr_policy` in the folder that `online.start` names."""
    try:
        return Artifact.open(Path(folder), "awr_policy")
    except BadInput as error:
        problem = f"{_START_FIELD} is not scratch or awr. {error.message}"
        raise BadInput(problem, file=error.file, field=_START_FIELD) from None


def open_pinned_start(pinned: str, locations: Locations) -> Artifact:
    """Open the `awr_policy` that a recipe names by its content, and refuse a folder that now holds another."""
    checkpoint = open_start(locations[pinned])
    if start_name(checkpoint.manifest) != pinned:
        problem = f"{_START_FIELD}: {checkpoint.path} has changed since the run began. Run again."
        raise BadInput(problem, field=_START_FIELD)
    return checkpoint
