"""PPO on frames, with or without alignment, and PPG (Cobbe et al., 2021), which adds a phase to it."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ops.algorithms.gradients import Learning, step_on
from ops.algorithms.host_envs import HostEnvs, HostTrainer
from ops.algorithms.ppo.collector import HostCollector
from ops.algorithms.ppo.ppo import Auxiliary, PpoUpdate
from ops.algorithms.ppo.rollout import Rollout, estimate_advantages
from ops.algorithms.ppo.settings import UpdateSettings
from ops.algorithms.ppo.trainer import CurvePoint
from ops.policies.flax_network import Params, forward
from ops.policies.frame_networks import FramePolicy, PhasicPolicy
from ops.studies.clip.settings import PpgSettings


class FrameTrainer(HostTrainer):
    def __init__(
        self,
        worlds: HostEnvs,
        network: FramePolicy | PhasicPolicy,
        settings: UpdateSettings,
        seed: int,
        *,
        clips_rewards: bool = False,
        auxiliary: Auxiliary | None = None,
        take_targets: Callable[[int], Any] = lambda update: None,
    ) -> None:
        """`take_targets(update)` gives the auxiliary loss a row for each step of each world in that rollout."""
        collector = HostCollector(worlds, network, settings.rollout_steps)
        update = PpoUpdate(network, settings, auxiliary=auxiliary)
        super().__init__(collector, update, worlds.batch, settings, seed)
        self.worlds = worlds
        self._clips_rewards = clips_rewards
        self._take_targets = take_targets

    def prepare(self, rollout: Rollout) -> Rollout:
        taken = self._take_targets(self.updates_done)
        targets = jax.tree.map(lambda rows: rows.reshape(*rollout.rewards.shape, *rows.shape[1:]), taken)
        return rollout._replace(
            targets=targets, rewards=jnp.sign(rollout.rewards) if self._clips_rewards else rollout.rewards
        )


class _Kept(NamedTuple):
    observations: Any
    returns: Any
    logits: Any


@dataclass(frozen=True)
class AuxiliaryPhase:
    """Teaches the policy's encoder the values, while a KL term holds its actions still."""

    network: PhasicPolicy
    settings: UpdateSettings
    clone_weight: float

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return optax.chain(
            optax.clip_by_global_norm(self.settings.max_grad_norm), optax.adam(self.settings.learning_rate)
        )

    def gradients(self, params: Params, batch: _Kept) -> tuple[Params, jax.Array]:
        return jax.value_and_grad(self.loss)(params, batch)[::-1]

    def loss(self, params: Params, batch: _Kept) -> jax.Array:
        outputs = forward(self.network, params, batch.observations)
        before = jax.nn.log_softmax(batch.logits)
        divergence = (jnp.exp(before) * (before - jax.nn.log_softmax(outputs.logits))).sum(axis=1)
        errors = (outputs.extra - batch.returns) ** 2 + (outputs.values - batch.returns) ** 2
        return (0.5 * errors + self.clone_weight * divergence).mean()

    @functools.partial(jax.jit, static_argnums=0)
    def logits(self, params: Params, observations: jax.Array) -> jax.Array:
        return forward(self.network, params, observations).logits


class PpgTrainer(FrameTrainer):
    def __init__(
        self,
        worlds: HostEnvs,
        network: PhasicPolicy,
        ppo: UpdateSettings,
        ppg: PpgSettings,
        seed: int,
        **options: Any,
    ) -> None:
        super().__init__(worlds, network, ppo, seed, **options)
        self._ppg = ppg
        self._phase = AuxiliaryPhase(network, ppo, ppg.clone_weight)
        self._frames, self._returns = list[np.ndarray](), list[np.ndarray]()  # of each step since the last phase

    def prepare(self, rollout: Rollout) -> Rollout:
        rollout = super().prepare(rollout)
        returns = rollout.values + estimate_advantages(rollout, self.settings.gamma, self.settings.gae_lambda)
        self._frames.extend(np.array(rollout.observations))
        self._returns.extend(np.array(returns))
        return rollout

    def train_once(self) -> None:
        super().train_once()
        is_due = self.updates_done % self._ppg.policy_updates == 0
        self.curve[-1]["auxiliary_loss"] = self._distil() if is_due else None

    def _distil(self) -> float:
        frames = np.concatenate(self._frames)
        returns = np.concatenate(self._returns)
        self._frames, self._returns = [], []
        size = self.settings.steps_per_update // self.settings.minibatches
        params = self.learning.params
        logits = np.concatenate([self._phase.logits(params, batch) for batch in np.split(frames, len(frames) // size)])
        # A new optimiser for each phase: its moments would be stale, and PPO's must not see these gradients.
        learning = Learning(params, self._phase.optimiser.init(params))
        losses = []
        generator = np.random.default_rng(self._key("auxiliary phase", self.updates_done))
        for _ in range(self._ppg.auxiliary_epochs):
            for rows in generator.permutation(len(frames)).reshape(-1, size):  # the frames stay in the host's memory
                batch = _Kept(frames[rows], returns[rows], logits[rows])
                learning, loss = step_on(self._phase, learning, batch)
                losses.append(float(loss))
        self.learning = self.learning._replace(params=learning.params)
        return float(np.mean(losses))

    def arrays(self) -> dict[str, np.ndarray]:
        return super().arrays() | {"returns": np.array(self._returns, np.float32)}

    def restore(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        self._returns = list(arrays["returns"])
        self._first_kept = len(arrays["actions"]) - len(arrays["returns"])
        super().restore(arrays, curve)

    def replayed(self, step: int, observations: np.ndarray) -> None:
        self._frames += [observations] * (step >= self._first_kept)
