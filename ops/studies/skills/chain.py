"""A skill's chain of tasks, each tied to the module that defines it."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from ops.settings import nearest
from ops.studies.skills.language import Module, Rejected, Task, read_module


class Definition(NamedTuple):
    module: Module
    done: str
    reward: str


@dataclass(frozen=True, eq=False)
class Chain:
    sources: tuple[str, ...]  # the skills learned so far, then this one
    module: Module
    definitions: dict[str, Definition]  # of every task in `sources`

    @property
    def tasks(self) -> tuple[Task, ...]:
        return self.module.tasks

    @property
    def experts(self) -> tuple[str, ...]:
        """Those that it uses. A task that comes twice has one expert."""
        return tuple(dict.fromkeys(task.name for task in self.tasks))

    @property
    def labels(self) -> list[str]:
        return [task.name + (f" ×{task.n}" if task.n > 1 else "") for task in self.tasks]


@functools.lru_cache(maxsize=64)  # the same object for the same code, so that what was compiled for it is reused
def chain_of(*sources: str) -> Chain:
    """Raises `Rejected` if the last module is at fault."""
    definitions = dict(chain_of(*sources[:-1]).definitions) if sources[:-1] else {}
    module = read_module(sources[-1])
    for name, _, done, reward, line in module.tasks:
        if done and reward:
            if name in definitions:
                raise Rejected(f'{name} is already defined. Use it as Task("{name}"), or choose a new name.', line)
            definitions[name] = Definition(module, done, reward)
        elif name not in definitions:
            guess = f", or use one that has, such as {nearest(name, definitions)}" if definitions else ""
            raise Rejected(f"No task {name} has been learned. Give it done and reward{guess}.", line)
    if definitions[module.name].module is not module:
        problem = (
            f"The last task is the new skill, and {module.name} is not new. End with one that has done and reward."
        )
        raise Rejected(problem, module.tasks[-1].line)
    return Chain(sources, module, definitions)
