"""The `StructuredAuthor` writes a skill from choices in menus: its goal, what that needs, and what to walk toward.

A small model can make such choices, though it can't write code. `plan_tasks` turns what each goal needs into a chain
of tasks, and `render_module` turns that chain into an ordinary skill module.

A *skill module* is source code that lists a *chain* of tasks, with a test and a reward for each. A *statement* is the
answer about one goal: what it needs, and what to walk toward. A *trial* is a brief training, after which the statement
may be corrected. A *trip* is a task that gathers some amount of an item.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from ops.envs.craftax.constants import enum_names, game_constants
from ops.envs.craftax.layout import layout_of
from ops.llm.text.template import JINJA
from ops.studies.skills.chain import Chain
from ops.studies.skills.library import TEMPLATES
from ops.studies.skills.record import SkillFailed, SkillRecord, Statement, SuccessTest, amounts_in_words
from ops.studies.skills.state import real_things
from resources.models.chat_model import object_schema

MAX_HELD = 9  # of one item, on Classic
_MAX_NEEDS = 6  # as many as an iron tool has
_NOTHING = "nothing"  # the menus' word for no choice

_TOOL_LEVELS = {"wood": 1, "stone": 2, "iron": 3, "diamond": 4}  # in the full game, by material
# What each `place_` achievement leaves on the map. Stone is left out, since a placed stone looks like any other.
_PLACED_BLOCKS = {"table": "crafting_table", "furnace": "furnace", "plant": "plant"}

JsonSchema = dict[str, Any]


class Goal(NamedTuple):
    """A `Goal` is one of the game's achievements that an observation can show, with what it yields."""

    name: str  # of the achievement, and of the skill
    thing: str  # what it yields, by the name that other goals' needs use
    kind: Literal["item", "tool", "block"]  # an item is used up, a tool is kept, and a block is stood beside
    value: str = ""  # the state's value that shows an item or a tool
    level: int = 1  # what a tool's value must reach


class GoalAmount(NamedTuple):
    """A `GoalAmount` is so many of what a goal yields, either as a need or as a task in a plan."""

    goal: Goal
    amount: int


NeedsOf = Callable[[Goal], Sequence[GoalAmount]]
"""A `NeedsOf` returns what a goal needs directly. The needs must not run in a circle."""


class Chooser(Protocol):
    """A `Chooser` answers the author's questions, by asking a model or at random."""

    def __call__(self, purpose: str, schema: JsonSchema, **variables: Any) -> Any:
        """Return JSON that fits `schema`. `purpose` names the question's template, which is given `variables`."""


class StructuredAuthor:
    """A `StructuredAuthor` writes and revises one skill, by putting menus to a `Chooser`."""

    def __init__(
        self,
        choose: Chooser,
        env_name: str,
        earlier_records: Sequence[SkillRecord],
        record: SkillRecord,
        accept: Callable[[str], Chain],
    ) -> None:
        """Work out the menus from the earlier skills. `accept` checks a module's source and returns its chain."""
        self._choose = choose
        self._record = record
        self._accept = accept
        self._goals = goals_of(env_name)
        self._goals_by_name = {goal.name: goal for goal in self._goals}
        self._destinations = [_NOTHING, *real_things(layout_of(env_name))]

        self._learned_goals: list[Goal] = []  # in the order that they were learned
        self._statements: dict[Goal, Statement] = {}
        for earlier in earlier_records:
            if earlier.status == "learned":
                self._note_learned(earlier)

        # A goal that failed is on offer again once something has been learned since.
        just_failed = _names_since_last_learned(earlier_records)
        self._open_goals = [
            goal for goal in self._goals if goal not in self._learned_goals and goal.name not in just_failed
        ]

    def write(self) -> Chain:
        """Choose a goal, and return its chain. If it needs something not yet learned, that becomes the goal instead."""
        goal = self._choose_goal()
        pursued = []
        while True:
            pursued.append(goal)
            menu = [other for other in self._goals if other not in pursued]  # so that needs can't run in a circle
            self._statements[goal] = self._ask_for_statement("state", goal, menu)

            unlearned = self._unlearned_needs(goal)
            if not unlearned:
                return self._build_chain(goal)
            open_needs = [need for need in unlearned if need in self._open_goals]
            if not open_needs:
                self._record.name = goal.name
                raise SkillFailed(f"It needs {unlearned[0].thing}, which has just failed.")
            goal = open_needs[0]

    def revise(self, chain: Chain, trial: SuccessTest) -> Chain | None:
        """Ask for the goal's statement to be corrected after a trial. Return the new chain, or None to keep the old."""
        goal = self._goals_by_name[chain.module.name]
        needs = self._needs_of(goal)
        stated_items = {need.thing: amount for need, amount in needs if need.kind == "item"}
        if trial.used_up == stated_items:
            return None  # the trial bore the statement out, and asking again might spoil it

        old_statement = self._statements[goal]
        menu = [other for other in self._goals if other != goal]
        used_up = "" if trial.used_up is None else amounts_in_words(trial.used_up)
        statement = self._ask_for_statement(
            "correct", goal, menu, statement=old_statement.words, facts=trial.facts, used_up=used_up
        )
        if trial.used_up is not None:
            # A success shows which items were spare, but not which tools or blocks, so those are kept.
            for need, amount in needs:
                if need.kind != "item":
                    statement.needs[need.thing] = amount
        self._statements[goal] = statement

        if statement == old_statement or self._unlearned_needs(goal):
            return None
        return self._build_chain(goal)

    def _note_learned(self, skill: SkillRecord) -> None:
        for task_name in skill.defines:
            if task_name in self._goals_by_name:
                self._learned_goals.append(self._goals_by_name[task_name])
        if skill.statement:
            self._statements[self._goals_by_name[str(skill.name)]] = skill.statement

    def _choose_goal(self) -> Goal:
        if not self._open_goals:
            raise SkillFailed("Every goal has been learned, or has just failed.")
        names = [goal.name for goal in self._open_goals]
        answer = self._choose("choose", object_schema(goal=_one_of(names)), goals=names)
        return self._goals_by_name[answer["goal"]]

    def _ask_for_statement(self, purpose: str, goal: Goal, menu: Sequence[Goal], **variables: str) -> Statement:
        """Ask what `goal` needs, out of what the goals in `menu` yield, and what to walk toward."""
        options = _need_options(menu)
        needs_schema = {
            "type": "array",
            "items": _one_of(list(options) if options else [_NOTHING]),
            "maxItems": min(_MAX_NEEDS, len(menu)),
        }
        schema = object_schema(needs=needs_schema, walk_toward=_one_of(self._destinations))
        answer = self._choose(purpose, schema, goal=goal.name, **variables)

        chosen = [options[words] for words in answer["needs"]]
        return Statement(needs={need.thing: amount for need, amount in chosen}, walk_toward=answer["walk_toward"])

    def _needs_of(self, goal: Goal) -> list[GoalAmount]:
        if goal not in self._statements:  # it was learned from a file, so nobody has stated its needs yet
            learned_before = self._learned_goals[: self._learned_goals.index(goal)]
            self._statements[goal] = self._ask_for_statement("state", goal, learned_before)

        goals_by_thing = {other.thing: other for other in self._goals}
        return [GoalAmount(goals_by_thing[thing], amount) for thing, amount in self._statements[goal].needs.items()]

    def _unlearned_needs(self, goal: Goal) -> list[Goal]:
        return [need for need, _ in self._needs_of(goal) if need not in self._learned_goals]

    def _build_chain(self, goal: Goal) -> Chain:
        """Plan and render the module of a goal whose needs are all learned, and record its statement."""
        statement = self._statements[goal]
        destination = None if statement.walk_toward == _NOTHING else statement.walk_toward
        source = render_module(plan_tasks(goal, self._needs_of), destination, statement.words)
        chain = self._accept(source)
        self._record.statement = statement
        return chain


def _names_since_last_learned(records: Sequence[SkillRecord]) -> set[str | None]:
    """Return the names of the last skill that was learned and of all after it, or of all if none was learned."""
    names = set()
    for record in reversed(records):
        names.add(record.name)
        if record.status == "learned":
            break
    return names


@functools.cache
def goals_of(env_name: str) -> tuple[Goal, ...]:
    """Return the game's goals, sorted by name, since the game's own order would give the curriculum away."""
    inventory = [value.name for value in layout_of(env_name).values if value.group == "inventory"]
    goals = []
    for name in sorted(enum_names(game_constants(env_name).Achievement)):
        verb, _, thing = name.partition("_")
        material, _, tool = thing.partition("_")
        if verb == "collect" and thing in inventory:
            goals.append(Goal(name, thing, "item", value=thing))
        elif verb == "make" and thing in inventory:  # Classic counts each tool, as in `wood_sword`
            goals.append(Goal(name, thing, "tool", value=thing))
        elif verb == "make" and tool in inventory:  # the full game has levels, as in `sword`
            goals.append(Goal(name, thing, "tool", value=tool, level=_TOOL_LEVELS[material]))
        elif verb == "place" and thing in _PLACED_BLOCKS:
            goals.append(Goal(name, _PLACED_BLOCKS[thing], "block"))
    return tuple(goals)


def _need_options(menu: Sequence[Goal]) -> dict[str, GoalAmount]:
    """Return each need that may be stated, by its words, such as "2 wood" or "crafting_table"."""
    options = {}
    for goal in menu:
        if goal.kind == "item":
            for amount in range(1, MAX_HELD + 1):
                options[f"{amount} {goal.thing}"] = GoalAmount(goal, amount)
        else:
            options[goal.thing] = GoalAmount(goal, 1)
    return options


def _one_of(choices: Sequence[str]) -> JsonSchema:
    return {"type": "string", "enum": list(choices)}


def random_answer(schema: JsonSchema, generator: np.random.Generator) -> Any:
    """Draw an answer that fits one of the author's schemas. Each choice, and each list's length, is uniform."""
    if schema["type"] == "object":
        return {key: random_answer(part, generator) for key, part in schema["properties"].items()}
    if schema["type"] == "array":
        length = generator.integers(schema["maxItems"] + 1)
        return [random_answer(schema["items"], generator) for _ in range(length)]
    choices = schema["enum"]
    return choices[generator.integers(len(choices))]


def plan_tasks(goal: Goal, needs_of: NeedsOf) -> list[GoalAmount]:
    """Return the tasks that lead from a new game to `goal`, in order.

    Tools come first, each once. A block is placed anew just before each use, since gathering walks away from it.
    """
    order: list[Goal] = []
    _add_tools_for(goal, needs_of, order)
    _add_items_for(goal, needs_of, order)
    _add_with_its_blocks(goal, needs_of, order)
    return _merge_trips(order, needs_of)


def _add_tools_for(goal: Goal, needs_of: NeedsOf, order: list[Goal]) -> None:
    """Append the making of every tool that `goal` needs, however indirectly, unless `order` has it already."""
    for need, _ in needs_of(goal):
        _add_tools_for(need, needs_of, order)
        if need.kind == "tool" and need not in order:
            _add_items_for(need, needs_of, order)
            _add_with_its_blocks(need, needs_of, order)


def _add_items_for(goal: Goal, needs_of: NeedsOf, order: list[Goal]) -> None:
    """Append a trip for each item that `goal` uses up, or that its items and blocks do."""
    for need, _ in needs_of(goal):
        if need.kind != "tool":
            _add_items_for(need, needs_of, order)
        if need.kind == "item":
            _add_with_its_blocks(need, needs_of, order)


def _add_with_its_blocks(goal: Goal, needs_of: NeedsOf, order: list[Goal]) -> None:
    """Append the placing of each block that `goal` needs, and then `goal` itself."""
    for need, _ in needs_of(goal):
        if need.kind == "block":
            _add_with_its_blocks(need, needs_of, order)
    order.append(goal)


def _merge_trips(order: Sequence[Goal], needs_of: NeedsOf) -> list[GoalAmount]:
    """Give each goal its amount, and leave out a trip for an item if the trip before it can carry its load too."""
    tasks: list[GoalAmount] = []
    last_trips: dict[Goal, int] = {}  # for each item, where its latest trip is in `tasks`
    for position, goal in enumerate(order):
        if goal.kind != "item":
            tasks.append(GoalAmount(goal, 1))
            continue

        load = _used_before_next_trip(goal, order[position + 1 :], needs_of)
        last_trip = last_trips.get(goal)
        if last_trip is not None and tasks[last_trip].amount + load <= MAX_HELD:
            tasks[last_trip] = GoalAmount(goal, tasks[last_trip].amount + load)
        else:
            last_trips[goal] = len(tasks)
            tasks.append(GoalAmount(goal, load))

    return [GoalAmount(goal, min(max(amount, 1), MAX_HELD)) for goal, amount in tasks]


def _used_before_next_trip(item: Goal, later_goals: Sequence[Goal], needs_of: NeedsOf) -> int:
    used = 0
    for goal in later_goals:
        if goal == item:
            break
        used += dict(needs_of(goal)).get(item, 0)
    return used


def render_module(tasks: Sequence[GoalAmount], walk_toward: str | None, description: str) -> str:
    """Return the source of a skill module for a plan. Every word that is filled in comes from the menus."""
    template = JINJA.from_string((TEMPLATES / "module" / "skill.py.jinja").read_text("utf-8"))
    *earlier_tasks, (goal, _) = tasks
    return template.render(goal=goal, earlier=earlier_tasks, walk_toward=walk_toward, description=description) + "\n"
