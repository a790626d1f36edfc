import json

import jax
import numpy as np
import pytest
import yaml

from assets.pinning import Pinned
from ops.envs.craftax.instructions import STEPS_PER_TURN, TURNS
from ops.envs.craftax.wordings import SHIPPED_WORDINGS, read_wordings
from ops.envs.loading import load_environment
from ops.envs.settings import CLASSIC, OBSERVATION_SIZES
from pipeline import BadInput, load_experiment, load_policy, open_trajectories
from resources.store.tables import read_table
from tests.helpers import TOYS, build

SEEN = OBSERVATION_SIZES[CLASSIC]
TWO_GOALS = "collect_wood: {train: [Chop.], test: [Fell it.]}\nplace_table: {train: [A table.], test: [A desk.]}\n"


def game(*settings, preset="instructions"):
    return load_environment(Pinned(load_experiment(preset, settings), None).described_env, {})


def test_every_goal_has_eight_wordings_to_train_on_and_eight_others():
    wordings = read_wordings(SHIPPED_WORDINGS)
    assert len(wordings) >= 10
    assert {len(texts) for splits in wordings.values() for texts in splits.values()} == {8}


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["instructions", "instructions-full"])
def test_only_the_goal_that_was_asked_for_pays_and_an_unmet_one_runs_out(preset):
    env = game("env.goals=[place_table, place_stone]", preset=preset)
    step, keys = jax.jit(env.step), iter(jax.random.split(jax.random.key(0), 1000))
    names, reset = env.spec.names_of_actions, jax.jit(env.reset)
    paid = {}
    for _ in range(12):
        seen, state = reset(next(keys))
        for action in ("place_table", "place_stone"):
            outcome = step(next(keys), state, names.index(action))
            paid.setdefault((env.spec.achievements[seen[-3:-1].argmax()], action), []).append(float(outcome.reward))
    assert {pair: max(rewards) for pair, rewards in paid.items()} == {pair: pair[0] == pair[1] for pair in paid}
    assert len(paid) == 4

    ends = []
    for _ in range(TURNS * STEPS_PER_TURN):
        _, state, reward, terminated, _ = step(next(keys), state, names.index("noop"))
        ends.append(bool(terminated))
        assert reward == 0
    assert ends.index(True) == TURNS * STEPS_PER_TURN - 1


@pytest.mark.slow
def test_students_get_only_the_wording_and_are_judged_on_others(tmp_path):
    wordings = tmp_path / "mine.yaml"
    wordings.write_text(TWO_GOALS)
    built = build(
        tmp_path / "home",
        f"env.wordings={wordings}",
        "ppo={total_steps: 256, num_envs: 8, width: 8}",
        "dataset={shards: 1, steps_per_shard: 400, num_envs: 8}",
        f"labeller={{backend: '{TOYS}:HashLabeller', width: 6}}",
        "awr={arms: [baseline, real], steps: 5, width: 8, seeds: [0]}",
        "evaluation={episodes: 8, num_envs: 8, video: none}",  # fewer than the dataset's worlds would compile again
        source="instructions",
    )
    episodes = list(open_trajectories(built["trajectories[0]"].path).episodes())
    seen = np.concatenate([episode.observations[:-1] for episode in episodes])
    prompts = read_table(built["prompts[0]"], "prompts.parquet")["prompt"].to_list()
    assert prompts == [("Chop.", "A table.")[goal] for goal in seen[:, SEEN:-1].argmax(axis=1)]
    unseen = built["evaluation_condition[real/unseen/0]"].manifest.settings["condition"]["env"]
    held_out = game(f"env.wordings={wordings}", f"env.split={unseen['split']}")
    assert {scene.instruction for scene in held_out.describe(seen)} == {"Fell it.", "A desk."}
    assert json.loads(unseen["wordings"]) == yaml.safe_load(TWO_GOALS)

    swapped = np.concatenate([seen[:, :SEEN], seen[:, SEEN:-1][:, ::-1], 1 - seen[:, -1:]], axis=1)
    for name, sees_goal in (("ppo_policy", True), ("awr_policy[baseline/0]", False), ("awr_policy[real/0]", False)):
        policy, labels = load_policy(built[name].path), np.ones((len(seen), 6))
        assert np.array_equal(policy.logits(seen, labels), policy.logits(swapped, labels)) != sees_goal


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TWO_GOALS.replace("Fell it.", "chop"), "line 1: 'chop' is on line 1 too"),
        (TWO_GOALS.replace("Chop.", "Don't stop.").replace("A desk.", "Don’t  stop!"), "line 2: .* is on line 1 too"),
        (TWO_GOALS.replace("Chop.", "Caf\u00e9").replace("A desk.", "Cafe\u0301"), "line 2: .* is on line 1 too"),
        (TWO_GOALS.replace("A desk.", "Ｃｈ\u200bｏｐ"), "line 2: .* is on line 1 too"),
        (TWO_GOALS.replace("A desk.", "“A desk, please."), "line 2: the quote before .* is not closed"),
        (TWO_GOALS.replace(", test: [A desk.]", ""), "line 2: place_table has train. Give it train and test"),
        (TWO_GOALS.replace("[A desk.]", "[]"), "must be a list of one wording or more"),
        (TWO_GOALS.replace("A desk.", "Note: a desk"), "Put one that has a colon in quotes"),
        (TWO_GOALS.replace("place_table", "collect_wood"), "this key is repeated"),
        (TWO_GOALS.partition("\n")[0], "Give two or more"),
        ("", "write a goal such as collect_wood"),
    ],
)
def test_a_bad_file_of_wordings_is_refused_by_line(tmp_path, text, words):
    path = tmp_path / "mine.yaml"
    path.write_text(text)
    with pytest.raises(BadInput, match=words) as refusal:
        read_wordings(path)
    assert (refusal.value.file, refusal.value.field) == (str(path), "env.wordings")


@pytest.mark.parametrize(
    ("typed", "wordings"),
    [
        ("[“Next, a table, please.”]", ["Next, a table, please."]),
        ("[‘Don’t wait, build.’, “A bench.”, Plain.]", ["Don’t wait, build.", "A bench.", "Plain."]),
        ("\n    - “Next, a table.”\n    - “Bench” is a word for it.", ["Next, a table.", "“Bench” is a word for it."]),
        ('["“Quoted, on purpose.”"]', ["“Quoted, on purpose.”"]),
    ],
)
def test_a_word_processors_quotes_read_as_straight_ones(tmp_path, typed, wordings):
    text = f"{TWO_GOALS.splitlines()[0]}\nplace_table:\n  train: [A table.]\n  test: {typed}\n"
    path = tmp_path / "mine.yaml"
    path.write_text(text)
    assert read_wordings(path)["place_table"]["test"] == wordings


def test_a_conditions_test_wordings_may_not_be_those_of_training(tmp_path):
    trained = tmp_path / "trained.yaml"
    trained.write_text(TWO_GOALS)
    other = tmp_path / "other.yaml"
    other.write_text(TWO_GOALS.replace("Chop.", "Hew.").replace("A desk.", "CHOP!"))
    condition = f"evaluation.conditions={{unseen: {{env: {{wordings: '{other}', split: test}}}}}}"
    pinned = Pinned(load_experiment("instructions", [f"env.wordings={trained}", "env.goals=[]", condition]), None)
    with pytest.raises(BadInput, match="'CHOP!', in place_table's test, is one of the wordings that training uses"):
        pinned.condition("unseen", pinned.described_env, pinned.prompts)


def test_a_goal_that_the_game_lacks_is_refused_with_a_guess(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(TWO_GOALS.replace("place_table", "place_tabel"))
    with pytest.raises(BadInput, match="Did you mean place_table"):
        game(f"env.wordings={path}")
