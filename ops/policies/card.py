"""`policy.json`: what a checkpoint needs to say of itself to be loaded and evaluated alone."""

from pathlib import Path
from typing import Self

from ops.envs.settings import EnvSettings
from ops.imports.settings import Layout
from ops.labels.settings import LabellerSpec
from ops.settings import Settings
from resources.files import write_json
from resources.store.artifact import Artifact

CHECKPOINT_ASSETS = ("ppo_policy", "awr_policy", "imported_policy")
IMPORTED = "imported"
CARD, WEIGHTS, CURVES = "policy.json", "weights.safetensors", "curves.parquet"
SHUFFLE_BANK = "shuffle_bank.safetensors"


class PolicyCard(Settings):
    player: str  # `ppo`, `imported`, or an arm
    env: EnvSettings | None  # unknown for an imported network that fits no Craftax game
    observation_size: int
    action_count: int
    width: int
    depth: int
    label_width: int | None = None
    labeller: LabellerSpec | None = None
    snapshot_steps: tuple[int, ...] = ()
    frame_shape: tuple[int, ...] | None = None
    layout: Layout | None = None  # of an imported network

    @property
    def reads_labels(self) -> bool:
        return self.labeller is not None or bool(self.layout and self.label_width)

    @property
    def reads_live_labels(self) -> bool:
        return self.reads_labels and self.player != "shuffled"

    def write(self, folder: Path) -> None:
        write_json(folder / CARD, self.model_dump(mode="json"))

    @classmethod
    def read(cls, checkpoint: Artifact) -> Self:
        return cls.model_validate(checkpoint.read_json(CARD))


def snapshot_file(card: PolicyCard, number: int) -> str:
    steps = card.snapshot_steps
    return WEIGHTS if not steps or steps[number] == steps[-1] else f"snapshots/{steps[number]}.safetensors"
