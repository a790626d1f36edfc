"""Writing from menus: the planner, the author's questions, and the whole loop beside its random control."""

import json
import re
from collections import Counter
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from assets.registry import GRAPH, partitions_read
from ops.envs.craftax.layout import layout_of
from ops.envs.settings import CLASSIC, FULL
from ops.studies.skills.chain import chain_of
from ops.studies.skills.library import read_library, read_templates
from ops.studies.skills.record import SkillFailed, SkillRecord, Statement, SuccessTest
from ops.studies.skills.sandbox import find_faults
from ops.studies.skills.settings import Limits
from ops.studies.skills.structured_author import (
    MAX_HELD,
    StructuredAuthor,
    goals_of,
    plan_tasks,
    random_answer,
    render_module,
)
from ops.studies.skills.writer import render_prompt
from pipeline import load_experiment
from tests.chat import chat_endpoint
from tests.helpers import build

THINGS = {goal.thing: goal for goal in goals_of(CLASSIC)}
RECIPES = {
    "wood": {},
    "crafting_table": {"wood": 2},
    "wood_pickaxe": {"crafting_table": 1, "wood": 1},
    "stone": {"wood_pickaxe": 1},
    "stone_pickaxe": {"wood": 1, "stone": 1, "crafting_table": 1},
    "coal": {"wood_pickaxe": 1},
    "iron": {"stone_pickaxe": 1},
    "furnace": {"stone": 1},
    "iron_pickaxe": {"crafting_table": 1, "furnace": 1, "wood": 1, "stone": 1, "coal": 1, "iron": 1},
    "diamond": {"iron_pickaxe": 1},
}


def planned(thing, recipes=RECIPES):
    return plan_tasks(THINGS[thing], lambda goal: [(THINGS[need], n) for need, n in recipes[goal.thing].items()])


@pytest.mark.parametrize("wood_for_a_table", [2, 5])
@pytest.mark.parametrize("thing", RECIPES)
def test_a_plan_can_be_carried_out_by_the_recipes_and_leaves_nothing_over(thing, wood_for_a_table):
    recipes, held, beside = RECIPES | {"crafting_table": {"wood": wood_for_a_table}}, Counter(), set()
    steps = planned(thing, recipes)
    for goal, count in steps:
        for need, amount in recipes[goal.thing].items():
            assert need in beside if THINGS[need].kind == "block" else held[need] >= amount, (goal, need)
            if THINGS[need].kind == "item":
                held[need] -= amount
        if goal.kind == "item":
            held[goal.thing], beside = max(count, held[goal.thing]), set()
        elif goal.kind == "tool":
            held[goal.thing] += 1
        else:
            beside.add(goal.thing)
        assert max(held.values(), default=0) <= MAX_HELD
    assert steps[-1][0].thing == thing
    assert {name for name in +held if THINGS[name].kind == "item"} <= {thing}
    assert all(held[name] <= 1 for name in held if THINGS[name].kind == "tool")


def test_the_planners_stone_pickaxe_is_the_shipped_one():
    *_, (_, shipped) = read_library(["classic/make_stone_pickaxe"])
    assert [(goal.name, n) for goal, n in planned("stone_pickaxe")] == [task[:2] for task in shipped.tasks]


@pytest.mark.slow
@pytest.mark.parametrize("game", [CLASSIC, FULL])
def test_every_goals_module_passes_the_checks_that_free_code_must(game):
    layout, goals = layout_of(game), goals_of(game)
    modules = [(render_module([(goal, 1)], "tree" if n % 2 else None, "A goal."),) for n, goal in enumerate(goals)]
    assert find_faults(modules, layout, np.zeros((1, layout.size), np.float32), Limits()) == [None] * len(goals)


@pytest.mark.parametrize("game", [CLASSIC, FULL])
def test_the_manual_has_a_rule_for_every_goal_and_the_examples_name_nothing_of_the_game(game):
    templates, goals = read_templates(None, game, "structured"), goals_of(game)
    for goal in goals:
        asked = render_prompt(templates, "state", layout_of(game), [], {"goal": goal.name})
        assert goal.thing in asked.rpartition("Rule: ")[2]
    assert not {goal.thing for goal in goals} & set(re.findall(r"\w+", templates["examples.jinja"]))


def learned(thing, *, has_statement=True):
    statement = Statement(needs=RECIPES[thing], walk_toward="tree") if has_statement else None
    return SkillRecord(status="learned", name=THINGS[thing].name, defines=[THINGS[thing].name], statement=statement)


def author_with(earlier, *answers):
    """With what it asks, as (question, schema, about). Its modules come back as text."""
    asked, given = [], iter(answers)

    def choose(purpose, schema, **about):
        asked.append((purpose, schema, about))
        answer = next(given)
        jsonschema.validate(answer, schema)
        return answer

    return StructuredAuthor(choose, CLASSIC, earlier, SkillRecord(), str), asked


def needs(*things):
    return {"needs": list(things), "walk_toward": "nothing"}


def test_a_goal_with_an_unlearned_need_gives_way_to_that_need_and_cannot_be_needed_by_it():
    author, asked = author_with(
        [learned("wood")], {"goal": "make_wood_pickaxe"}, needs("1 wood", "crafting_table"), needs("2 wood")
    )
    assert 'Task("collect_wood", n=2),\n    Task("place_table", done' in author.write()
    assert "collect_wood" not in asked[0][2]["goals"]
    assert {"wood_pickaxe", "crafting_table"}.isdisjoint(asked[2][1]["properties"]["needs"]["items"]["enum"])


def test_a_skill_from_a_file_is_stated_when_a_plan_needs_it():
    earlier = [learned(thing, has_statement=False) for thing in ("wood", "crafting_table")]
    answers = ({"goal": "make_wood_sword"}, needs("1 wood", "crafting_table"), needs(), needs("2 wood"))
    assert 'Task("collect_wood", n=3),\n    Task("place_table"),' in author_with(earlier, *answers)[0].write()


def test_a_failed_goal_is_off_the_menu_until_something_else_is_learned():
    failed = SkillRecord(status="failed", name="place_table")
    author, asked = author_with([learned("wood"), failed], {"goal": "make_wood_sword"}, needs("crafting_table"))
    with pytest.raises(SkillFailed, match="needs crafting_table, which has just failed"):
        author.write()
    assert "place_table" not in asked[0][2]["goals"]
    assert "place_table" in author_with([failed, learned("wood")], {"goal": "place_table"}, needs())[0].write()


@pytest.mark.parametrize(("used_up", "is_asked"), [({"wood": 1}, False), ({"wood": 2}, True), (None, True)])
def test_a_statement_is_put_back_only_if_the_trial_did_not_bear_it_out(used_up, is_asked):
    author, _ = author_with([learned("wood")], {"goal": "place_table"}, needs("1 wood"), needs("2 wood"))
    chain = chain_of(render_module(planned("wood"), None, "Wood."), author.write())
    revised = author.revise(chain, SuccessTest(step=1, rates=[0.1], words="", used_up=used_up))
    assert "n=2" in revised if is_asked else revised is None


@pytest.mark.parametrize(("used_up", "keeps_the_table"), [({"wood": 1}, True), (None, False)])
def test_correcting_a_count_keeps_the_block_that_a_success_stood_beside(used_up, keeps_the_table):
    answers = ({"goal": "make_wood_sword"}, needs("4 wood", "crafting_table"), needs("1 wood"))
    author, _ = author_with([learned("wood"), learned("crafting_table")], *answers)
    known = [render_module(planned(thing), None, "Known.") for thing in ("wood", "crafting_table")]
    revised = author.revise(chain_of(*known, author.write()), SuccessTest(step=1, rates=[0], words="", used_up=used_up))
    assert ('Task("place_table")' in revised) == keeps_the_table
    assert ("n=3" in revised) == keeps_the_table


def test_random_choices_fit_the_models_menus_and_cover_them_evenly():
    author, asked = author_with([], {"goal": "collect_wood"}, needs())
    author.write()
    generator = np.random.default_rng(0)
    for _, schema, _ in asked:
        for _ in range(20):
            jsonschema.validate(random_answer(schema, generator), schema)
    counts = Counter(random_answer(asked[0][1], generator)["goal"] for _ in range(3000))
    assert len(counts) == len(THINGS) == 15
    assert max(counts.values()) < 1.5 * min(counts.values())


def test_the_random_control_builds_on_the_library_and_never_on_the_models_skills():
    experiment = load_experiment("skills-written", ["skills={modules: classic/place_table, proposals: 3}"])
    assert GRAPH["random_skill"].partitions(experiment) == ["2", "3", "4"]
    assert [partitions_read(edge, experiment, ["4"])["4"] for edge in GRAPH["random_skill"].inputs] == [
        ["0", "1"],
        ["2", "3"],
    ]


SMALL = (
    "skills={modules: classic/collect_wood, proposals: 1, trial_steps: 10240, episode_steps: 100}",
    "skills.writer.backend=openai",
    "evaluation={episodes: 128, max_steps: 100}",
)


@pytest.mark.slow
def test_a_wrong_count_is_corrected_from_what_the_trial_used_up_and_the_report_has_the_control(tmp_path):
    def answer(body):
        asked = body["messages"][0]["content"]
        if "goal" in body["response_format"]["json_schema"]["schema"]["properties"]:
            return json.dumps({"goal": "place_table"})
        used = re.search(r"that it takes are (\d wood)", asked)
        return json.dumps(needs() if asked.endswith("collect_wood") else needs(used[1] if used else "1 wood"))

    with chat_endpoint(answer) as server:
        built = build(tmp_path, *SMALL, f"execution.writer_url={server.url}", source="skills-written")
    record = SkillRecord.read(built["skill[1]"])
    assert (record.status, record.tasks) == ("learned", ["collect_wood ×2", "place_table"])
    assert (
        "held at least 2 wood. It used up 2 wood. Most failures stalled at place_table" in record.exchanges[-1].prompt
    )
    assert SkillRecord.read(built["random_skill[1]"]).exchanges == []
    summary = built["skills_report"].read_json("summary.json")
    assert summary["skills"][1]["achievement_rate"] > 0.7
    assert "Of 1 proposals each, the model got 1 learned, and random choices got" in summary["explanation"]
    assert 'id="random"' in Path(built["skills_report"].path, "index.html").read_text()


def test_an_endpoint_that_ignores_the_menus_fails_the_skill_with_the_fix(tmp_path):
    with chat_endpoint(lambda _: json.dumps({"goal": '"); import os'})) as server:
        settings = (*SMALL, "skills.modules=[]", f"execution.writer_url={server.url}")
        record = SkillRecord.read(build(tmp_path, *settings, assets=["skill"], source="skills-written")["skill[0]"])
    assert (record.status, record.validations) == ("failed", [])
    assert "was not from the menus" in record.reason
