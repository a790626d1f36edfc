"""The process that `sandbox` starts. It reads an order, and prints a line for each module: its fault, or null."""

import functools
import json
import resource
import sys
import time

import jax
import numpy as np

from ops.envs.craftax.layout import Layout, Value
from ops.studies.skills.chain import Chain, chain_of
from ops.studies.skills.language import Rejected
from ops.studies.skills.progress import judge_task
from resources.errors import one_line

SAMPLES, MAX_REWARD = 512, 1000
RECURSION_LIMIT = 500  # half the usual, so that what passes here also fits under a trainer's frames


def check(chain: Chain, layout: Layout, starts: np.ndarray) -> None:
    made_up = sample_observations(layout, np.random.default_rng(0), SAMPLES)
    before = np.concatenate([starts, made_up, made_up])
    after = np.concatenate([starts, made_up, np.roll(made_up, 1, axis=0)])
    for task in chain.tasks:
        done, rewards = jax.jit(jax.vmap(functools.partial(judge_task, chain, layout, task)))(before, after)
        if done.dtype != bool:
            raise Rejected(
                f"done of {task.name} gives a number. Return a comparison, as in after.wood >= n.", task.line
            )
        if not (np.abs(np.asarray(rewards, float)) <= MAX_REWARD).all():
            problem = f"is not always finite and within ±{MAX_REWARD}. Avoid dividing by what can be 0, and huge values"
            raise Rejected(f"reward of {task.name} {problem}.", task.line)
    if done[: len(starts)].all():
        raise Rejected(f"{task.name} is done as the game begins. Test for what the player must gain.", task.line)


def sample_observations(layout: Layout, generator: np.random.Generator, count: int) -> np.ndarray:
    """From empty maps and pockets to crowded ones."""
    crowding = generator.choice([0, 0.005, 0.05, 0.5], (count, 1))
    tiles = generator.random((count, layout.map_size)) < crowding
    numbers = generator.choice([0, 0, 0, 0, 1, 1, *range(10)], (count, len(layout.values)))
    values = [
        column > 1 if value.kind == "flag" or value.group == "direction" else column ** (1 / value.power) / value.scale
        for value, column in zip(layout.values, numbers.T, strict=True)
    ]
    return np.column_stack([tiles, *values]).astype(np.float32)


def main() -> None:
    order = json.load(sys.stdin)
    parts = {key: tuple(value) if isinstance(value, list) else value for key, value in order["layout"].items()}
    layout = Layout(**parts | {"values": tuple(Value(*value) for value in parts["values"])})  # type: ignore[arg-type]
    for limit in (resource.RLIMIT_FSIZE, resource.RLIMIT_CORE):
        resource.setrlimit(limit, (0, 0))
    sys.setrecursionlimit(RECURSION_LIMIT)
    for sources in order["chains"]:
        _, ceiling = resource.getrlimit(resource.RLIMIT_CPU)
        allowed = round(time.process_time()) + order["seconds"]
        resource.setrlimit(resource.RLIMIT_CPU, (allowed if ceiling < 0 else min(allowed, ceiling), ceiling))
        fault = None
        try:
            check(chain_of(*sources), layout, np.array(order["starts"], np.float32))
        except Rejected as error:
            fault = str(error)
        except RecursionError:
            fault = "Its functions call each other too deeply. Merge some of them."
        except Exception as error:  # noqa: BLE001 - whatever a module makes JAX raise is the module's fault
            fault = f"Trying it failed ({one_line(error)}). Simplify it."
        print(json.dumps(fault), flush=True)


if __name__ == "__main__":
    main()
