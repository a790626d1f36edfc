"""The `ppo_policy` asset trains PPO and keeps snapshots from along the way, or else takes an imported agent.

This is the agent whose play becomes the offline dataset. A *snapshot* is its weights at one point of training, and its
*card* is the file that says which network they fit. `build` is given a `Job`, which holds the folder to fill and the
*recipe*: the settings that shape this asset.
"""

import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, cast

import jax

from ops.algorithms.ppo.bonuses import bonus_for
from ops.algorithms.ppo.ppo import Devices, PpoUpdate, ScanCollector, Trainer
from ops.algorithms.ppo.settings import GivenPolicyRecipe, PpoRecipe, PpoSettings
from ops.algorithms.training import snapshot_steps, train
from ops.envs.environment import Environment, EnvSpec, EnvState, Outcome
from ops.envs.loading import load_environment
from ops.envs.worlds import JaxVectorEnv
from ops.job import Job
from ops.policies.card import PolicyCard
from ops.policies.encoder_trial import observations_of_random_play
from ops.policies.encoders import Encoder
from ops.policies.flax_network import ActorCritic
from ops.randomness import key_for
from resources.errors import BadInput
from resources.store.artifact import Artifact
from resources.store.lineage import start_name
from resources.store.manifest import Summary
from resources.store.tensors import WEIGHTS


def build(job: Job[PpoRecipe | GivenPolicyRecipe]) -> Summary:
    """Write the checkpoint of the agent that will play the dataset."""
    recipe = job.recipe
    if isinstance(recipe, GivenPolicyRecipe):
        return _copy_imported_agent(recipe, Path(job.locations[recipe.checkpoint]), job.output)

    settings = recipe.ppo
    env = load_environment(recipe.env, job.locations, job.execution.device)
    devices = Devices.choose(settings, job.execution.device, job.execution.ppo_devices)
    card = PolicyCard(
        player="ppo",
        env=recipe.env,
        observation_size=env.spec.observation_size,
        frame_shape=env.spec.frame_shape,
        action_count=env.spec.action_count,
        width=settings.width,
        depth=settings.depth,
        memory=settings.memory,
        has_bonus_values=settings.bonus == "rnd",
        snapshot_steps=snapshot_steps(settings),
        encoder=settings.encoder,
    )
    card = card.with_encoder_canary(lambda: observations_of_random_play(env), job.locations)
    trainer = PpoTrainer(env, settings, recipe.seed, devices, card.load_encoder(job.locations))
    return train(job, trainer, card)


def _copy_imported_agent(recipe: GivenPolicyRecipe, folder: Path, output: Path) -> Summary:
    """Copy the agent in `folder` to `output`, with this experiment's environment on its card."""
    imported = Artifact.open(folder)
    if start_name(imported.manifest) != recipe.checkpoint:
        raise BadInput(f"ppo.checkpoint: {imported.path} has changed since the run began. Run again.")

    card = PolicyCard.read(imported).model_copy(update={"env": recipe.env})
    card.write(output)
    shutil.copyfile(imported.verified_path(WEIGHTS), output / WEIGHTS)
    return imported.manifest.summary


class _EncodedState(NamedTuple):
    """An `_EncodedState` is a world of the game, with the network's (actions,) numbers for its actions there."""

    world: EnvState
    own_actions: jax.Array


@dataclass(frozen=True)
class EncodedGame:
    """An `EncodedGame` is a game as a network behind an encoder meets it: features out, and its own actions in.

    Training on it equals training a network that has the encoder inside, but encodes each step once, and not again
    in every epoch.
    """

    game: Environment
    encoder: Encoder

    @cached_property
    def spec(self) -> EnvSpec:
        """The spec is the game's, with features for observations."""
        feature_count = self.encoder.feature_count(self.game.spec.observation_size)
        return replace(self.game.spec, observation_size=feature_count, binary_size=0, is_bytes=False)

    def reset(self, key: jax.Array) -> tuple[jax.Array, _EncodedState]:
        """Make a new world, and return its first features and its state."""
        return self._encode(*self.game.reset(key))

    def step(self, key: jax.Array, state: _EncodedState, action: jax.Array) -> Outcome:
        """Take the action to which the network gives this number."""
        game_action = (state.own_actions == action).argmax()
        outcome = self.game.step(key, state.world, game_action)
        features, next_state = self._encode(outcome.observation, outcome.state)
        return outcome._replace(observation=features, state=next_state)

    def achieved(self, state: _EncodedState) -> jax.Array:
        """Return the game's flags for the achievements that the episode has earned."""
        return self.game.achieved(state.world)

    def _encode(self, observation: jax.Array, world: EnvState) -> tuple[jax.Array, _EncodedState]:
        own_actions = self.encoder.own_actions(observation, self.spec.action_count)
        return self.encoder.features(observation), _EncodedState(world, own_actions)


class PpoTrainer(Trainer):
    """A `PpoTrainer` trains the agent that the `ppo` settings describe, on a JAX environment."""

    def __init__(
        self,
        env: Environment,
        settings: PpoSettings,
        seed: int,
        devices: Devices | None = None,
        encoder: Encoder | None = None,
    ) -> None:
        if encoder:
            env = cast(Environment, EncodedGame(env, encoder))  # PPO neither draws nor describes a world
        network = ActorCritic(
            env.spec.action_count,
            settings.width,
            settings.depth,
            frame_shape=env.spec.frame_shape,
            shares_frames=True,
            memory=settings.memory,
            has_bonus_values=settings.bonus == "rnd",
        )
        world_keys = [key_for("ppo world", seed, slot) for slot in range(settings.num_envs)]
        super().__init__(
            ScanCollector(env, network, settings.rollout_steps, settings.optimistic_ratio),
            PpoUpdate(network, settings, devices or Devices()),
            JaxVectorEnv(env, world_keys).batch,
            settings,
            seed,
            floors=env.spec.floors,
            bonus=bonus_for(env.spec, settings),
            devices=devices,
        )
