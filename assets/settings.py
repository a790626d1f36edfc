"""An `Experiment` gathers all the settings of a run. `assets.registry` adds the sections of the other studies.

A *study* is a research question with the assets that answer it, and the sections here are the main study's. Its *arms*
are the agents that it compares. Which of them `auto` stands for depends on the *labeller*, the model whose hidden
states some arms read. A *variant* is one combination of the values that a sweep tries.
"""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, Field, PrivateAttr, ValidationInfo, field_validator

from ops.algorithms.offline.settings import AwrSettings
from ops.algorithms.online.settings import OnlineSettings
from ops.algorithms.ppo.settings import PpoSettings
from ops.data.settings import DatasetSettings, ReturnsSettings
from ops.envs.settings import EnvSection
from ops.evaluation.settings import EvaluationSection, SteeringSettings
from ops.execution.settings import ExecutionSettings, ScheduleSettings
from ops.llm.labels.settings import LabellerSettings
from ops.llm.player.settings import PlayerSettings
from ops.policies.arms import expand_auto, restore_auto
from ops.probes.settings import ProbesSettings
from ops.settings import Seed, Settings, safe_name
from resources.errors import BadInput

VARIANT_MARK = "--"
"""In a variant's name, this separates the sweep's name from the variant's values, as in `study--beta-5`."""

VARIANTS = "variants"
"""Named variants are written under this key of `sweep`."""

FROM_PYTHON = "Python"
"""This is the source of an experiment that was given as a dictionary."""

Section = TypeVar("Section", bound=Settings)


@dataclass(frozen=True)
class ExperimentSource:
    """An `ExperimentSource` says where an experiment was read from. Equal experiments may differ in it."""

    name: str = field(default="", compare=False)  # a file's path, the name of a preset or a run, or `Python`
    overrides: tuple[str, ...] = field(default=(), compare=False)  # as `--set` takes them
    commits: Mapping[str, str] = field(default_factory=dict, compare=False)  # of a run's models, by `MODEL@REVISION`
    # If this is a kept run with its settings unchanged, the fingerprints that it planned: by variant, and then by step.
    planned: Mapping[int, Mapping[str, str]] = field(default_factory=dict, compare=False)

    @property
    def run_number(self) -> str:
        """A kept run with its settings unchanged has this ending to its name, such as `@2`. Any other has ""."""
        if not self.planned:
            return ""
        return self.name[self.name.rindex("@") :]

    @property
    def advice_to_run(self) -> str:
        """The advice is a sentence that tells the user how to build what the experiment lacks."""
        if self.name == FROM_PYTHON:
            return "Give it to `materialize` first."
        options = [word for override in self.overrides for word in ("--set", override)]
        return f"Run `craftline run {shlex.join([self.name, *options])}` first."

    def of_variant(self, position: int) -> Self:
        """Return the source of one of the experiment's variants, which is then its own only variant."""
        if not self.planned:
            return self
        return replace(self, planned={0: self.planned.get(position, {})})


class Experiment(Settings):
    """An `Experiment` is a validated experiment file, with one section for each subject. It is frozen."""

    _source: ExperimentSource = PrivateAttr(ExperimentSource())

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
    evaluation: EvaluationSection = Field(EvaluationSection(), description="How policies are measured.")
    steering: SteeringSettings = Field(SteeringSettings(), description="Whether policies do what they are asked to.")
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
    def _expand_auto_arms(cls, section: AwrSettings | OnlineSettings, info: ValidationInfo) -> Settings:
        """Replace `auto` in a list of arms with the default arms for this labeller."""
        # The labeller is absent if it is invalid, and that error is then reported first.
        labeller = info.data.get("labeller", LabellerSettings())
        return section.model_copy(update={"arms": expand_auto(section.arms, labeller)})

    @property
    def source(self) -> ExperimentSource:
        """The source names the preset or file that the experiment was read from."""
        return self._source

    @property
    def shown_name(self) -> str:
        """The shown name has the number of a kept run, which tells it from other runs of the same experiment."""
        return self.name + self.source.run_number

    @property
    def family(self) -> str:
        """The family is the name of the sweep that this is a variant of, or else the experiment's name.

        The variants of a family share their queue, their workers and their cap on jobs.
        """
        return self.name.partition(VARIANT_MARK)[0]

    @property
    def uses_language_model(self) -> bool:
        """An experiment uses a language model as a player if that is evaluated, or plays the dataset."""
        return self.study == "main" and (self.player.enabled or self.dataset.is_played_by("player"))

    def with_source(self, source: ExperimentSource) -> Self:
        """Return a copy that remembers `source` as where it was read from."""
        copy = self.model_copy()
        copy._source = source
        return copy

    def with_auto_arms(self) -> Self:
        """Return a copy with `auto` in place of the default arms, as a user would write it.

        It is for settings that may get another back end, whose default arms differ. The copy can't be planned.
        """
        awr = self.awr.model_copy(update={"arms": restore_auto(self.awr.arms, self.labeller)})
        online = self.online.model_copy(update={"arms": restore_auto(self.online.arms, self.labeller)})
        return self.model_copy(update={"awr": awr, "online": online})

    def section(self, kind: type[Section]) -> Section:
        """Return the section whose class is `kind`. The other studies find their settings in this way."""
        return next(value for _, value in self if type(value) is kind)

    def require_main_study(self, reason: str) -> None:
        """Refuse an experiment of any other study, with `reason` at the end of the message."""
        if self.study != "main":
            raise BadInput(f"{self.name} is a {self.study} study. {reason}", field="study")
