"""A checkpoint's `policy.json` is its *card*: all that it must say of itself to be loaded and evaluated alone.

A *player* is the name of the agent. An *arm* is one of the agents that the main study compares, which differ in their
*second input*, beside the observation. That is usually a *label*: the hidden state of a model, the *labeller*, that has
read a description of the scene. A *snapshot* is the weights at one point of training.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from ops.envs.settings import EnvSettings
from ops.llm.labels.settings import NEWER_KEYS as NEWER_LABELLER_KEYS
from ops.llm.labels.settings import LabellerSpec
from ops.policies.arms import ARMS, ONLINE, SecondInput, arm_of
from ops.policies.encoders import Encoder, EncoderCanary, load_encoder
from ops.policies.settings import NO_ENCODER, Fusion, ImportedLayout
from ops.settings import Settings
from resources.errors import BadInput
from resources.files import write_json
from resources.plugins import Locations, is_pinned
from resources.store.artifact import Artifact
from resources.store.tensors import WEIGHTS

IMPORTED = "imported"  # the player of a checkpoint that was trained elsewhere

# A checkpoint has these files beside its weights.
CARD = "policy.json"
CURVES = "curves.parquet"
SHUFFLE_BANK = "shuffle_bank.safetensors"  # only the `shuffled` arm's
TEACHER = "teacher"  # only the `oracle` arm's: a folder with another checkpoint's card and weights

# These are left out of the file at their defaults, so that the same weights keep the same digest.
_NEWER_KEYS = (
    "fusion",
    "memory",
    "has_bonus_values",
    "network",
    "action_bounds",
    "is_greedy",
    "encoder",
    "encoder_canary",
)


class PolicyCard(Settings):
    """A `PolicyCard` says which network a checkpoint's weights belong to, and what that network reads."""

    player: str  # `ppo`, `imported`, an arm, `online_` and an arm, or another study's name for it
    env: EnvSettings | None  # unknown for an imported network that fits no Craftax game
    observation_size: int
    action_count: int
    width: int
    depth: int
    label_width: int | None = None  # of its second input, if it has one
    labeller: LabellerSpec | None = None  # which made the labels that it was trained on
    snapshot_steps: tuple[int, ...] = ()  # the last is that of the final weights
    frame_shape: tuple[int, ...] | None = None  # (H, W, C), if an observation is a flattened frame
    layout: ImportedLayout | None = None  # of an imported network
    fusion: Fusion = "dual_concat"
    memory: int = 0  # values that it carries from step to step
    has_bonus_values: bool = False  # a second value head, for an exploration bonus
    network: dict[str, Any] | None = None  # its class as `kind`, and its fields, unless `width` and `depth` say it all
    action_bounds: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # low and high, of continuous actions
    is_greedy: bool = False  # its logits are action values
    encoder: str = NO_ENCODER  # which turns an observation into the features that the network reads
    encoder_canary: EncoderCanary | None = None  # only for a user's own

    @classmethod
    def of_network(cls, player: str, env: EnvSettings, network: dict[str, Any], observation_size: int) -> Self:
        """Make the card of a Flax network that is given as its class's name and its fields."""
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

    @classmethod
    def read(cls, checkpoint: Artifact) -> Self:
        """Read a checkpoint's card, and refuse an artifact that has none."""
        if CARD not in checkpoint:
            raise BadInput(f"{checkpoint.manifest.name} was never trained, so it has no policy.", file=checkpoint.path)
        return cls.model_validate(checkpoint.read_json(CARD))

    def write(self, folder: Path) -> None:
        """Write the card into a checkpoint's folder."""
        unused_keys: dict[str, Any] = dict.fromkeys(self.keys_at_defaults(_NEWER_KEYS), True)
        if self.labeller:
            unused_keys["labeller"] = dict.fromkeys(self.labeller.keys_at_defaults(NEWER_LABELLER_KEYS), True)
            if self.labeller.has_writer:
                unused_keys["labeller"]["writer"] = self.labeller.writer.keys_at_defaults(["thinking"])
        write_json(folder / CARD, self.model_dump(mode="json", exclude=unused_keys))

    def load_encoder(self, locations: Locations) -> Encoder | None:
        """Return the policy's encoder, if it has one. `locations` says where a user's own is on this machine."""
        encoder = load_encoder(self.encoder, self.env, self.observation_size, locations, self.encoder_field)
        if encoder and self.encoder_canary:
            self.encoder_canary.require_same(encoder)
        return encoder

    def with_encoder_canary(self, sample_observations: Callable[[], np.ndarray], locations: Locations) -> Self:
        """Record what a user's encoder makes of some (N, size) observations. They are sampled only if there is one."""
        if not is_pinned(self.encoder):
            return self
        encoder = self.load_encoder(locations)
        assert encoder
        return self.model_copy(update={"encoder_canary": EncoderCanary.of(encoder, sample_observations())})

    def behind(self, encoder: Encoder | None) -> Self:
        """Return the card of the network alone, whose observations are the features of this card's `encoder`."""
        if encoder is None:
            return self
        feature_count = encoder.feature_count(self.observation_size)
        return self.model_copy(update={"observation_size": feature_count, "encoder": NO_ENCODER})

    @property
    def arm(self) -> str:
        """The arm is the player's name without `online_`. For a player such as `ppo`, that is not in `ARMS`."""
        return arm_of(self.player)

    @property
    def encoder_field(self) -> str:
        """The policy's encoder was chosen by this setting."""
        return "awr.encoder" if self.arm in ARMS else "ppo.encoder"

    @property
    def is_flax(self) -> bool:
        """The weights are Flax's if the policy learned by playing. Offline and imported ones are torch's."""
        return self.network is not None or self.player == "ppo" or self.player.startswith(ONLINE)

    @property
    def second_input(self) -> SecondInput:
        """The second input is what the network is given beside the observation."""
        if not self.label_width:
            return SecondInput.NONE
        if self.layout:  # an imported network has no arm
            return SecondInput.LABELS
        return ARMS[self.arm].second_input

    @property
    def private_columns(self) -> int:
        """The policy is blind to this many columns at the end of an observation. Only an arm is blind to any."""
        return self.env.private_columns if self.env and self.arm in ARMS else 0

    @property
    def reads_labels(self) -> bool:
        """A policy reads labels if it must be given them, whether of its own scene or of another."""
        return self.second_input in (SecondInput.LABELS, SecondInput.SHUFFLED)

    @property
    def reads_live_labels(self) -> bool:
        """A policy reads live labels if they must be made for each scene as it plays."""
        return self.second_input is SecondInput.LABELS


def snapshot_file(card: PolicyCard, number: int) -> str:
    """Return the file that has the weights of `card.snapshot_steps[number]`. The last are the final weights."""
    steps = card.snapshot_steps
    if not steps or steps[number] == steps[-1]:
        return WEIGHTS
    return f"snapshots/{steps[number]}.safetensors"
