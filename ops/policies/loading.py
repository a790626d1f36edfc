"""A `PolicyLoader` turns a checkpoint into a `Policy`, and makes the environment that the policy plays.

A checkpoint's *card* is the file that describes its network, and a *snapshot* is its weights at one point of training.
An *actor* runs the bare network, and a `Policy` wraps it with checks of its inputs. A *teacher* is the PPO agent whose
action probabilities one kind of policy takes as a second input.
"""

import pkgutil
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ops.envs.settings import BUILT_IN_GAMES
from ops.envs.vector import MakeEnvs
from ops.job import Job
from ops.policies.arms import SecondInput
from ops.policies.card import TEACHER, PolicyCard
from ops.policies.observations import FlattenBatch, ObservationReader
from ops.policies.policy import Actor, Policy
from resources.errors import CraftlineError
from resources.plugins import Locations
from resources.store.artifact import Artifact

if TYPE_CHECKING:
    from ops.envs.environment import Environment


Reward = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""A reward function takes (N, size) observations and their N actions, and returns (N,) rewards."""


class PolicyLoader:
    """A `PolicyLoader` loads the main study's checkpoints.

    Another study overrides what differs, and names its subclass in `Study.policy_loader`. Imports are inside the
    methods, so that a policy needs only the framework that trained it.
    """

    def __init__(self, checkpoint: Artifact, locations: Locations | None = None) -> None:
        """Open a checkpoint. `locations` says where a user's encoder is, in case it has moved since training."""
        self.checkpoint = checkpoint
        self.locations = {**checkpoint.manifest.locations, **(locations or {})}
        self.card = PolicyCard.read(checkpoint)
        self.is_always_greedy = self.card.is_greedy  # whatever an evaluation's settings say

    def policy(self, device: str, snapshot: int = -1) -> Policy:
        """Load one snapshot as a `Policy`, with its teacher if it has one. Snapshot -1 is the final weights."""
        teacher = None
        if self.card.second_input is SecondInput.TEACHER:
            teacher = PolicyLoader(self.checkpoint.subfolder(TEACHER), self.locations).policy(device)
        reader = ObservationReader(self.card.observation_size, self.card.frame_shape, self.game_flattening)
        return Policy(self.card, self.actor(device, snapshot), teacher, reader)

    def game_flattening(self) -> FlattenBatch | None:
        """Load the game, and return what made its observations into rows in training. A game in JAX needs nothing."""
        if self.card.env is None or self.card.env.name in BUILT_IN_GAMES:
            return None
        from ops.envs.loading import load_environment

        flattener = load_environment(self.card.env.without_scenes(), self.locations).flattener
        return flattener.flatten_batch if flattener else None

    def actor(self, device: str, snapshot: int) -> Actor:
        """Load one snapshot's network onto a device, in the framework that trained it."""
        encoder = self.card.load_encoder(self.locations)
        if self.card.is_flax:
            from ops.policies.flax_actor import load_flax_actor

            return load_flax_actor(self.checkpoint, self.card, device, snapshot, encoder)

        from ops.policies.torch_actor import load_torch_actor

        return load_torch_actor(self.checkpoint, self.card, device, snapshot, encoder)

    def env(self, job: Job[Any]) -> "Environment | MakeEnvs":
        """Return the environment that the job's recipe names, as this policy must see it."""
        from ops.envs.loading import load_environment

        return load_environment(job.recipe.env, job.locations, job.execution.device)

    def learned_reward(self, device: str) -> Reward:
        """Return the reward function that was learned with the policy. The main study learns none, so this refuses."""
        raise CraftlineError(f"{self.checkpoint.manifest.name} has learned no reward.")


def loader_of(checkpoint: Artifact, loaders: Mapping[str, str], locations: Locations | None = None) -> PolicyLoader:
    """Return the loader of a checkpoint from any study. `loaders` has a `module:class` for each checkpoint asset."""
    loader_class = pkgutil.resolve_name(loaders[checkpoint.manifest.asset])
    return loader_class(checkpoint, locations)
