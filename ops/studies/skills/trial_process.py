"""The trial process, which `sandbox.py` starts, runs skill modules on real and made-up observations.

A skill module is source code that lists a *chain* of tasks, each with a `done` and a `reward` function. The last task
is the skill's goal. Nothing is trained here: this trial only finds functions that fail, or give unusable results.

The process reads a `TrialInput` as JSON from its standard input. Each of its `chains` holds the sources of the earlier
skills, and then of the module to try. It prints one line of JSON for each module: what is wrong with it, or null.
"""

import functools
import json
import resource
import sys
import time
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ops.envs.craftax.layout import Layout, ValueColumn
from ops.studies.skills.chain import Chain, chain_of
from ops.studies.skills.language import ModuleRejected
from ops.studies.skills.progress import judge_task
from resources.errors import one_line

if TYPE_CHECKING:
    from ops.studies.skills.sandbox import TrialInput

_MADE_UP_OBSERVATIONS = 512
_MAX_REWARD = 1000
_RECURSION_LIMIT = 500  # half the usual, so that what passes here also fits under a trainer's frames


def main() -> None:
    """Try each module in turn, and print its result at once, in case the next one gets the process killed."""
    trial_input: TrialInput = json.load(sys.stdin)
    layout = _layout_from_json(trial_input["layout"])
    starts = np.array(trial_input["starts"], np.float32)  # (worlds, size), the first observations of real worlds

    # The process may write no file, and leave no core dump.
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setrecursionlimit(_RECURSION_LIMIT)

    for sources in trial_input["chains"]:
        _allow_processor_time(trial_input["seconds"])
        fault = None
        try:
            _check_chain(chain_of(*sources), layout, starts)
        except ModuleRejected as error:
            fault = str(error)
        except RecursionError:
            fault = "Its functions call each other too deeply. Merge some of them."
        except Exception as error:  # noqa: BLE001 - whatever a module makes JAX raise is the module's fault
            fault = f"Trying it failed ({one_line(error)}). Simplify it."
        print(json.dumps(fault), flush=True)


def _layout_from_json(stored: dict[str, Any]) -> Layout:
    """Rebuild a `Layout`, whose tuples JSON has turned into lists."""
    fields: dict[str, Any] = {
        name: tuple(field) if isinstance(field, list) else field for name, field in stored.items()
    }
    fields["values"] = tuple(ValueColumn(*value) for value in stored["values"])
    return Layout(**fields)


def _allow_processor_time(seconds: int) -> None:
    """Have the system end this process with SIGXCPU once it has computed for so many more seconds."""
    soft_limit = round(time.process_time()) + seconds
    _, hard_limit = resource.getrlimit(resource.RLIMIT_CPU)
    if hard_limit >= 0:  # it is negative if there is none
        soft_limit = min(soft_limit, hard_limit)
    resource.setrlimit(resource.RLIMIT_CPU, (soft_limit, hard_limit))


def _check_chain(chain: Chain, layout: Layout, starts: np.ndarray) -> None:
    """Raise `ModuleRejected` if a `done` gives no bool, a reward is unbounded, or every start meets the goal."""
    # The steps are of three kinds: a real start that stays as it is, a made-up state that does, and one that changes.
    made_up = sample_observations(layout, np.random.default_rng(0), _MADE_UP_OBSERVATIONS)
    before = np.concatenate([starts, made_up, made_up])
    after = np.concatenate([starts, made_up, np.roll(made_up, 1, axis=0)])

    for task in chain.tasks:
        judge_steps = jax.jit(jax.vmap(functools.partial(judge_task, chain, layout, task)))
        done, rewards = judge_steps(before, after)
        if done.dtype != bool:
            problem = f"done of {task.name} gives a number. Return a comparison, as in after.wood >= n."
            raise ModuleRejected(problem, task.line)
        is_bounded = np.abs(np.asarray(rewards, float)) <= _MAX_REWARD  # false for NaN
        if not is_bounded.all():
            problem = (
                f"reward of {task.name} is not always finite and within ±{_MAX_REWARD}. "
                "Avoid dividing by what can be 0, and huge values."
            )
            raise ModuleRejected(problem, task.line)

    goal = chain.tasks[-1]
    goal_done_at_starts = done[: len(starts)]  # `done` is from the loop's last task, which is the goal
    if goal_done_at_starts.all():
        raise ModuleRejected(f"{goal.name} is done as the game begins. Test for what the player must gain.", goal.line)


def sample_observations(layout: Layout, generator: np.random.Generator, count: int) -> np.ndarray:
    """Make up (count, size) observations, which range from empty maps and inventories to crowded ones."""
    # An observation is the map's bits, and then the player's values, such as health and the inventory's counts.
    crowding = generator.choice([0, 0.005, 0.05, 0.5], (count, 1))
    tiles = generator.random((count, layout.map_size)) < crowding
    numbers = generator.choice([0, 0, 0, 0, 1, 1, *range(10)], (count, len(layout.values)))

    columns = []
    for value, column in zip(layout.values, numbers.T, strict=True):
        if value.kind == "flag" or value.group == "direction":
            columns.append(column > 1)
        else:
            columns.append(column ** (1 / value.power) / value.scale)  # as the game encodes a number
    return np.column_stack([tiles, *columns]).astype(np.float32)


if __name__ == "__main__":
    main()
