"""Exploration bonuses. Each scores a finished rollout, and then trains its own networks on it."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ops.algorithms.ppo.ppo import Rollout
from ops.algorithms.ppo.settings import PpoSettings
from ops.algorithms.train_state import TrainState, apply_gradients
from ops.envs.environment import EnvSpec
from ops.policies.distributions import log_prob_of
from ops.policies.flax_network import FrameEncoder, Params, dense

WIDTH, FEATURES = 256, 32
GRADIENT_STEPS = 32  # in the one pass over a rollout; with few, errors on familiar states hide the new ones
RIDGE = 0.1  # E3B's λ


class Transitions(NamedTuple):
    observations: jax.Array
    actions: jax.Array
    following: jax.Array  # the next episode's first observation, where this one ended
    ended: jax.Array


class Embedding(nn.Module):
    outputs: int
    frame_shape: tuple[int, ...] | None = None

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        if self.frame_shape:
            features = FrameEncoder(self.frame_shape)(features)
        for layer in range(2):
            features = nn.relu(dense(WIDTH, f"layer_{layer}")(features))
        return dense(self.outputs, "output", 1.0)(features)


class Curiosity(nn.Module):
    """A kind of bonus. Calling it gives the loss of each transition."""

    spec: EnvSpec

    def start(self, worlds: int) -> Any:
        """What it carries from one rollout to the next."""
        return None

    def score(self, steps: Transitions, carried: Any) -> tuple[jax.Array, Any]:
        """(steps, worlds), not yet scaled."""
        raise NotImplementedError


class Rnd(Curiosity):
    """The error in predicting a fixed random network (Burda et al., 2018)."""

    def setup(self) -> None:
        self.target = Embedding(FEATURES, self.spec.frame_shape)
        self.predictor = Embedding(FEATURES, self.spec.frame_shape)

    def __call__(self, steps: Transitions) -> jax.Array:
        target = jax.lax.stop_gradient(self.target(steps.following))
        return jnp.square(self.predictor(steps.following) - target).mean(-1)

    def score(self, steps: Transitions, carried: Any) -> tuple[jax.Array, Any]:
        return self(steps), carried


class InverseDynamics(Curiosity):
    """A space learned by predicting the action, which leaves out what the agent can't affect."""

    def setup(self) -> None:
        self.encoder = Embedding(FEATURES, self.spec.frame_shape)
        self.inverse = Embedding(self.spec.action_count)
        self.predict = Embedding(FEATURES)  # Flax gives it weights only if it is called

    def __call__(self, steps: Transitions) -> jax.Array:
        before = self.embed(steps.observations)
        after = self.embed(steps.following)
        surprise = -log_prob_of(self.inverse(jnp.concatenate([before, after - before], axis=-1)), steps.actions)
        return jnp.where(steps.ended, 0, surprise + self.own_loss(before, after, steps.actions))

    def embed(self, observations: jax.Array) -> jax.Array:
        """Of one length, or the bonus would follow how large a state's features have grown."""
        return jax.nn.standardize(self.encoder(observations))

    def own_loss(self, before: jax.Array, after: jax.Array, actions: jax.Array) -> jax.Array:
        return jnp.zeros(actions.shape)


class Icm(InverseDynamics):
    """The error of a forward model in that space (Pathak et al., 2017)."""

    def own_loss(self, before: jax.Array, after: jax.Array, actions: jax.Array) -> jax.Array:
        before, after = jax.lax.stop_gradient((before, after))  # or the space would shrink to be predictable
        guess = self.predict(jnp.concatenate([before, jax.nn.one_hot(actions, self.spec.action_count)], axis=-1))
        return jnp.square(guess - after).mean(axis=-1)

    def score(self, steps: Transitions, carried: Any) -> tuple[jax.Array, Any]:
        errors = self.own_loss(self.embed(steps.observations), self.embed(steps.following), steps.actions)
        return jnp.where(steps.ended, 0, errors), carried


class E3b(InverseDynamics):
    """How far a state lies outside the ellipse of its episode's earlier ones (Henaff et al., 2022)."""

    def start(self, worlds: int) -> jax.Array:
        return jnp.tile(jnp.eye(FEATURES) / RIDGE, (worlds, 1, 1))

    def score(self, steps: Transitions, carried: jax.Array) -> tuple[jax.Array, jax.Array]:
        bonuses, carried = elliptical_bonuses(self.embed(steps.following), steps.ended, carried)
        return jnp.log1p(bonuses), carried  # or an episode's first steps would drown the rest


def elliptical_bonuses(features: jax.Array, ended: jax.Array, inverses: jax.Array) -> tuple[jax.Array, jax.Array]:
    """φᵀC⁻¹φ for (steps, worlds, size) features, with each world's C⁻¹ kept by Sherman and Morrison's formula."""

    def step(inverses: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        features, ended = now
        inverses = jnp.where(ended[:, None, None], jnp.eye(features.shape[-1]) / RIDGE, inverses)
        turned = jnp.einsum("wij,wj->wi", inverses, features, precision="highest")
        bonuses = (features * turned).sum(axis=-1)
        inverses -= turned[:, :, None] * turned[:, None, :] / (1 + bonuses[:, None, None])
        return inverses, jnp.where(ended, 0, bonuses)

    inverses, bonuses = jax.lax.scan(step, inverses, (features, ended))
    return bonuses, inverses


class BonusState(NamedTuple):
    train_state: TrainState
    carried: Any


@dataclass(frozen=True)
class Bonus:
    curiosity: Curiosity
    settings: PpoSettings

    @classmethod
    def of(cls, spec: EnvSpec, settings: PpoSettings) -> "Bonus | None":
        kind = {"rnd": Rnd, "icm": Icm, "e3b": E3b}.get(settings.bonus)
        return cls(kind(spec), settings) if kind else None

    @property
    def optimiser(self) -> optax.GradientTransformation:
        return optax.adam(self.settings.bonus_learning_rate)

    @functools.partial(jax.jit, static_argnums=0)
    def start(self, key: jax.Array, observations: jax.Array) -> BonusState:
        worlds = len(observations)
        steps = Transitions(observations, jnp.zeros(worlds, int), observations, jnp.zeros(worlds, bool))
        params = self.curiosity.init(key, steps)["params"]
        return BonusState(TrainState(params, self.optimiser.init(params)), self.curiosity.start(worlds))

    def reward(self, bonus_state: BonusState, rollout: Rollout, key: ArrayLike) -> tuple[BonusState, Rollout, Any]:
        """The rollout with its bonuses, and what to log."""
        steps, order, bonuses, carried, unscaled = self._score(bonus_state, rollout, key)
        is_stepwise = self.curiosity.spec.frame_shape is not None
        train_state, loss = apply_gradients(self, bonus_state.train_state, steps, order, is_stepwise=is_stepwise)
        logged = {"bonus": unscaled, "bonus_loss": loss}
        return BonusState(train_state, carried), rollout._replace(bonuses=bonuses), logged

    def loss(self, params: Params, steps: Transitions) -> tuple[jax.Array, jax.Array]:
        loss = jnp.mean(jnp.asarray(self.curiosity.apply({"params": params}, steps)))
        return loss, loss

    @functools.partial(jax.jit, static_argnums=0)
    def _score(self, bonus_state: BonusState, rollout: Rollout, key: jax.Array) -> tuple[Any, ...]:
        following = jnp.concatenate([rollout.observations[1:], rollout.last_observations[None]])
        steps = Transitions(rollout.observations, rollout.actions, following, rollout.ended)
        variables = {"params": bonus_state.train_state.params}
        scores, carried = self.curiosity.apply(variables, steps, bonus_state.carried, method="score")
        # Errors shrink by orders of magnitude as the networks learn, so each rollout sets its own scale.
        bonuses = self.settings.bonus_weight * scores / (jnp.sqrt(jnp.square(scores).mean()) + 1e-12)
        order = jax.random.permutation(key, scores.size).reshape(math.gcd(scores.size, GRADIENT_STEPS), -1)
        rows = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), steps)
        return rows, order, bonuses, carried, scores.mean()
