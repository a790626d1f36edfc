"""Phasic policy gradient (Cobbe et al., 2021): PPO, with an auxiliary phase every so many updates."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.ppo.host_trainer import FrameTrainer
from ops.algorithms.ppo.ppo import Rollout, estimate_advantages
from ops.algorithms.ppo.settings import PpgSettings
from ops.algorithms.replay import ReplayBuffer
from ops.algorithms.settings import UpdateSettings
from ops.algorithms.train_state import TrainState, gradient_step
from ops.algorithms.training import CurvePoint
from ops.policies.flax_network import Params, forward
from ops.policies.frame_networks import PhasicPolicy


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

    def loss(self, params: Params, batch: _Kept) -> tuple[jax.Array, jax.Array]:
        outputs = forward(self.network, params, batch.observations)
        before = jax.nn.log_softmax(batch.logits)
        divergence = (jnp.exp(before) * (before - jax.nn.log_softmax(outputs.logits))).sum(axis=1)
        errors = (outputs.extra - batch.returns) ** 2 + (outputs.values - batch.returns) ** 2
        loss = (0.5 * errors + self.clone_weight * divergence).mean()
        return loss, loss

    @functools.partial(jax.jit, static_argnums=0)
    def logits(self, params: Params, observations: jax.Array) -> jax.Array:
        return forward(self.network, params, observations).logits


class PpgTrainer(FrameTrainer):
    def __init__(
        self, worlds: HostEnvs, network: PhasicPolicy, ppo: UpdateSettings, ppg: PpgSettings, seed: int, **options: Any
    ) -> None:
        super().__init__(worlds, network, ppo, seed, **options)
        self._ppg = ppg
        self._phase = AuxiliaryPhase(network, ppo, ppg.clone_weight)
        example = _Kept(worlds.observations, np.zeros(0, np.float32), np.zeros((0, network.action_count), np.float32))
        self._buffer = ReplayBuffer(ppg.policy_updates * ppo.steps_per_update, example)  # since the last phase

    def prepare(self, rollout: Rollout) -> Rollout:
        rollout = super().prepare(rollout)
        returns = rollout.values + estimate_advantages(rollout, self.settings.gamma, self.settings.gae_lambda)
        self._buffer.add(_Kept(np.concatenate(np.asarray(rollout.observations)), np.ravel(returns), 0))
        return rollout

    def train_once(self) -> None:
        super().train_once()
        is_due = self.updates_done % self._ppg.policy_updates == 0
        self.curve[-1]["auxiliary_loss"] = self._distil() if is_due else None

    def _distil(self) -> float:
        frames, _, logits = self._buffer[: len(self._buffer)]
        self._buffer.added = 0
        size = self.settings.steps_per_update // self.settings.minibatches
        params = self.train_state.params
        logits[:] = np.concatenate(
            [self._phase.logits(params, batch) for batch in np.split(frames, len(frames) // size)]
        )
        # A new optimiser for each phase: its moments would be stale, and PPO's must not see these gradients.
        train_state = TrainState(params, self._phase.optimiser.init(params))
        losses = []
        generator = np.random.default_rng(self._key("auxiliary phase", self.updates_done))
        for _ in range(self._ppg.auxiliary_epochs):
            for rows in generator.permutation(len(frames)).reshape(-1, size):  # the frames stay in the host's memory
                train_state, loss = gradient_step(self._phase, train_state, self._buffer[rows])
                losses.append(float(loss))
        self.train_state = self.train_state._replace(params=train_state.params)
        return float(np.mean(losses))

    def state_dict(self) -> dict[str, np.ndarray]:
        returns = self._buffer[: len(self._buffer)].returns.reshape(-1, self.settings.num_envs)
        return super().state_dict() | {"returns": np.array(list(returns), np.float32)}

    def load_state_dict(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        self._saved_returns = dict(enumerate(arrays["returns"], len(arrays["actions"]) - len(arrays["returns"])))
        super().load_state_dict(arrays, curve)

    def replayed(self, step: int, observations: np.ndarray) -> None:
        if step in self._saved_returns:
            self._buffer.add(_Kept(observations, self._saved_returns[step], 0))
