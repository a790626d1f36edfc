"""The experiment, composed from each subject's own settings. `assets.registry` adds each further study's."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, Field, PrivateAttr, ValidationInfo, field_validator

from ops.algorithms.offline.settings import AwrSettings
from ops.algorithms.online.settings import OnlineSettings
from ops.algorithms.ppo.settings import PpoSettings
from ops.data.settings import DatasetSettings, ReturnsSettings
from ops.envs.settings import EnvSection
from ops.evaluation.settings import MeasuringSettings
from ops.execution.settings import ExecutionSettings, ScheduleSettings
from ops.llm.labels.settings import LabellerSettings
from ops.llm.player.settings import PlayerSettings
from ops.policies.arms import expand_auto, restore_auto
from ops.probes.settings import ProbesSettings
from ops.settings import Seed, Settings, safe_name
from resources.errors import BadInput

VARIANT_MARK = "--"
VARIANTS = "variants"  # the key of `sweep` that has the named ones
Section = TypeVar("Section", bound=Settings)


@dataclass(frozen=True)
class Source:
    """Where an experiment was read from. It is no setting, so equal experiments may differ in it."""

    name: str = field(default="", compare=False)  # a preset's, or a file's path
    is_overridden: bool = field(default=False, compare=False)


class Experiment(Settings):
    _source: Source = PrivateAttr(Source())

    name: Annotated[str, AfterValidator(safe_name)] = Field(
        "experiment",
        description="Names the experiment in Dagster, MLflow and `status`. The default is the file's name.",
    )
    study: str = "main"
    seed: Seed = Field(0, description="Seeds PPO, the dataset and the skills.")
    env: EnvSection = Field(EnvSection(), description="The game.")
    ppo: PpoSettings = Field(PpoSettings(), description="The agent whose play becomes the dataset.")
    dataset: DatasetSettings = Field(DatasetSettings(), description="The offline dataset.")
    labeller: LabellerSettings = Field(LabellerSettings(), description="The model that reads each scene.")
    returns: ReturnsSettings = Field(ReturnsSettings(), description="Discounted returns.")
    probes: ProbesSettings = Field(ProbesSettings(), description="What a linear model can read from the labels.")
    awr: AwrSettings = Field(AwrSettings(), description="The offline learner, and the arms to compare.")
    online: OnlineSettings = Field(
        OnlineSettings(), description="PPO with hidden states in the loop. It uses `awr`'s seeds and network."
    )
    player: PlayerSettings = Field(PlayerSettings(), description="A language model that chooses the actions itself.")
    evaluation: MeasuringSettings = Field(MeasuringSettings(), description="How policies are measured.")
    execution: ExecutionSettings = Field(
        ExecutionSettings(), description="Where and how fast. Changing these rebuilds nothing."
    )
    schedule: ScheduleSettings = Field(ScheduleSettings(), description="Re-labelling, while `craftline ui` runs.")
    sweep: dict[str, tuple[Any, ...] | dict[str, dict[str, Any]]] = Field(
        {},
        description="Values to try for any keys, as in `{awr.beta: [1, 10], seed: [0, 1]}`. Under `variants`, each "
        "name sets several keys together. Each mix is run.",
    )

    @field_validator("awr", "online")
    @classmethod
    def _name_each_arm(cls, section: AwrSettings | OnlineSettings, info: ValidationInfo) -> Settings:
        labeller = info.data.get("labeller", LabellerSettings())  # absent if it is invalid, which is reported first
        return section.model_copy(update={"arms": expand_auto(section.arms, labeller)})

    @property
    def source(self) -> Source:
        return self._source

    def read_from(self, source: Source) -> Self:
        copy = self.model_copy()
        copy._source = source
        return copy

    def with_auto_arms(self) -> Self:
        """As it would be written, for settings that may get another back end. It can't be planned."""
        sections: dict[str, AwrSettings | OnlineSettings] = {"awr": self.awr, "online": self.online}
        return self.model_copy(
            update={
                key: section.model_copy(update={"arms": restore_auto(section.arms, self.labeller)})
                for key, section in sections.items()
            }
        )

    def section(self, kind: type[Section]) -> Section:
        """A further study's, with its type."""
        return next(value for _, value in self if type(value) is kind)

    @property
    def uses_language_model(self) -> bool:
        return self.study == "main" and (self.player.enabled or self.dataset.is_played_by("player"))

    def require_main_study(self, reason: str) -> None:
        if self.study != "main":
            raise BadInput(f"{self.name} is a {self.study} study. {reason}", field="study")

    @property
    def family(self) -> str:
        """For a variant, its sweep's name. Variants share their queue, their workers and their cap on jobs."""
        return self.name.partition(VARIANT_MARK)[0]
