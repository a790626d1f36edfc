"""The experiment: every setting, composed from each subject's own."""

import re

from pydantic import Field, field_validator

from ops.cluster.settings import ScheduleSettings
from ops.dataset.settings import DatasetSettings, ReturnsSettings
from ops.envs.settings import EnvSettings
from ops.evaluation.settings import EvaluationSettings
from ops.execution import ExecutionSettings
from ops.labels.settings import LabellerSettings
from ops.offline.settings import AwrSettings
from ops.ppo.settings import PpoSettings
from ops.settings import Seed, Settings


class Experiment(Settings):
    name: str = Field(
        "experiment",
        description="Names the experiment in Dagster, MLflow and `status`. The default is the file's name.",
    )
    seed: Seed = Field(0, description="Seeds PPO and the dataset.")
    env: EnvSettings = Field(EnvSettings(), description="The game.")
    ppo: PpoSettings = Field(PpoSettings(), description="The agent whose play becomes the dataset.")
    dataset: DatasetSettings = Field(DatasetSettings(), description="The offline dataset.")
    labeller: LabellerSettings = Field(LabellerSettings(), description="The model that reads each scene.")
    returns: ReturnsSettings = Field(ReturnsSettings(), description="Discounted returns.")
    awr: AwrSettings = Field(AwrSettings(), description="The offline learner, and the arms to compare.")
    evaluation: EvaluationSettings = Field(EvaluationSettings(), description="How policies are measured.")
    execution: ExecutionSettings = Field(
        ExecutionSettings(), description="Where and how fast. Changing these rebuilds nothing."
    )
    schedule: ScheduleSettings = Field(ScheduleSettings(), description="Re-labelling, while `craftline ui` runs.")

    @field_validator("name")
    @classmethod
    def _safe_everywhere(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}", name):
            raise ValueError(
                "must be at most 80 ASCII letters, digits, dots, dashes or underscores, "
                "starting with a letter or digit, as in my-study"
            )
        return name
