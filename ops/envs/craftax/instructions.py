"""Craftax with goals in words. An episode is a few instructions in one world, and each that is met pays 1."""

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
from ops.envs.environment import Outcome, State
from ops.envs.settings import INSTRUCTION_GAMES, EnvSettings
from ops.settings import nearest
from resources.errors import BadInput

TURNS, STEPS_PER_TURN = 6, 16
# The inventory at each instruction. It is enough for any one of the shipped goals, and too little to try them all.
KIT = {"wood": 3, "stone": 2, "sapling": 1}


class Turn(NamedTuple):
    world: State
    goal: jax.Array
    wording: jax.Array  # from 0 to 1, and so the same draw for any number of wordings
    number: jax.Array
    steps: jax.Array
    met: jax.Array  # a flag for each goal, over the whole episode


@dataclass(frozen=True)
class InstructedScene:
    """Beside `instruction`, it has all that the game's own scene has."""

    instruction: str
    _scene: Scene

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `copy` asks for such names before there is a scene
            raise AttributeError(name)
        own = getattr(self._scene, name)
        return f"{own}\nInstruction: {self.instruction}" if name in ("text", "brief") else own

    def __str__(self) -> str:
        return self.text


class Instructions:
    """The observation ends with the goal, one-hot, and the draw of its wording. Students see neither."""

    def __init__(self, settings: EnvSettings) -> None:
        self._game, self._settings = CraftaxGame(INSTRUCTION_GAMES[settings.name]), settings
        self._goals, known = settings.goals, self._game.spec.achievements
        if unknown := next((goal for goal in self._goals if goal not in known), None):
            problem = f"{FIELD}: {unknown} is no achievement of the game. Did you mean {nearest(unknown, known)}?"
            raise BadInput(problem, field=FIELD)
        self.spec = replace(
            self._game.spec,
            observation_size=self._game.spec.observation_size + settings.private_columns,
            achievements=self._goals,
            best_return=TURNS,
            has_score=False,
            floors=(),
        )

    def reset(self, key: jax.Array) -> tuple[jax.Array, State]:
        world_key, goal_key = jax.random.split(key)
        _, world = self._game.reset(world_key)
        turn = self._instruct(goal_key, world, jnp.int32(0), jnp.zeros(len(self._goals), bool))
        return self._observe(turn), turn

    def step(self, key: jax.Array, state: Turn, action: jax.Array) -> Outcome:
        world_key, goal_key = jax.random.split(key)
        outcome = self._game.step(world_key, state.world, action)
        is_met = jnp.stack([self._is_met(goal, state.world, outcome.state) for goal in self._goals])[state.goal]
        met = state.met.at[state.goal].max(is_met)
        going_on = state._replace(world=outcome.state, steps=state.steps + 1)
        following = self._instruct(goal_key, outcome.state, state.number + 1, met)
        is_over = is_met | (going_on.steps == STEPS_PER_TURN)
        turn = jax.tree.map(lambda new, old: old if new is old else jnp.where(is_over, new, old), following, going_on)
        return Outcome(self._observe(turn), turn, is_met, outcome.terminated | (turn.number == TURNS), jnp.bool(False))

    def achieved(self, state: Turn) -> jax.Array:
        return state.met

    def render(self, state: Turn) -> jax.Array:
        return self._game.render(state.world)

    def picture(self, state: Turn) -> jax.Array:
        return self._game.picture(state.world)

    def describe(self, observations: np.ndarray) -> Sequence[InstructedScene]:
        assert self._settings.wordings, "only what reads scenes is given the wordings"
        by_goal = [json.loads(self._settings.wordings)[goal][self._settings.split] for goal in self._goals]
        seen, goals, draws = np.split(observations, [self._game.spec.observation_size, -1], axis=1)
        wordings = [by_goal[goal] for goal in goals.argmax(axis=1)]
        said = [own[min(int(draw * len(own)), len(own) - 1)] for own, draw in zip(wordings, draws[:, 0], strict=True)]
        return list(map(InstructedScene, said, self._game.describe(seen)))

    def _instruct(self, key: jax.Array, world: State, number: jax.Array, met: jax.Array) -> Turn:
        goal_key, wording_key = jax.random.split(key)
        empty = jax.tree.map(jnp.zeros_like, world.inventory)
        kit = empty.replace(**{item: getattr(empty, item) + count for item, count in KIT.items()})
        world = world.replace(inventory=kit, achievements=jnp.zeros_like(world.achievements))
        goal = jax.random.randint(goal_key, (), 0, len(self._goals))
        return Turn(world, goal, jax.random.uniform(wording_key), number, jnp.int32(0), met)

    def _is_met(self, goal: str, before: State, after: State) -> jax.Array:
        # The full game counts whatever is in the inventory as collected.
        if (item := goal.removeprefix("collect_")) in KIT:
            return getattr(after.inventory, item) > getattr(before.inventory, item)
        return after.achievements[self._game.spec.achievements.index(goal)]

    def _observe(self, turn: Turn) -> jax.Array:
        goal = jax.nn.one_hot(turn.goal, len(self._goals))
        return jnp.concatenate([self._game.observe(turn.world), goal, turn.wording[None]])
