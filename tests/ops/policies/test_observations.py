"""A policy and its labeller, given what a Gymnasium game gives."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from ops.data.views import ShardView
from ops.envs.spaces import Flattener
from ops.llm.text.prompting import Past
from ops.policies.observations import ObservationReader
from pipeline import BadInput, load_labeller, load_policy
from tests import gym_toys
from tests.helpers import ONE_POLICY, ROOT, build

GYM_TOYS = ROOT / "tests" / "gym_toys.py"
PAIR = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2)])
SPACES = [
    spaces.Discrete(2),
    spaces.Discrete(4, start=-1),
    spaces.MultiDiscrete([2, 2]),
    spaces.MultiBinary((2, 2)),
    spaces.Box(-1, 1, (4,)),
    spaces.Box(-1, 1, (2, 2)),
    spaces.Box(0, 9, (4,), int),
    spaces.Box(0, 255, (8, 8, 3), np.uint8),
    spaces.Box(0, 255, (30, 28, 3), np.uint8),
    PAIR,
    spaces.Tuple([spaces.Box(-1, 1, ()), spaces.Box(-1, 1, ())]),
    spaces.Tuple([PAIR, spaces.Dict({"place": spaces.Box(-1, 1, (2,))})]),
    spaces.Dict({"mission": spaces.Text(9), "grid": spaces.MultiDiscrete([[2, 3], [4, 5]]), "pair": PAIR}),
]


def reader_of(space):
    flattener = Flattener(space)
    return ObservationReader(flattener.codec.size, flattener.codec.frame_shape, lambda: flattener.flatten_batch)


@pytest.mark.parametrize("space", SPACES, ids=lambda space: type(space).__name__)
@pytest.mark.parametrize("count", [1, 2, 4])  # as many as a tuple has parts, or a row has columns
def test_one_observation_or_a_batch_becomes_the_rows_of_training(space, count):
    space.seed(0)
    seen = [space.sample() for _ in range(count)]
    expected = np.stack([Flattener(space).flatten(observation) for observation in seen])
    from_vector_env = concatenate(space, seen, create_empty_array(space, count))
    for given, leading_shape in [(seen[0], ()), (from_vector_env, (count,)), (seen, (count,)), (expected, (count,))]:
        rows, found_shape = reader_of(space).read(given, "observations")
        assert found_shape == leading_shape
        np.testing.assert_array_equal(rows, expected[: len(rows)])


@pytest.mark.parametrize("space", [spaces.Discrete(4), spaces.MultiDiscrete([2, 2])])
def test_a_table_of_rows_may_hold_whole_numbers(space):
    table = np.array([[1, 0, 0, 1], [0, 1, 1, 0], [1, 0, 1, 0]], np.uint8)
    rows, leading_shape = reader_of(space).read(table, "observations")
    np.testing.assert_array_equal(rows, table)
    assert leading_shape == (3,)


def test_a_tuple_may_come_as_a_list_or_an_array():
    assert reader_of(PAIR).read([1, 0], "observations")[0].tolist() == [[0, 1, 1, 0]]
    assert reader_of(PAIR).read(np.array([[1, 0], [0, 0]]), "observations")[0].tolist() == [[0, 1, 1, 0], [1, 0, 1, 0]]


@pytest.mark.parametrize(
    ("space", "given", "words"),
    [
        (gym_toys.Signs.observation_space, {"sign": 1}, "its space has the keys sign, step"),
        (gym_toys.Signs.observation_space, ({"sign": 1, "step": [0]}, {}), "its space has the keys sign, step"),
        (gym_toys.Signs.observation_space, {"sign": [1, 2], "step": [[0]]}, r"different lengths, \[2, 1\]"),
        (spaces.Discrete(4), 4, "has the value 4, which is not in its space"),
        (spaces.Discrete(4), np.float32([0, 1, 0]), r"has the shape \(3,\)"),
        (spaces.Discrete(4), "left", "has numbers"),
        (spaces.Discrete(4), None, "has numbers"),
        (PAIR, (1, 0, 1), "a tuple of 2"),
        (SPACES[8], {"image": 1}, "dict is not an array of numbers"),
    ],
)
def test_what_the_game_could_not_have_given_is_refused(space, given, words):
    with pytest.raises(BadInput, match=words):
        reader_of(space).read(given, "observations")


@pytest.mark.slow
def test_a_game_with_choices_is_played_with_history_and_memory_and_rows_need_no_game(tmp_path):
    game = tmp_path / "game.py"
    game.write_text(GYM_TOYS.read_text())
    template = tmp_path / "t.jinja"
    template.write_text("{% for step in history %}{{ step.scene }} {% endfor %}{{ scene }}")
    settings = [f"env.name={game}:Doors", f"labeller={{template: '{template}', history: 2, every: 1}}", "ppo.memory=4"]
    built = build(tmp_path, *settings, *ONE_POLICY, "dataset.shards=1", until="awr_policy")
    stored = next(ShardView.of(built.values()).episodes())
    rows, actions, rewards = stored.episode.observations, stored.episode.actions, stored.episode.rewards
    doors = rows.argmax(axis=1).tolist()

    path = built["awr_policy[real/0]"].path
    policy, labeller = load_policy(path), load_labeller(path)
    pasts = [Past(doors[:step], actions[:step], rewards[:step]) for step in (0, 3)]
    assert labeller.prompt(doors[3], pasts[1]) == stored.prompts[3]
    pair = np.array([doors[0], doors[3]])  # which is as long as one row
    assert labeller.prompt(pair, pasts) == [stored.prompts[0], stored.prompts[3]]
    labels = labeller.label(pair, pasts)
    np.testing.assert_array_equal(labels, stored.hidden_states[[0, 3]])
    np.testing.assert_array_equal(policy.logits(pair, labels), policy.logits(rows[[0, 3]], labels))
    assert {0: "left", 1: "right"}[policy.actions(doors[0], labels[0])]  # as FrozenLake looks an action up
    with pytest.raises(BadInput, match="one Past for each"):
        labeller.label(pair, pasts[0])

    drawn = policy.actions([doors[0]] * 2000, [labels[0]] * 2000, generator=np.random.default_rng(0))
    assert drawn.mean() == pytest.approx(policy.probabilities(doors[0], labels[0])[1], abs=0.04)

    teacher = load_policy(built["ppo_policy"].path)
    acting, generator = teacher.start(), np.random.default_rng(0)
    played = [acting.actions(door, generator=generator) for door in doors[:-1]]
    assert played == teacher.actions(rows[:-1], generator=np.random.default_rng(0)).tolist()
    np.testing.assert_allclose(acting.logits(doors[-1])[0], teacher.logits(rows)[-1], atol=1e-6)

    game.write_text("")
    np.testing.assert_array_equal(load_policy(path).logits(rows[0], labels[0]), policy.logits(rows[0], labels[0]))
    with pytest.raises(BadInput, match=r"takes the game.*has been edited"):
        load_policy(path).logits(doors[0], labels[0])
