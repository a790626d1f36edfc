"""`policy.json`: what a checkpoint needs to say of itself to be loaded and evaluated alone."""

from pathlib import Path
from typing import Any, Self

from ops.envs.settings import EnvSettings
from ops.llm.labels.settings import LabellerSpec
from ops.policies.arms import ARMS, ONLINE, SecondInput, arm_of
from ops.policies.settings import Fusion, Layout
from ops.settings import Settings
from resources.errors import BadInput
from resources.files import write_json
from resources.store.artifact import Artifact
from resources.store.tensors import WEIGHTS

IMPORTED = "imported"
CARD, CURVES = "policy.json", "curves.parquet"
SHUFFLE_BANK, TEACHER = "shuffle_bank.safetensors", "teacher"
_NEWER_KEYS = ("fusion", "memory", "has_bonus_values", "network", "action_bounds", "is_greedy")


class PolicyCard(Settings):
    player: str  # `ppo`, `imported`, an arm, or `online_` and an arm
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
    fusion: Fusion = "dual_concat"
    memory: int = 0
    has_bonus_values: bool = False
    network: dict[str, Any] | None = None  # its `kind` and fields, unless `width` and `depth` say it all
    action_bounds: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # low and high, of continuous actions
    is_greedy: bool = False  # its logits are action values

    @classmethod
    def of_network(cls, player: str, env: EnvSettings, network: dict[str, Any], observation_size: int) -> Self:
        return cls(
            player=player,
            env=env,
            observation_size=observation_size,
            action_count=network["action_count"],
            width=network.get("width", 0),
            depth=network.get("depth", 0),
            frame_shape=network.get("frame_shape"),
            network=network,
        )

    @property
    def arm(self) -> str:
        return arm_of(self.player)

    @property
    def is_flax(self) -> bool:
        return self.network is not None or self.player == "ppo" or self.player.startswith(ONLINE)

    @property
    def second_input(self) -> SecondInput:
        if self.layout:
            return SecondInput.LABELS if self.label_width else SecondInput.NONE
        return ARMS[self.arm].second_input if self.label_width else SecondInput.NONE

    @property
    def private_columns(self) -> int:
        """Those at the end of an observation that this policy is blind to."""
        return self.env.private_columns if self.env and self.arm in ARMS else 0

    @property
    def reads_labels(self) -> bool:
        return self.second_input in (SecondInput.LABELS, SecondInput.SHUFFLED)

    @property
    def reads_live_labels(self) -> bool:
        return self.second_input is SecondInput.LABELS

    def write(self, folder: Path) -> None:
        # Newer keys are left out at their defaults, so that the same weights keep the same digest.
        unused = {key for key in _NEWER_KEYS if getattr(self, key) == type(self).model_fields[key].default}
        write_json(folder / CARD, self.model_dump(mode="json", exclude=unused))

    @classmethod
    def read(cls, checkpoint: Artifact) -> Self:
        if CARD not in checkpoint:
            raise BadInput(f"{checkpoint.manifest.name} was never trained, so it has no policy.", file=checkpoint.path)
        return cls.model_validate(checkpoint.read_json(CARD))


def snapshot_file(card: PolicyCard, number: int) -> str:
    steps = card.snapshot_steps
    return WEIGHTS if not steps or steps[number] == steps[-1] else f"snapshots/{steps[number]}.safetensors"
