"""An exploration bonus pays PPO for novelty. It scores a finished rollout, and then trains its networks on it.

RND, ICM and E3B are three kinds of `Curiosity`, and `CuriosityBonus` plugs any of them into PPO. Shapes use T for a
rollout's steps, and N for its worlds.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ops.algorithms.ppo.ppo import Bonus, Rollout, flatten_steps
from ops.algorithms.ppo.settings import PpoSettings
from ops.algorithms.train_state import TrainState, apply_gradients
from ops.envs.environment import EnvSpec
from ops.policies.distributions import log_prob_of
from ops.policies.flax_network import FrameEncoder, Params, dense

WIDTH = 256  # of an `Embedding`'s hidden layers
FEATURES = 32  # in the space where novelty is measured
GRADIENT_STEPS = 32  # in the one pass over a rollout; with few, errors on familiar states hide the new ones
RIDGE = 0.1  # E3B's λ


class ObservedSteps(NamedTuple):
    """`ObservedSteps` holds what a bonus sees of a rollout: (T, N, ...) to score, or (rows, ...) to train on."""

    observations: jax.Array
    actions: jax.Array
    next_observations: jax.Array  # the next episode's first one, where this episode ended
    ended: jax.Array


class Embedding(nn.Module):
    """An `Embedding` maps (..., size) inputs to (..., outputs), through two ReLU layers."""

    outputs: int
    frame_shape: tuple[int, ...] | None = None  # if the inputs are flattened frames

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        """Return the (..., outputs) embeddings."""
        if self.frame_shape:
            features = FrameEncoder(self.frame_shape)(features)
        for layer in range(2):
            features = nn.relu(dense(WIDTH, f"layer_{layer}")(features))
        return dense(self.outputs, "output", 1.0)(features)


class Curiosity(nn.Module):
    """A `Curiosity` is one way to measure novelty. Calling it gives each step's loss, on which its networks train."""

    spec: EnvSpec

    def start(self, worlds: int) -> Any:
        """Return the first value of what it carries from one rollout to the next, or None if that is nothing."""
        return None

    def score(self, steps: ObservedSteps, carried: Any) -> tuple[jax.Array, Any]:
        """Return each step's novelty as (T, N), not yet scaled, and what to carry to the next rollout."""
        raise NotImplementedError


class Rnd(Curiosity):
    """Random network distillation pays the error in predicting a fixed random network (Burda et al., 2018)."""

    def setup(self) -> None:
        """Make the fixed network, and the one that learns to predict it."""
        self.target = Embedding(FEATURES, self.spec.frame_shape)
        self.predictor = Embedding(FEATURES, self.spec.frame_shape)

    def __call__(self, steps: ObservedSteps) -> jax.Array:
        """Return the predictor's squared error on each step's next observation."""
        target = jax.lax.stop_gradient(self.target(steps.next_observations))
        return jnp.square(self.predictor(steps.next_observations) - target).mean(-1)

    def score(self, steps: ObservedSteps, carried: Any) -> tuple[jax.Array, Any]:
        """Score each step by its loss."""
        return self(steps), carried


class InverseDynamics(Curiosity):
    """ICM and E3B share features φ that are learned by predicting the action, and so omit what it can't affect."""

    def setup(self) -> None:
        """Make the encoder of φ, the inverse model that predicts the action, and ICM's forward model."""
        self.encoder = Embedding(FEATURES, self.spec.frame_shape)
        self.inverse = Embedding(self.spec.action_count)
        self.predict = Embedding(FEATURES)  # Flax gives it weights only if it is called

    def __call__(self, steps: ObservedSteps) -> jax.Array:
        """Return the loss of each step. It is 0 where the next observation is another episode's."""
        before = self.embed(steps.observations)
        after = self.embed(steps.next_observations)
        action_logits = self.inverse(jnp.concatenate([before, after - before], axis=-1))
        inverse_loss = -log_prob_of(action_logits, steps.actions)
        return jnp.where(steps.ended, 0, inverse_loss + self.forward_loss(before, after, steps.actions))

    def embed(self, observations: jax.Array) -> jax.Array:
        """Return φ as (..., FEATURES), all of one length, or the bonus would follow how large they have grown."""
        return jax.nn.standardize(self.encoder(observations))

    def forward_loss(self, before: jax.Array, after: jax.Array, actions: jax.Array) -> jax.Array:
        """Return the error in predicting each step's next φ, which is 0 for a kind that has no forward model."""
        return jnp.zeros(actions.shape)


class Icm(InverseDynamics):
    """The intrinsic curiosity module pays the error in predicting the next φ (Pathak et al., 2017)."""

    def forward_loss(self, before: jax.Array, after: jax.Array, actions: jax.Array) -> jax.Array:
        """Return the squared error in predicting each step's φ `after`, from its φ `before` and its action."""
        before, after = jax.lax.stop_gradient((before, after))  # or the space would shrink to be predictable
        one_hot_actions = jax.nn.one_hot(actions, self.spec.action_count)
        predicted = self.predict(jnp.concatenate([before, one_hot_actions], axis=-1))
        return jnp.square(predicted - after).mean(axis=-1)

    def score(self, steps: ObservedSteps, carried: Any) -> tuple[jax.Array, Any]:
        """Score each step by the forward model's error, and an episode's last step with 0."""
        before = self.embed(steps.observations)
        after = self.embed(steps.next_observations)
        errors = self.forward_loss(before, after, steps.actions)
        return jnp.where(steps.ended, 0, errors), carried


class E3b(InverseDynamics):
    """E3B pays for how far φ lies outside the ellipse of its episode's earlier ones (Henaff et al., 2022)."""

    def start(self, worlds: int) -> jax.Array:
        """Return each world's C⁻¹ for an episode with no steps yet, as (N, FEATURES, FEATURES)."""
        return jnp.tile(jnp.eye(FEATURES) / RIDGE, (worlds, 1, 1))

    def score(self, steps: ObservedSteps, carried: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Score each step by its elliptical bonus, and carry each world's C⁻¹ on."""
        bonuses, inverses = elliptical_bonuses(self.embed(steps.next_observations), steps.ended, carried)
        return jnp.log1p(bonuses), inverses  # or an episode's first steps would drown the rest


def elliptical_bonuses(features: jax.Array, ended: jax.Array, inverses: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return φᵀC⁻¹φ as (T, N) for (T, N, size) features φ, and each world's C⁻¹ after the last step.

    C is λI plus the sum of φφᵀ over the episode's earlier steps. `inverses` is C⁻¹ before the first step, as
    (N, size, size). Sherman and Morrison's formula keeps it up to date, so nothing is ever inverted.
    """

    def add_step(inverses: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        phi, has_ended = step
        inverses = jnp.where(has_ended[:, None, None], jnp.eye(phi.shape[-1]) / RIDGE, inverses)
        inverse_times_phi = jnp.einsum("wij,wj->wi", inverses, phi, precision="highest")
        bonuses = (phi * inverse_times_phi).sum(axis=-1)
        inverses -= inverse_times_phi[:, :, None] * inverse_times_phi[:, None, :] / (1 + bonuses[:, None, None])
        return inverses, jnp.where(has_ended, 0, bonuses)

    inverses, bonuses = jax.lax.scan(add_step, inverses, (features, ended))
    return bonuses, inverses


class BonusState(NamedTuple):
    """A `BonusState` holds a curiosity's networks, and what it carries from one rollout to the next."""

    train_state: TrainState
    carried: Any


class _ScoredRollout(NamedTuple):
    """A `_ScoredRollout` holds a rollout's bonuses, and its steps as the curiosity's networks will train on them."""

    rows: ObservedSteps  # (T * N, ...)
    order: jax.Array  # (gradient steps, rows in one)
    bonuses: jax.Array  # (T, N), scaled
    carried: Any
    mean_score: jax.Array  # before scaling


@dataclass(frozen=True)
class CuriosityBonus:
    """A `CuriosityBonus` is the `Bonus` that pays a curiosity's scores, and trains its networks."""

    curiosity: Curiosity
    settings: PpoSettings

    @property
    def optimiser(self) -> optax.GradientTransformation:
        """The curiosity's networks have an Adam that is separate from PPO's."""
        return optax.adam(self.settings.bonus_learning_rate)

    @functools.partial(jax.jit, static_argnums=0)
    def start(self, key: jax.Array, observations: jax.Array) -> BonusState:
        """Return an untrained state, for observations like these (N, size) ones."""
        worlds = len(observations)
        example = ObservedSteps(observations, jnp.zeros(worlds, int), observations, jnp.zeros(worlds, bool))
        params = self.curiosity.init(key, example)["params"]
        return BonusState(TrainState(params, self.optimiser.init(params)), self.curiosity.start(worlds))

    def reward(
        self, bonus_state: BonusState, rollout: Rollout, key: ArrayLike
    ) -> tuple[BonusState, Rollout, dict[str, jax.Array]]:
        """Score a rollout and train on it, and return the next state, the rollout with its bonuses, and metrics."""
        scored = self._score(bonus_state, rollout, key)
        reads_frames = self.curiosity.spec.frame_shape is not None
        train_state, loss = apply_gradients(
            self, bonus_state.train_state, scored.rows, scored.order, is_stepwise=reads_frames
        )
        metrics = {"bonus": scored.mean_score, "bonus_loss": loss}
        return BonusState(train_state, scored.carried), rollout._replace(bonuses=scored.bonuses), metrics

    def loss(self, params: Params, steps: ObservedSteps) -> tuple[jax.Array, jax.Array]:
        """Return the curiosity's mean loss twice: once to lower, and once to log."""
        loss = jnp.mean(jnp.asarray(self.curiosity.apply({"params": params}, steps)))
        return loss, loss

    @functools.partial(jax.jit, static_argnums=0)
    def _score(self, bonus_state: BonusState, rollout: Rollout, key: jax.Array) -> _ScoredRollout:
        next_observations = jnp.concatenate([rollout.observations[1:], rollout.last_observations[None]])
        steps = ObservedSteps(rollout.observations, rollout.actions, next_observations, rollout.ended)
        variables = {"params": bonus_state.train_state.params}
        scores, carried = self.curiosity.apply(variables, steps, bonus_state.carried, method="score")

        # Errors shrink by orders of magnitude as the networks learn, so each rollout sets its own scale.
        root_mean_square = jnp.sqrt(jnp.square(scores).mean())
        bonuses = self.settings.bonus_weight * scores / (root_mean_square + 1e-12)

        gradient_steps = math.gcd(scores.size, GRADIENT_STEPS)  # so that all have the same number of rows
        order = jax.random.permutation(key, scores.size).reshape(gradient_steps, -1)
        return _ScoredRollout(flatten_steps(steps), order, bonuses, carried, scores.mean())


_CURIOSITIES = {"rnd": Rnd, "icm": Icm, "e3b": E3b}


def bonus_for(spec: EnvSpec, settings: PpoSettings) -> Bonus | None:
    """Return the bonus that `ppo.bonus` names, or None if that is `none`."""
    if settings.bonus == "none":
        return None
    return CuriosityBonus(_CURIOSITIES[settings.bonus](spec), settings)
