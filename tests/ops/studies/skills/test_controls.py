import jax
import numpy as np
from scipy import stats

from assets.registry import GRAPH, partitions_read
from ops.envs.craftax.layout import layout_of
from ops.envs.settings import CLASSIC
from ops.policies.flax_network import ActorCritic, forward
from ops.randomness import key_for
from ops.studies.skills.chain import chain_of
from ops.studies.skills.experts import TaskConditioned, control_chain
from ops.studies.skills.library import read_library
from ops.studies.skills.progress import judge_current_task, meets_goal
from ops.studies.skills.report import compare_with_controls, comparison_in_words
from pipeline import load_experiment

LAYOUT = layout_of(CLASSIC)
STONE = chain_of(*(module.source for _, module in read_library(["classic/collect_stone"])))


def holding(**counts):
    values = [counts.get(value.name, 0) / value.scale for value in LAYOUT.values]
    return np.concatenate([np.zeros(LAYOUT.map_size), values], dtype=np.float32)


def test_one_control_is_paid_for_the_goal_alone_and_the_other_for_each_task_and_both_face_one_test():
    before, after = np.stack([holding(wood=1)] * 3), np.stack([holding(wood=2), holding(), holding(wood=1, stone=1)])
    for control, rewards in (("goal", [0, 0, 1]), ("tasks", [1, -1, 0])):
        chain = control_chain(control, STONE)
        at_first_task = jax.jit(jax.vmap(lambda *states, chain=chain: judge_current_task(chain, LAYOUT, 0, *states)))
        assert at_first_task(before, after).reward.tolist() == rewards
        assert meets_goal(chain, LAYOUT, before, after).tolist() == [False, False, True]


def test_a_control_is_one_experts_network_that_sees_its_task():
    expert = ActorCritic(action_count=3, width=8, depth=1)
    network = TaskConditioned(expert, 2)
    seen = np.array([[0.5, 0], [0.5, 1], [0.5, 2]], np.float32)
    shapes = jax.eval_shape(network.init, key_for("test"), seen)["params"]
    normal = np.random.default_rng(0).normal
    params = jax.tree.map(lambda leaf: normal(size=leaf.shape).astype(np.float32), shapes)
    alone = forward(expert, params["towers"], np.array([[0.5, 1, 0], [0.5, 0, 1], [0.5, 0, 1]], np.float32))
    np.testing.assert_array_equal(forward(network, params, seen).logits, alone.logits)


def played(goals):
    return {"episodes": [{"met_goal": bool(met)} for met in goals], "achievements": {}}


def test_a_skills_lead_is_paired_by_world_and_said_in_words():
    ours = np.arange(40) < 20
    for theirs, words in ((np.arange(40) < 14, "35%: the skill leads"), (np.arange(40) < 26, "65%: the skill trails")):
        row = compare_with_controls("dig", played(ours), {"goal": played(theirs), "tasks": played(theirs[::-1])})
        paired = stats.ttest_rel(ours.astype(int), theirs.astype(int)).confidence_interval()
        np.testing.assert_allclose(row["controls"]["goal"]["difference"]["interval"], paired)
        said = comparison_in_words([row | {"name": "dig", "steps_in_all": 9}, {"controls": {}}])
        assert f"PPO paid for the goal meets it in {words}" in said
        assert said.endswith("no measurable difference.")


def test_a_control_is_made_from_its_skill_and_those_before_it():
    experiment = load_experiment("skills-demo", ["skills.compared=2"])
    kind = GRAPH["skill_control"]
    assert kind.partitions(experiment) == ["goal/2", "tasks/2"]
    assert partitions_read(kind.inputs[0], experiment, ["goal/2"]) == {"goal/2": ["0", "1", "2"]}
    for compared, numbers in (("[9, 1, 4]", "14"), ("[]", "01234")):
        experiment = load_experiment("skills-demo", [f"skills={{controls: goal, compared: {compared}}}"])
        assert kind.partitions(experiment) == [f"goal/{number}" for number in numbers]
