"""From a checkpoint to a `Policy`, and to the environment that it plays."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ops.envs.vector import MakeEnvs
from ops.job import Job
from ops.policies.arms import SecondInput
from ops.policies.card import TEACHER, PolicyCard
from ops.policies.policy import Actor, Policy
from resources.errors import CraftlineError
from resources.store.artifact import Artifact

if TYPE_CHECKING:
    from ops.envs.environment import Environment


Reward = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""(observations, actions) -> a reward for each row"""


class PolicyLoader:
    """The main study's. Another study overrides what differs, and names its subclass in `Study.policy_loader`.

    Imports are inside the methods, so that a policy needs only the framework that trained it.
    """

    def __init__(self, checkpoint: Artifact) -> None:
        self.checkpoint, self.card = checkpoint, PolicyCard.read(checkpoint)
        self.is_always_greedy = self.card.is_greedy

    def policy(self, device: str, snapshot: int = -1) -> Policy:
        has_teacher = self.card.second_input is SecondInput.TEACHER
        teacher = PolicyLoader(self.checkpoint.part(TEACHER)).policy(device) if has_teacher else None
        return Policy(self.card, self.actor(device, snapshot), teacher)

    def actor(self, device: str, snapshot: int) -> Actor:
        if self.card.is_flax:
            from ops.policies.flax_actor import load_ppo_actor

            return load_ppo_actor(self.checkpoint, self.card, device, snapshot)
        from ops.policies.torch_actor import load_offline_actor

        return load_offline_actor(self.checkpoint, self.card, device, snapshot)

    def env(self, job: Job[Any]) -> "Environment | MakeEnvs":
        """The one that the job's recipe names, as this policy must see it."""
        from ops.envs.loading import load_environment

        return load_environment(job.recipe.env, job.locations, job.execution.device)

    def learned_reward(self, device: str) -> Reward:
        raise CraftlineError(f"{self.checkpoint.manifest.name} has learned no reward.")


def loader_of(checkpoint: Artifact, loaders: Mapping[str, str]) -> PolicyLoader:
    """`loaders` has a `module:class` for each asset that is a checkpoint."""
    return pkgutil.resolve_name(loaders[checkpoint.manifest.asset])(checkpoint)
