"""Writing a skill by choosing from menus: its goal, what that needs, and what to walk toward."""

import functools
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

import numpy as np

from ops.envs.craftax.layout import game_constants, layout_of, names_of
from ops.llm.text.template import JINJA
from ops.studies.skills.chain import Chain
from ops.studies.skills.library import TEMPLATES
from ops.studies.skills.record import Failed, SkillRecord, Statement, SuccessTest, amounts
from ops.studies.skills.state import real_things
from resources.models.chat_model import object_schema

# The menus of structured writing: the game's achievements that an observation can show, and what each yields.


_LEVELS = {"wood": 1, "stone": 2, "iron": 3, "diamond": 4}  # of the full game's tools
_BLOCKS = {"table": "crafting_table", "furnace": "furnace", "plant": "plant"}  # a placed stone looks like any other


class Goal(NamedTuple):
    name: str  # of the achievement, and of the skill
    thing: str  # as another skill's need
    kind: Literal["item", "tool", "block"]  # which is used up, kept, or stood beside
    value: str = ""  # of the state, which shows an item or a tool
    level: int = 1  # that a tool's value must reach


@functools.cache
def goals_of(env_name: str) -> tuple[Goal, ...]:
    """By name, since the game's own order would give the curriculum away."""
    held = [value.name for value in layout_of(env_name).values if value.group == "inventory"]
    goals = []
    for name in sorted(names_of(game_constants(env_name).Achievement)):
        verb, _, thing = name.partition("_")
        material, _, tool = thing.partition("_")
        if verb in ("collect", "make") and thing in held:
            goals.append(Goal(name, thing, "item" if verb == "collect" else "tool", thing))
        elif verb == "make" and tool in held:
            goals.append(Goal(name, thing, "tool", tool, _LEVELS[material]))
        elif verb == "place" and thing in _BLOCKS:
            goals.append(Goal(name, _BLOCKS[thing], "block"))
    return tuple(goals)


# From what each goal needs to a chain of tasks, and from that chain to an ordinary module.


MOST_HELD = 9  # of one item, on Classic

Step = tuple[Goal, int]
Needs = Callable[[Goal], Sequence[Step]]
"""They must not run in a circle."""


def plan(goal: Goal, needs: Needs) -> list[Step]:
    """Tools come first, each once. A block is placed anew just before each use, since gathering walks away from it."""
    order: list[Goal] = []

    def make_tools(wanted: Goal) -> None:
        for need, _ in needs(wanted):
            make_tools(need)
            if need.kind == "tool" and need not in order:
                gather(need)
                perform(need)

    def gather(wanted: Goal) -> None:
        for need, _ in needs(wanted):
            if need.kind != "tool":
                gather(need)
            if need.kind == "item":
                perform(need)

    def perform(wanted: Goal) -> None:
        for need, _ in needs(wanted):
            if need.kind == "block":
                perform(need)
        order.append(wanted)

    make_tools(goal)
    gather(goal)
    perform(goal)
    return _in_few_trips(order, needs)


def _in_few_trips(order: Sequence[Goal], needs: Needs) -> list[Step]:
    """A trip for an item fetches all that is used before the next trip, and takes over that one's load if it fits."""
    steps: list[Step] = []
    trips: dict[Goal, int] = {}
    for position, goal in enumerate(order):
        until_next = takewhile(goal.__ne__, order[position + 1 :])
        used = sum(dict(needs(later)).get(goal, 0) for later in until_next) if goal.kind == "item" else 0
        if goal in trips and (total := steps[trips[goal]][1] + used) <= MOST_HELD:
            steps[trips[goal]] = (goal, total)
        else:
            trips |= {goal: len(steps)} if goal.kind == "item" else {}
            steps.append((goal, used))
    return [(goal, min(max(count, 1), MOST_HELD)) for goal, count in steps]


def render(steps: Sequence[Step], walk_toward: str | None, description: str) -> str:
    """Every word in it is from the menus."""
    template = JINJA.from_string((TEMPLATES / "module" / "skill.py.jinja").read_text("utf-8"))
    *earlier, (goal, _) = steps
    return template.render(goal=goal, earlier=earlier, walk_toward=walk_toward, description=description) + "\n"


MOST_NEEDS = 6  # as many as an iron tool has
NOWHERE = "nothing"

Schema = dict[str, Any]
Choose = Callable[..., Any]
"""(the question's name, its schema, **what its template is given) -> JSON that fits the schema"""


class StructuredAuthor:
    def __init__(
        self,
        choose: Choose,
        env_name: str,
        earlier: Sequence[SkillRecord],
        record: SkillRecord,
        accept: Callable[[str], Chain],
    ) -> None:
        self._choose, self._record, self._accept = choose, record, accept
        self._goals = goals = goals_of(env_name)
        self._places = [NOWHERE, *real_things(layout_of(env_name))]
        by_name = {goal.name: goal for goal in goals}
        learned = [own for own in earlier if own.status == "learned"]
        self._learned = [by_name[name] for own in learned for name in own.defines if name in by_name]
        self._statements = {by_name[str(own.name)]: own.statement for own in learned if own.statement}
        # A goal that failed is on offer again once something has been learned since.
        since = earlier[earlier.index(learned[-1]) :] if learned else earlier
        self._open = [goal for goal in goals if goal not in self._learned and all(goal.name != r.name for r in since)]

    def write(self) -> Chain:
        """If the chosen goal needs something that is not yet learned, that becomes the skill instead."""
        if not self._open:
            raise Failed("Every goal has been learned, or has just failed.")
        names = [goal.name for goal in self._open]
        chosen = self._choose("choose", object_schema(goal=_one_of(names)), goals=names)["goal"]
        goal, pursued = self._open[names.index(chosen)], []
        while True:
            pursued.append(goal)
            self._statements[goal] = self._ask("state", goal, [own for own in self._goals if own not in pursued])
            if not (missing := self._missing(goal)):
                return self._module(goal)
            if (following := next((need for need in missing if need in self._open), None)) is None:
                self._record.name = goal.name
                raise Failed(f"It needs {missing[0].thing}, which has just failed.")
            goal = following

    def revise(self, chain: Chain, trial: SuccessTest) -> Chain | None:
        """A statement that the trial bore out is not put to the model again, which might spoil it."""
        [goal] = (goal for goal in self._goals if goal.name == chain.module.name)
        if trial.used_up == {need.thing: count for need, count in self._needs(goal) if need.kind == "item"}:
            return None
        before, others = self._statements[goal], [own for own in self._goals if own != goal]
        used_up = "" if trial.used_up is None else amounts(trial.used_up)
        said = self._ask("correct", goal, others, statement=before.words, facts=trial.facts, used_up=used_up)
        # A success shows which items were spare, but not which tools or blocks.
        kept = {need.thing: count for need, count in self._needs(goal) if used_up and need.kind != "item"}
        self._statements[goal] = Statement(needs=said.needs | kept, walk_toward=said.walk_toward)
        return None if self._statements[goal] == before or self._missing(goal) else self._module(goal)

    def _ask(self, purpose: str, goal: Goal, menu: Sequence[Goal], **about: str) -> Statement:
        options = {
            f"{count} {own.thing}" if own.kind == "item" else own.thing: (own.thing, count)
            for own in menu
            for count in range(1, MOST_HELD + 1 if own.kind == "item" else 2)
        }
        needs = {"type": "array", "items": _one_of([*options] or [NOWHERE]), "maxItems": min(MOST_NEEDS, len(menu))}
        schema = object_schema(needs=needs, walk_toward=_one_of(self._places))
        said = self._choose(purpose, schema, goal=goal.name, **about)
        return Statement(needs=dict(options[own] for own in said["needs"]), walk_toward=said["walk_toward"])

    def _needs(self, goal: Goal) -> list[Step]:
        if goal not in self._statements:  # it was learned from a file
            self._statements[goal] = self._ask("state", goal, self._learned[: self._learned.index(goal)])
        by_thing = {own.thing: own for own in self._goals}
        return [(by_thing[thing], count) for thing, count in self._statements[goal].needs.items()]

    def _missing(self, goal: Goal) -> list[Goal]:
        return [need for need, _ in self._needs(goal) if need not in self._learned]

    def _module(self, goal: Goal) -> Chain:
        statement = self._statements[goal]
        place = None if statement.walk_toward == NOWHERE else statement.walk_toward
        chain = self._accept(render(plan(goal, self._needs), place, statement.words))
        self._record.statement = statement
        return chain


def _one_of(choices: Sequence[str]) -> Schema:
    return {"type": "string", "enum": list(choices)}


def draw(schema: Schema, generator: np.random.Generator) -> Any:
    """An answer in which each choice, and each list's length, is uniform."""
    if schema["type"] == "object":
        return {key: draw(part, generator) for key, part in schema["properties"].items()}
    if schema["type"] == "array":
        return [draw(schema["items"], generator) for _ in range(generator.integers(schema["maxItems"] + 1))]
    return schema["enum"][generator.integers(len(schema["enum"]))]
