"""Following a world along a chain: whether its task is done, and what the step earned."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ops.envs.craftax.layout import Layout
from ops.studies.skills.chain import Chain
from ops.studies.skills.interpreter import call
from ops.studies.skills.language import Task
from ops.studies.skills.state import State


class Judged(NamedTuple):
    done: jax.Array
    reward: jax.Array


def judge_task(chain: Chain, layout: Layout, task: Task, before: jax.Array, after: jax.Array) -> Judged:
    """For one world's observations."""
    module, *names = chain.definitions[task.name]
    arguments = (State(layout, before), State(layout, after), jnp.float32(task.n))
    return Judged(*(call(module, name, arguments[: len(module.functions[name].args.args)]) for name in names))


@functools.partial(jax.jit, static_argnums=(0, 1))
def meets_goal(chain: Chain, layout: Layout, before: jax.Array, after: jax.Array) -> jax.Array:
    """For (worlds, size): whether the last task's test holds, whatever the position in the chain."""
    return jax.vmap(functools.partial(judge_task, chain, layout, chain.tasks[-1]))(before, after).done


def judge(chain: Chain, layout: Layout, position: jax.Array, before: jax.Array, after: jax.Array) -> Judged:
    """Of the task at `position`. Past the last, nothing is done or earned."""
    each = [judge_task(chain, layout, task, before, after) for task in chain.tasks]
    done, rewards = (jnp.stack(column) for column in zip(*each, strict=True))
    is_current = jnp.arange(len(each)) == position
    return Judged((done & is_current).any(), jnp.where(is_current, rewards, 0).sum(dtype=jnp.float32))
