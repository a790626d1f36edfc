"""The instruction games are Craftax with goals given in words.

An episode is a few turns in one world. Each turn has one instruction, and pays 1 if that is met in time.

A *goal* is one of the game's achievements, such as `collect_wood`, and a *wording* is one sentence that asks for it. A
goal's wordings are *split* into those for training and those for testing. A *scene* is an observation decoded for a
language model's prompt.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ops.envs.craftax.game import CraftaxGame
from ops.envs.craftax.scenes import Scene
from ops.envs.craftax.wordings import FIELD
from ops.envs.environment import EnvState, Outcome
from ops.envs.settings import INSTRUCTION_GAMES, EnvSettings
from ops.settings import closest_match
from resources.errors import BadInput

TURNS = 6
STEPS_PER_TURN = 16
# This is enough for any one of the shipped goals, and too little to try them all.
_INVENTORY_AT_EACH_TURN = {"wood": 3, "stone": 2, "sapling": 1}


class InstructionState(NamedTuple):
    """An `InstructionState` is a Craftax world, with the turn that is being played in it."""

    world: EnvState
    goal: jax.Array  # a position in `env.goals`
    wording: jax.Array  # from 0 to 1, and so the same draw for any number of wordings
    turn: jax.Array  # counted from 0
    steps: jax.Array  # taken in this turn
    goals_met: jax.Array  # a flag for each goal, over the whole episode


@dataclass(frozen=True)
class InstructedScene:
    """An `InstructedScene` has all that a Craftax `Scene` has, and an `instruction`, which ends its texts."""

    instruction: str
    _scene: Scene

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `copy` asks for such names before there is a scene
            raise AttributeError(name)
        value = getattr(self._scene, name)
        if name in ("text", "brief"):
            return f"{value}\nInstruction: {self.instruction}"
        return value

    def __str__(self) -> str:
        return self.text


class InstructionGame:
    """An `InstructionGame` is the `Environment` of Craftax with instructions.

    An observation is Craftax's, then the goal, one-hot, then the draw of its wording. PPO sees those last columns, and
    the policies that learn from its play don't.
    """

    def __init__(self, settings: EnvSettings) -> None:
        self._game = CraftaxGame(INSTRUCTION_GAMES[settings.name])
        self._settings = settings
        self._goals = settings.goals

        achievements = self._game.spec.achievements
        for goal in self._goals:
            if goal not in achievements:
                guess = closest_match(goal, achievements)
                raise BadInput(f"{FIELD}: {goal} is no achievement of the game. Did you mean {guess}?", field=FIELD)

        self.spec = replace(
            self._game.spec,
            observation_size=self._game.spec.observation_size + settings.private_columns,
            achievements=self._goals,
            best_return=TURNS,
            has_score=False,
            floors=(),
            events=(),
        )

    def reset(self, key: jax.Array) -> tuple[jax.Array, EnvState]:
        """Generate a new world, give the first instruction, and return the observation and the state."""
        world_key, instruction_key = jax.random.split(key)
        _, world = self._game.reset(world_key)
        state = self._start_turn(instruction_key, world, jnp.int32(0), jnp.zeros(len(self._goals), bool))
        return self._observe(state), state

    def step(self, key: jax.Array, state: InstructionState, action: jax.Array) -> Outcome:
        """Take one action, and start the next turn if the goal is met or this turn's steps are used up."""
        world_key, instruction_key = jax.random.split(key)
        outcome = self._game.step(world_key, state.world, action)
        is_each_goal_met = jnp.stack([self._is_met(goal, state.world, outcome.state) for goal in self._goals])
        is_met = is_each_goal_met[state.goal]
        goals_met = state.goals_met.at[state.goal].max(is_met)

        same_turn = state._replace(world=outcome.state, steps=state.steps + 1)
        next_turn = self._start_turn(instruction_key, outcome.state, state.turn + 1, goals_met)
        is_turn_over = is_met | (same_turn.steps == STEPS_PER_TURN)

        def select(next_turn_leaf: jax.Array, same_turn_leaf: jax.Array) -> jax.Array:
            if next_turn_leaf is same_turn_leaf:  # as most of the world is, which then needs no copying
                return same_turn_leaf
            return jnp.where(is_turn_over, next_turn_leaf, same_turn_leaf)

        next_state = jax.tree.map(select, next_turn, same_turn)
        return Outcome(
            observation=self._observe(next_state),
            state=next_state,
            reward=is_met,
            terminated=outcome.terminated | (next_state.turn == TURNS),
            truncated=jnp.bool(False),
        )

    def achieved(self, state: InstructionState) -> jax.Array:
        """Return a flag for each goal, set if it was asked for and met in this episode."""
        return state.goals_met

    def render(self, state: InstructionState) -> jax.Array:
        """Draw the world as an agent is shown it, without the instruction."""
        return self._game.render(state.world)

    def picture(self, state: InstructionState) -> jax.Array:
        """Draw the world for people to look at, without the instruction."""
        return self._game.picture(state.world)

    def describe(self, observations: np.ndarray) -> Sequence[InstructedScene]:
        """Decode each of N observations into a scene, with its goal in one of the wordings of `env.split`."""
        assert self._settings.wordings, "only what reads scenes is given the wordings"
        all_wordings = json.loads(self._settings.wordings)
        wordings_by_goal = [all_wordings[goal][self._settings.split] for goal in self._goals]

        craftax_size = self._game.spec.observation_size
        scenes = self._game.describe(observations[:, :craftax_size])
        goals = observations[:, craftax_size:-1].argmax(axis=1)
        draws = observations[:, -1]

        instructed_scenes = []
        for scene, goal, draw in zip(scenes, goals, draws, strict=True):
            wordings = wordings_by_goal[goal]
            position = min(int(draw * len(wordings)), len(wordings) - 1)
            instructed_scenes.append(InstructedScene(wordings[position], scene))
        return instructed_scenes

    def events(self, before: np.ndarray, actions: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Return no flags. Each turn refills the inventory, which would pass for an event, so this game names none."""
        return np.zeros((len(actions), 0), bool)

    def edit(self, state: InstructionState, edits: Sequence[str], field: str) -> tuple[np.ndarray, InstructionState]:
        """Make edits such as `wood=3` in the world, and return the observation and the state."""
        world_observation, world = self._game.edit(state.world, edits, field)
        observation = np.concatenate([world_observation, self._private_columns(state)])
        return observation, state._replace(world=world)

    def _start_turn(self, key: jax.Array, world: EnvState, turn: jax.Array, goals_met: jax.Array) -> InstructionState:
        """Draw a goal and its wording, give the player the usual inventory, and clear the game's achievements."""
        goal_key, wording_key = jax.random.split(key)
        empty = jax.tree.map(jnp.zeros_like, world.inventory)
        amounts = {item: getattr(empty, item) + count for item, count in _INVENTORY_AT_EACH_TURN.items()}
        return InstructionState(
            world=world.replace(inventory=empty.replace(**amounts), achievements=jnp.zeros_like(world.achievements)),
            goal=jax.random.randint(goal_key, (), 0, len(self._goals)),
            wording=jax.random.uniform(wording_key),
            turn=turn,
            steps=jnp.int32(0),
            goals_met=goals_met,
        )

    def _is_met(self, goal: str, before: EnvState, after: EnvState) -> jax.Array:
        item = goal.removeprefix("collect_")
        if item in _INVENTORY_AT_EACH_TURN:  # the full game counts whatever is in the inventory as collected
            return getattr(after.inventory, item) > getattr(before.inventory, item)
        return after.achievements[self._game.spec.achievements.index(goal)]

    def _observe(self, state: InstructionState) -> jax.Array:
        return jnp.concatenate([self._game.observe(state.world), self._private_columns(state)])

    def _private_columns(self, state: InstructionState) -> jax.Array:
        return jnp.concatenate([jax.nn.one_hot(state.goal, len(self._goals)), state.wording[None]])
