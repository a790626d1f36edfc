"""A skill's chain is the list of tasks that it does in order, each tied to the module that defines it.

A *skill* is written as a *module*, a short piece of Python that lists its tasks. A new task comes with two functions,
`done` and `reward`, and a task of an earlier skill is repeated by its name alone. Each task has a network, its
*expert*.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from ops.settings import closest_match
from ops.studies.skills.language import ModuleRejected, SkillModule, Task, read_module


class TaskDefinition(NamedTuple):
    """A `TaskDefinition` names a task's two functions, and the module that holds them."""

    module: SkillModule
    done: str
    reward: str


@dataclass(frozen=True, eq=False)
class Chain:
    """A `Chain` is one skill's module, with the definitions of the earlier tasks that it may repeat."""

    sources: tuple[str, ...]  # of the skills learned so far, and then of this one
    module: SkillModule
    definitions: dict[str, TaskDefinition]  # of every task in `sources`, by name

    @property
    def tasks(self) -> tuple[Task, ...]:
        """The tasks are in the order that the agent does them, and the last is the skill's goal."""
        return self.module.tasks

    @property
    def expert_names(self) -> tuple[str, ...]:
        """The chain uses the experts of these names. A task that comes twice has one expert."""
        return tuple(dict.fromkeys(task.name for task in self.tasks))

    @property
    def labels(self) -> list[str]:
        """A task's label is its name, with its amount if that is above 1."""
        return [f"{task.name} ×{task.n}" if task.n > 1 else task.name for task in self.tasks]


@functools.lru_cache(maxsize=64)  # the same object for the same code, so that what was compiled for it is reused
def chain_of(*sources: str) -> Chain:
    """Return the chain of the last module in `sources`, and raise `ModuleRejected` if that module is at fault."""
    *earlier_sources, source = sources
    definitions = dict(chain_of(*earlier_sources).definitions) if earlier_sources else {}
    module = read_module(source)

    for task in module.tasks:
        if task.done and task.reward:
            if task.name in definitions:
                problem = f'{task.name} is already defined. Use it as Task("{task.name}"), or choose a new name.'
                raise ModuleRejected(problem, task.line)
            definitions[task.name] = TaskDefinition(module, task.done, task.reward)
        elif task.name not in definitions:
            problem = f"No task {task.name} has been learned. Give it done and reward"
            if definitions:
                problem += f", or use one that has, such as {closest_match(task.name, definitions)}"
            raise ModuleRejected(f"{problem}.", task.line)

    if definitions[module.name].module is not module:
        problem = (
            f"The last task is the new skill, and {module.name} is not new. End with one that has done and reward."
        )
        raise ModuleRejected(problem, module.tasks[-1].line)
    return Chain(sources, module, definitions)
