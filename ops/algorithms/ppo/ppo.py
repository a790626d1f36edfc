"""Proximal policy optimisation (Schulman et al., 2017), in the order of the paper's Algorithm 1.

`Trainer.train_once` runs the policy for T steps in N worlds, `estimate_advantages` is equation 11, and
`PpoUpdate.loss` is equation 9, which `PpoUpdate.update` lowers for K epochs. Every variant plugs into these.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from ops.algorithms.ppo.settings import PpoSettings
from ops.algorithms.settings import UpdateSettings
from ops.algorithms.train_state import Diverged, TrainState, apply_gradients, as_arrays, from_arrays
from ops.algorithms.training import CurvePoint, Trainable
from ops.envs.environment import Environment
from ops.envs.worlds import Batch, StepOutput, advance
from ops.policies.flax_network import Network, Outputs, Params, forward
from ops.policies.sparsity import can_narrow, columns_to_train, forward_sparsely, narrow, widen
from ops.randomness import key_for
from resources.errors import BadInput


class Rollout(NamedTuple):
    """Fields start with (steps, worlds), unless they say otherwise. One that a variant doesn't use is None."""

    observations: jax.Array
    actions: jax.Array
    log_probs: jax.Array
    values: jax.Array
    rewards: jax.Array
    next_values: jax.Array  # of the observation that the action led to, before any reset
    terminated: jax.Array
    truncated: jax.Array
    memory: Any = None  # (worlds, units), before the first step
    last_observations: Any = None  # (worlds, size), after the last step
    bonuses: Any = None
    bonus_values: Any = None  # where the bonus has a value head of its own
    last_bonus_values: Any = None  # (worlds,)
    targets: Any = None  # of an auxiliary loss

    @property
    def ended(self) -> jax.Array:
        return self.terminated | self.truncated


class Minibatch(NamedTuple):
    """Rows are steps. With memory they are worlds, each with all its steps in order."""

    observations: jax.Array
    actions: jax.Array
    log_probs: jax.Array
    values: jax.Array
    advantages: jax.Array
    bonus_values: Any = None
    bonus_advantages: Any = None
    ended: Any = None
    memory: Any = None
    targets: Any = None


# Spreading PPO over devices: each plays a share of the worlds and takes a share of every minibatch.


Tree = TypeVar("Tree")


@dataclass(frozen=True)
class Devices:
    """The program is the same for any number of them, so results differ only by rounding."""

    mesh: Mesh | None = None  # None for a single device

    @classmethod
    def choose(cls, settings: PpoSettings, kind: str, wanted: int | None) -> Self:
        """`wanted` devices, or else as many as can share the work evenly."""
        present = jax.local_devices(backend=None if kind == "auto" else kind)
        batch = (settings.num_envs if settings.memory else settings.steps_per_update) // settings.minibatches
        possible = [n for n in range(1, len(present) + 1) if settings.num_envs % n == 0 and batch % n == 0]
        if wanted and wanted not in possible:
            raise BadInput(
                f"execution.ppo_devices is {wanted}, but JAX finds {len(present)}, and the number must divide "
                f"ppo.num_envs ({settings.num_envs}) and a minibatch ({batch}). Set it to {possible[-1]}.",
                field="execution.ppo_devices",
            )
        count = wanted or possible[-1]
        return cls(Mesh(present[:count], ("rows",)) if count > 1 else None)

    def split(self, tree: Tree) -> Tree:
        """Along each leaf's first axis."""
        return self._placed(tree, PartitionSpec("rows"))

    def copy(self, tree: Tree) -> Tree:
        """Whole, on every device."""
        return self._placed(tree, PartitionSpec())

    def _placed(self, tree: Tree, spec: PartitionSpec) -> Tree:
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, spec)) if self.mesh else tree


# Collecting rollouts: with `lax.scan` from a JAX environment, or with a loop from worlds that the host steps.


class RolloutState(NamedTuple):
    worlds: Batch
    returns: jax.Array  # (worlds,) of the episodes in progress
    memory: Any = None


class EpisodeStats(NamedTuple):
    """The episodes that ended in a rollout."""

    episodes: jax.Array
    total_return: jax.Array
    floors: jax.Array  # how many of them reached each


Step = tuple[Rollout, EpisodeStats]
Collected = tuple[RolloutState, Rollout, EpisodeStats]


@dataclass(frozen=True)
class ScanCollector:
    env: Environment
    network: Network
    steps: int
    reset_ratio: int | None  # None resets on demand

    @functools.partial(jax.jit, static_argnums=0)
    def collect(self, params: Params, start: RolloutState, key: jax.Array) -> Collected:
        playing, steps = jax.lax.scan(functools.partial(self._step, params), start, jax.random.split(key, self.steps))
        return _finish(self.network, params, start.memory, playing, steps)

    def _step(self, params: Params, playing: RolloutState, key: jax.Array) -> tuple[RolloutState, Step]:
        action_key, step_key, reset_key = jax.random.split(key, 3)
        outputs, actions = _act(self.network, params, playing.worlds.observations, playing.memory, action_key)
        advanced = advance(self.env, self.reset_ratio, playing.worlds.states, actions, step_key, reset_key)
        return _record(self.network, params, playing, outputs, actions, advanced)


class HostWorlds(Protocol):
    """Worlds that can't be compiled into a loop, as when a model reads each scene."""

    def advance(self, worlds: Batch, actions: jax.Array, key: jax.Array) -> StepOutput: ...


@dataclass(frozen=True)
class HostCollector:
    source: HostWorlds
    network: Network
    steps: int

    def collect(self, params: Params, start: RolloutState, key: ArrayLike) -> Collected:
        playing, steps = start, []
        for action_key, world_key in np.asarray(jax.random.split(key, (self.steps, 2))):
            outputs, actions = _act(self.network, params, playing.worlds.observations, playing.memory, action_key)
            advanced = self.source.advance(playing.worlds, actions, world_key)
            # The worlds' states stay out of the compiled function, which would copy them.
            before, after = (Batch(worlds.observations, None) for worlds in (playing.worlds, advanced.worlds))
            playing, step = _record(
                self.network, params, playing._replace(worlds=before), outputs, actions, advanced._replace(worlds=after)
            )
            playing = playing._replace(worlds=advanced.worlds)
            steps.append(step)
        last = playing._replace(worlds=Batch(playing.worlds.observations, None))
        _, rollout, finished = _finish(self.network, params, start.memory, last, _stacked(steps))
        return playing, rollout, finished


Collector = ScanCollector | HostCollector


@jax.jit
def _stacked(steps: list[Step]) -> Step:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *steps)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _act(
    network: Network, params: Params, observations: jax.Array, memory: Any, key: jax.Array
) -> tuple[Outputs, jax.Array]:
    outputs = forward_sparsely(network, params, observations, memory)
    return outputs, network.distribution.sample(key, outputs.logits)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _record(
    network: Network, params: Params, playing: RolloutState, outputs: Outputs, actions: jax.Array, advanced: StepOutput
) -> tuple[RolloutState, Step]:
    # Only a truncated episode's last observation needs a value that the next step won't compute.
    final_values = jax.lax.cond(
        advanced.truncated.any(),
        lambda: forward(network, params, advanced.reached, outputs.memory).values,
        lambda: jnp.zeros_like(outputs.values),
    )
    step = Rollout(
        observations=playing.worlds.observations,
        actions=actions,
        log_probs=network.distribution.log_prob(outputs.logits, actions),
        values=outputs.values,
        rewards=advanced.rewards,
        next_values=final_values,
        terminated=advanced.terminated,
        truncated=advanced.truncated,
        bonus_values=outputs.bonus_values,
    )
    ended, returns = step.ended, playing.returns + advanced.rewards
    finished = EpisodeStats(
        ended.sum(), jnp.where(ended, returns, 0).sum(), (advanced.floors & ended[:, None]).sum(axis=0)
    )
    memory = jnp.where(ended[:, None], 0, outputs.memory) if network.memory else None
    return RolloutState(advanced.worlds, jnp.where(ended, 0, returns), memory), (step, finished)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _finish(network: Network, params: Params, first_memory: Any, playing: RolloutState, steps: Step) -> Collected:
    (rollout, finished), last_observations = steps, playing.worlds.observations
    last = forward(network, params, last_observations, playing.memory)
    following = jnp.concatenate([rollout.values[1:], last.values[None]])
    rollout = rollout._replace(
        next_values=jnp.where(rollout.truncated, rollout.next_values, following),
        memory=first_memory,
        last_observations=last_observations,
        last_bonus_values=last.bonus_values,
    )
    return playing, rollout, jax.tree.map(lambda counts: counts.sum(axis=0), finished)


class Trainer(Trainable):
    def __init__(
        self,
        collector: Collector,
        update: Update,
        worlds: Batch,
        settings: UpdateSettings,
        seed: int,
        *,
        floors: Sequence[str] = (),
        bonus: Bonus | None = None,
        devices: Devices | None = None,
    ) -> None:
        self.network = collector.network
        self.settings = settings
        self._devices = devices or Devices()
        self._collector, self._update = collector, update
        self._seed, self._floors, self._bonus = seed, floors, bonus

        count = settings.num_envs
        memory = jnp.zeros((count, self.network.memory)) if self.network.memory else None
        self._rollout_state = RolloutState(worlds, jnp.zeros(count, jnp.float32), memory)
        self.train_state = self._update.start(self._key("weights"), worlds.observations)
        self._bonus_state = bonus.start(self._key("bonus weights"), worlds.observations) if bonus else None
        self.curve: list[CurvePoint] = []

    def train_once(self) -> None:
        done = self.updates_done
        logged: dict[str, jax.Array] = {}
        self.train_state, self._rollout_state = (
            self._devices.copy(self.train_state),
            self._devices.split(self._rollout_state),
        )
        collected = self._collector.collect(self.train_state.params, self._rollout_state, self._key("rollout", done))
        self._rollout_state, rollout, finished = collected
        if (prepared := self.prepare(rollout)) is None:
            self.curve.append({"step": (done + 1) * self.settings.steps_per_update})
            return
        rollout = prepared
        if self._bonus and self._bonus_state:
            bonus_state = self._devices.copy(self._bonus_state)
            self._bonus_state, rollout, logged = self._bonus.reward(bonus_state, rollout, self._key("bonus", done))
        self.train_state, metrics = self._update.update(self.train_state, rollout, self._key("update", done))

        losses = {name: float(value) for name, value in (metrics._asdict() | logged).items() if value is not None}
        if not all(map(math.isfinite, losses.values())):
            field = f"{self.settings.section}.learning_rate"
            raise Diverged(
                f"PPO's loss is not finite at update {done + 1}. "
                f"Lower {field}, and check the environment's rewards and observations.",
                field=field,
            )
        episodes = int(finished.episodes)
        totals = {"episode_return": float(finished.total_return)}
        totals |= {f"reached_{floor}": int(count) for floor, count in zip(self._floors, finished.floors, strict=True)}
        means = {name: total / episodes if episodes else None for name, total in totals.items()}
        self.curve.append(
            {"step": (done + 1) * self.settings.steps_per_update, "episodes": episodes, **means, **losses}
        )

    def prepare(self, rollout: Rollout) -> Rollout | None:
        """Where a study swaps the rewards, or adds the targets of an auxiliary loss. None leaves out the update."""
        return rollout

    def state_dict(self) -> dict[str, np.ndarray]:
        return as_arrays((self.train_state, self._rollout_state, self._bonus_state))

    def load_state_dict(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        state = (self.train_state, self._rollout_state, self._bonus_state)
        self.train_state, self._rollout_state, self._bonus_state = from_arrays(state, arrays)
        self.curve = curve

    def _key(self, purpose: str, *numbers: int) -> np.ndarray:
        return key_for(f"{self.settings.section} {purpose}", self._seed, *numbers)


def estimate_advantages(rollout: Rollout, gamma: float, gae_lambda: float) -> jax.Array:
    """GAE. A truncated episode bootstraps and a terminated one doesn't; neither sees the next episode."""
    errors = rollout.rewards + gamma * jnp.where(rollout.terminated, 0, rollout.next_values) - rollout.values
    decays = jnp.where(rollout.ended, 0, gamma * gae_lambda)

    def accumulate(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        error, decay = step
        advantage = error + decay * later
        return advantage, advantage

    return jax.lax.scan(accumulate, jnp.zeros_like(errors[0]), (errors, decays), reverse=True)[1]


def estimate_bonus_advantages(rollout: Rollout, gamma: float, gae_lambda: float) -> jax.Array:
    """For a bonus with its own values. It runs on across episodes, so that dying costs no novelty."""
    never = jnp.zeros_like(rollout.terminated)
    endless = rollout._replace(
        rewards=rollout.bonuses,
        values=rollout.bonus_values,
        next_values=jnp.concatenate([rollout.bonus_values[1:], rollout.last_bonus_values[None]]),
        terminated=never,
        truncated=never,
    )
    return estimate_advantages(endless, gamma, gae_lambda)


@dataclass(frozen=True)
class PpoUpdate:
    network: Any  # a Flax module that is a `Network`, with a `frame_shape`
    settings: UpdateSettings
    devices: Devices = field(default_factory=Devices)
    auxiliary: Auxiliary | None = None

    @property
    def optimiser(self) -> optax.GradientTransformation:
        s = self.settings
        gradient_steps = float(s.updates * s.epochs * s.minibatches)
        rate = optax.linear_schedule(s.learning_rate, 0, gradient_steps) if s.anneal else s.learning_rate
        return optax.chain(optax.clip_by_global_norm(s.max_grad_norm), optax.adam(rate, eps=1e-5))

    @functools.partial(jax.jit, static_argnums=0)
    def start(self, key: jax.Array, observations: jax.Array) -> TrainState:
        params = self.network.init(key, observations)["params"]
        return TrainState(params, self.optimiser.init(params))

    def loss(self, params: Params, batch: Minibatch) -> tuple[jax.Array, Metrics]:
        s, distribution, batch = self.settings, self.network.distribution, self.devices.split(batch)
        outputs = forward(self.network, params, batch.observations, batch.memory, batch.ended)
        logits, values, bonus_values = outputs.logits, outputs.values, outputs.bonus_values

        advantages = batch.advantages
        value_loss = self._value_loss(values, batch.values, batch.advantages)
        if bonus_values is not None:
            advantages += batch.bonus_advantages
            value_loss += self._value_loss(bonus_values, batch.bonus_values, batch.bonus_advantages)

        log_ratio = distribution.log_prob(logits, batch.actions) - batch.log_probs
        ratio = jnp.exp(log_ratio)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        policy_loss = -jnp.minimum(ratio * advantages, ratio.clip(1 - s.clip, 1 + s.clip) * advantages).mean()

        entropy = distribution.entropy(logits).mean()
        metrics = Metrics(
            policy_loss=policy_loss,
            value_loss=value_loss,
            entropy=entropy,
            approx_kl=(ratio - 1 - log_ratio).mean(),
            clipped_share=(jnp.abs(ratio - 1) > s.clip).mean(),
        )
        loss = policy_loss + s.value_weight * value_loss - s.entropy_weight * entropy
        if self.auxiliary:
            metrics = metrics._replace(auxiliary_loss=self.auxiliary.loss(outputs, batch.targets))
            loss += self.auxiliary.weight * metrics.auxiliary_loss
        return loss, metrics

    def _value_loss(self, values: jax.Array, old_values: jax.Array, advantages: jax.Array) -> jax.Array:
        targets, clip = old_values + advantages, self.settings.clip
        clipped = old_values + (values - old_values).clip(-clip, clip)
        return 0.5 * jnp.maximum((values - targets) ** 2, (clipped - targets) ** 2).mean()

    def update(self, train_state: TrainState, rollout: Rollout, key: ArrayLike) -> tuple[TrainState, Metrics]:
        if self.network.frame_shape:
            return apply_gradients(self, train_state, *self._minibatches(rollout, key), is_stepwise=True)
        columns = columns_to_train(train_state.optimiser, rollout.observations) if can_narrow(self.network) else None
        if columns is None:
            return self.update_densely(train_state, rollout, key)
        return self._update_columns(train_state, rollout, key, columns)

    @functools.partial(jax.jit, static_argnums=0)
    def update_densely(self, train_state: TrainState, rollout: Rollout, key: jax.Array) -> tuple[TrainState, Metrics]:
        return apply_gradients(self, train_state, *self._minibatches(rollout, key))

    @functools.partial(jax.jit, static_argnums=0)
    def _update_columns(
        self, train_state: TrainState, rollout: Rollout, key: jax.Array, columns: jax.Array
    ) -> tuple[TrainState, Metrics]:
        rollout = rollout._replace(observations=rollout.observations[..., columns])
        narrowed, metrics = self.update_densely(narrow(train_state, columns), rollout, key)
        return widen(narrowed, train_state, columns), metrics

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def _minibatches(self, rollout: Rollout, key: jax.Array) -> tuple[Minibatch, jax.Array]:
        """All rows, and which of them each gradient step takes."""
        s, rows = self.settings, self.rows(rollout)
        shuffle = jax.vmap(lambda key: jax.random.permutation(key, len(rows.actions)))
        return rows, shuffle(jax.random.split(key, s.epochs)).reshape(s.epochs * s.minibatches, -1)

    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def rows(self, rollout: Rollout) -> Minibatch:
        s, bonus_advantages = self.settings, None
        if rollout.bonus_values is not None:
            bonus_advantages = estimate_bonus_advantages(rollout, s.gamma, s.gae_lambda)
        elif rollout.bonuses is not None:
            rollout = rollout._replace(rewards=rollout.rewards + rollout.bonuses)
        advantages = estimate_advantages(rollout, s.gamma, s.gae_lambda)
        played = (rollout.observations, rollout.actions, rollout.log_probs, rollout.values)
        rows = self.devices.copy(
            Minibatch(*played, advantages, rollout.bonus_values, bonus_advantages, targets=rollout.targets)
        )
        if self.network.memory:
            rows = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), rows._replace(ended=rollout.ended))
            return rows._replace(memory=rollout.memory)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), rows)


class Metrics(NamedTuple):
    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    approx_kl: jax.Array
    clipped_share: jax.Array
    auxiliary_loss: Any = None


class Auxiliary(Protocol):
    """A further term of the loss."""

    @property
    def weight(self) -> float: ...

    def loss(self, outputs: Outputs, targets: Any, /) -> jax.Array: ...


class Update(Protocol):
    """`PpoUpdate`, or something that hands it rows."""

    def start(self, key: Any, observations: jax.Array, /) -> TrainState: ...

    def update(self, train_state: TrainState, rollout: Rollout, key: Any, /) -> tuple[TrainState, Any]:
        """With a named tuple of what to log."""


class Bonus(Protocol):
    """A reward for exploring."""

    def start(self, key: Any, observations: jax.Array, /) -> Any: ...

    def reward(self, bonus_state: Any, rollout: Rollout, key: Any, /) -> tuple[Any, Rollout, Any]: ...
