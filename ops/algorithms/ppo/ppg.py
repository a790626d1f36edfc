"""Phasic policy gradient (Cobbe et al., 2021) is PPO with an auxiliary phase every so many updates.

The policy and the value have an encoder each. In the *policy phase*, PPO trains both as usual, and its frames and
returns are kept. In the *auxiliary phase*, the policy's encoder learns to predict those returns too, through a value
head that is used for nothing else, while a KL term holds the policy's actions still.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.loop import CurvePoint
from ops.algorithms.ppo.host_trainer import FrameTrainer
from ops.algorithms.ppo.ppo import Rollout, estimate_advantages
from ops.algorithms.ppo.settings import PpgSettings
from ops.algorithms.replay import ReplayBuffer
from ops.algorithms.settings import UpdateSettings
from ops.algorithms.train_state import TrainState, gradient_step
from ops.policies.flax_network import Params, forward
from ops.policies.frame_networks import PhasicPolicy


class _PhaseRows(NamedTuple):
    """`_PhaseRows` holds steps of the policy phase, for the auxiliary phase to learn from."""

    observations: Any  # (rows, H, W, C)
    returns: Any  # (rows,), the values' targets
    logits: Any  # (rows, actions), of the policy as the auxiliary phase begins. Until then they are 0


@dataclass(frozen=True)
class AuxiliaryPhase:
    """An `AuxiliaryPhase` is the loss and the optimiser of PPG's auxiliary phase."""

    network: PhasicPolicy
    settings: UpdateSettings
    clone_weight: float

    @property
    def optimiser(self) -> optax.GradientTransformation:
        """The optimiser is Adam on clipped gradients, at PPO's starting rate."""
        clipping = optax.clip_by_global_norm(self.settings.max_grad_norm)
        return optax.chain(clipping, optax.adam(self.settings.learning_rate))

    def loss(self, params: Params, batch: _PhaseRows) -> tuple[jax.Array, jax.Array]:
        """Return the paper's L_joint + L_value twice: once to lower, and once to log.

        That is half the squared error of each value head, plus `clone_weight` times KL(old policy, new policy).
        """
        outputs = forward(self.network, params, batch.observations)
        old_log_probs = jax.nn.log_softmax(batch.logits)
        divergence = (jnp.exp(old_log_probs) * (old_log_probs - jax.nn.log_softmax(outputs.logits))).sum(axis=1)

        auxiliary_values = outputs.extra  # from the policy's encoder
        squared_errors = (auxiliary_values - batch.returns) ** 2 + (outputs.values - batch.returns) ** 2
        loss = (0.5 * squared_errors + self.clone_weight * divergence).mean()
        return loss, loss

    @functools.partial(jax.jit, static_argnums=0)
    def logits(self, params: Params, observations: jax.Array) -> jax.Array:
        """Return the policy's (rows, actions) logits for these frames."""
        return forward(self.network, params, observations).logits


class PpgTrainer(FrameTrainer):
    """A `PpgTrainer` runs PPO, and an auxiliary phase after every `ppg.policy_updates` updates."""

    def __init__(
        self,
        worlds: HostEnvs,
        network: PhasicPolicy,
        ppo: UpdateSettings,
        ppg: PpgSettings,
        seed: int,
        *,
        clips_rewards: bool = False,
    ) -> None:
        super().__init__(worlds, network, ppo, seed, clips_rewards=clips_rewards)
        self._ppg = ppg
        self._phase = AuxiliaryPhase(network, ppo, ppg.clone_weight)
        example = _PhaseRows(
            observations=worlds.observations,
            returns=np.zeros(0, np.float32),
            logits=np.zeros((0, network.action_count), np.float32),
        )
        self._buffer = ReplayBuffer(ppg.policy_updates * ppo.steps_per_update, example)  # since the last phase
        self._saved_returns: dict[int, np.ndarray] = {}  # by step, while it resumes

    def prepare(self, rollout: Rollout) -> Rollout:
        """Keep the rollout's frames and returns for the auxiliary phase, and return it for PPO's update."""
        rollout = super().prepare(rollout)
        returns = rollout.values + estimate_advantages(rollout, self.settings.gamma, self.settings.gae_lambda)
        frames = np.concatenate(np.asarray(rollout.observations))  # (steps * worlds, H, W, C)
        self._buffer.add(_PhaseRows(frames, np.ravel(returns), logits=0))
        return rollout

    def train_once(self) -> None:
        """Make one PPO update, followed by an auxiliary phase if one is due."""
        super().train_once()
        auxiliary_loss = None
        if self.updates_done % self._ppg.policy_updates == 0:
            auxiliary_loss = self._run_auxiliary_phase()
        self.curve[-1]["auxiliary_loss"] = auxiliary_loss

    def _run_auxiliary_phase(self) -> float:
        """Train on all that the policy phase kept, empty the buffer, and return the mean loss."""
        row_count = len(self._buffer)
        kept = self._buffer[:row_count]  # views of the buffer, so the logits are written into it
        batch_size = self.settings.steps_per_update // self.settings.minibatches
        params = self.train_state.params
        frame_batches = np.split(kept.observations, row_count // batch_size)
        kept.logits[:] = np.concatenate([self._phase.logits(params, frames) for frames in frame_batches])

        # A new optimiser for each phase: its moments would be stale, and PPO's must not see these gradients.
        train_state = TrainState(params, self._phase.optimiser.init(params))
        generator = np.random.default_rng(self._key("auxiliary phase", self.updates_done))
        losses = []
        for _ in range(self._ppg.auxiliary_epochs):
            # One batch at a time, so that the frames stay in the host's memory.
            for rows in generator.permutation(row_count).reshape(-1, batch_size):
                train_state, loss = gradient_step(self._phase, train_state, self._buffer[rows])
                losses.append(float(loss))

        self.train_state = self.train_state._replace(params=train_state.params)
        self._buffer.clear()
        return float(np.mean(losses))

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return PPO's state and the buffer's (steps, worlds) returns. Playing the actions again gives its frames."""
        returns_by_step = self._buffer[: len(self._buffer)].returns.reshape(-1, self.settings.num_envs)
        return super().state_dict() | {"returns": np.array(list(returns_by_step), np.float32)}

    def load_state_dict(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        """Restore PPO's state, and refill the buffer as the saved actions are played again."""
        first_kept_step = len(arrays["actions"]) - len(arrays["returns"])
        self._saved_returns = dict(enumerate(arrays["returns"], start=first_kept_step))
        super().load_state_dict(arrays, curve)

    def on_replayed_step(self, number: int, observations: np.ndarray) -> None:
        """Put a step back into the buffer, if it came after the last auxiliary phase."""
        if number in self._saved_returns:
            self._buffer.add(_PhaseRows(observations, self._saved_returns[number], logits=0))
