"""A file of behaviours lists things that a policy can do, each with a measure and with wordings that ask for it.

A *measure* tells whether the behaviour happens in one step. It is an event of the game, or a user's function, and by
default it is the event with the behaviour's name. The `train` wordings caption a dataset, and the `test` ones are kept
for the test of steering:

    collect_wood:
      train: [Chop down a tree., Gather some wood.]
      test: [Fell an oak.]
    go_left:
      measure: my_measures:went_left
      test: [Head west.]
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml
from pydantic import TypeAdapter

from ops.envs.craftax.wordings import SHIPPED_WORDINGS, SPLITS, WordingsReader
from ops.settings import Settings
from resources import plugins

SHIPPED_BEHAVIOURS = "craftax"
"""In a setting, this stands for the twelve goals of the instruction games, with their wordings."""

_MEASURE = "measure"


class ListedBehaviour(NamedTuple):
    """A `ListedBehaviour` is one entry of a file of behaviours."""

    measure: str  # an event's name, or a function as `module:name`
    wordings: dict[str, list[str]]  # by split; either may be absent


class Behaviour(Settings):
    """A `Behaviour` is as a recipe holds it: with the wordings of one split, and any function pinned to its code."""

    name: str
    measure: str
    wordings: tuple[str, ...] = ()


_BEHAVIOURS_JSON = TypeAdapter(tuple[Behaviour, ...])


def read_behaviours(name_or_path: str, field: str) -> dict[str, ListedBehaviour]:
    """Read the shipped behaviours or a file of them, in the order listed. `field` is the setting that names them."""
    path = SHIPPED_WORDINGS if name_or_path == SHIPPED_BEHAVIOURS else Path(name_or_path)
    return _BehavioursReader(path, field).read_behaviours()


def measure_references(name_or_path: str, field: str) -> list[str]:
    """Return those measures in a file of behaviours that are a user's functions."""
    measures = [behaviour.measure for behaviour in read_behaviours(name_or_path, field).values()]
    return [measure for measure in measures if plugins.is_reference(measure)]


def behaviours_to_json(behaviours: Sequence[Behaviour]) -> str:
    """Write behaviours as one text, which is how a setting holds them once it is pinned."""
    return _BEHAVIOURS_JSON.dump_json(tuple(behaviours)).decode()


def behaviours_from_json(text: str) -> tuple[Behaviour, ...]:
    """Read what `behaviours_to_json` wrote."""
    return _BEHAVIOURS_JSON.validate_json(text)


class _BehavioursReader(WordingsReader):
    """A `_BehavioursReader` reads a file of wordings whose goals may have a measure, and need only one split."""

    def read_behaviours(self) -> dict[str, ListedBehaviour]:
        root = self._parse()
        behaviours = {}
        for name, node in self._entries(root, expected="a behaviour such as collect_wood, with test under it"):
            behaviours[name] = self._read_behaviour(name, node)
        if len(behaviours) < 2:
            raise self._error_at(root, "with one behaviour there is nothing else to ask for. Give two or more")
        return behaviours

    def _read_behaviour(self, name: str, node: yaml.Node) -> ListedBehaviour:
        measure = name
        wordings = {}
        for key, value in self._entries(node, expected=f"test or train under {name}, with a list of wordings"):
            if key in SPLITS:
                wordings[key] = self._read_list(value, name=f"{name}'s {key}")
            elif key == _MEASURE:
                measure = self._read_measure(name, value)
            else:
                raise self._error_at(value, f"{name} has {key}. Its keys are {_MEASURE}, train and test")
        return ListedBehaviour(measure, wordings)

    def _read_measure(self, name: str, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode) or not node.value.strip():
            raise self._error_at(node, f"{name}'s measure must be an event of the game, or module:function")
        measure = node.value.strip()
        if plugins.is_reference(measure):
            measure = plugins.make_absolute(measure, self._path.parent)
        problem = plugins.problem_with_naming(measure)
        if problem:
            raise self._error_at(node, problem)
        return measure
