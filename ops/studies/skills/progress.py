"""A skill's own functions judge each step: whether it finished the current task, and what it earned.

A skill is a *chain* of tasks, which the agent does in order, and the last task is its *goal*. The skill's source code
gives each task two functions, `done` and `reward`. They take the states before and after a step, and the task's amount
`n`, as in "collect n wood". A `Layout` says what each column of a Craftax observation means.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ops.envs.craftax.layout import Layout
from ops.studies.skills.chain import Chain
from ops.studies.skills.interpreter import call_function
from ops.studies.skills.language import Task
from ops.studies.skills.state import ObservedState


class Judgement(NamedTuple):
    """A `Judgement` holds what a task's `done` and `reward` functions say about one step."""

    done: jax.Array
    reward: jax.Array


def judge_task(chain: Chain, layout: Layout, task: Task, before: jax.Array, after: jax.Array) -> Judgement:
    """Judge one world's step by one task. `before` and `after` are the (size,) observations around the step."""
    definition = chain.definitions[task.name]
    module = definition.module
    arguments = (ObservedState(layout, before), ObservedState(layout, after), jnp.float32(task.n))

    def call(name: str) -> jax.Array:
        parameter_count = len(module.functions[name].args.args)  # a function may leave out `n`
        return call_function(module, name, arguments[:parameter_count])

    return Judgement(call(definition.done), call(definition.reward))


def judge_current_task(
    chain: Chain, layout: Layout, position: jax.Array, before: jax.Array, after: jax.Array
) -> Judgement:
    """Judge one world's step by the chain's task at index `position`. Past the end, nothing is done or earned."""
    # `position` is traced, so every task is judged and one result is selected.
    judgements = [judge_task(chain, layout, task, before, after) for task in chain.tasks]
    done = jnp.stack([judgement.done for judgement in judgements])
    rewards = jnp.stack([judgement.reward for judgement in judgements])

    is_current = jnp.arange(len(judgements)) == position
    return Judgement((done & is_current).any(), jnp.where(is_current, rewards, 0).sum(dtype=jnp.float32))


@functools.partial(jax.jit, static_argnums=(0, 1))
def meets_goal(chain: Chain, layout: Layout, before: jax.Array, after: jax.Array) -> jax.Array:
    """Tell for each world whether the step satisfies the last task's `done`, whichever task the world is on.

    `before` and `after` are (worlds, size), and the result is (worlds,).
    """
    judge_goal = functools.partial(judge_task, chain, layout, chain.tasks[-1])
    return jax.vmap(judge_goal)(before, after).done
