import numpy as np
import polars as pl
import pytest

from ops.envs.craftax.layout import layout_of
from ops.envs.loading import load_environment
from ops.envs.settings import CLASSIC, EnvSettings
from ops.envs.worlds import JaxVectorEnv
from ops.randomness import key_for
from ops.studies.skills.chain import chain_of
from ops.studies.skills.trainer import ChainWorlds, curves_table

SAPLING_THEN_DIAMOND = """
def has_sapling(before, after): return after.sapling > 0
def has_diamond(before, after): return after.diamond > 0
TASKS = [Task("sapling", done=has_sapling, reward=has_sapling), Task("diamond", done=has_diamond, reward=has_diamond)]
"""
DO, WORLDS, LIMIT = 5, 64, 12


@pytest.mark.slow
@pytest.mark.parametrize("chance", [0, 0.75])
def test_an_episode_starts_anew_or_exactly_where_its_last_task_began(chance):
    env = load_environment(EnvSettings(name=CLASSIC), {})
    source = ChainWorlds(env, layout_of(CLASSIC), chain_of(SAPLING_THEN_DIAMOND), LIMIT, None, chance)
    worlds = source.start(JaxVectorEnv(env, [key_for("test", slot) for slot in range(WORLDS)]).batch)
    began, is_new, restored = {}, np.ones(WORLDS, bool), []
    for step in range(10 * LIMIT):
        before = np.asarray(worlds.observations[:, -1])
        output = source.advance(worlds, np.full(WORLDS, DO, np.int32), key_for("step", step))
        worlds, ended = output.worlds, np.asarray(output.terminated | output.truncated)
        seen, clocks, past = map(np.asarray, (worlds.observations, worlds.states.worlds.world.timestep, output.floors))
        np.testing.assert_array_equal(worlds.states.steps, clocks)
        np.testing.assert_array_equal(past[:, -1], is_new)
        assert not past[~is_new].any()
        for slot in range(WORLDS):
            if ended[slot] and seen[slot, -1]:
                np.testing.assert_array_equal(np.append(seen[slot], clocks[slot]), began[slot])
            elif seen[slot, -1] > before[slot]:
                began[slot] = np.append(seen[slot], clocks[slot])
        restored += list(seen[ended & (before > 0), -1])
        is_new = np.where(ended, seen[:, -1] == 0, is_new)
    assert len(restored) > 200
    assert np.mean(restored) == pytest.approx(chance, abs=0.06 if chance else 0)


def test_a_curve_counts_only_new_games():
    points = [{"reached_end_of_task_0": past, "reached_new_game": new} for past, new in ((0.2, 0.25), (0.0, 0.0))]
    assert curves_table(points).equals(pl.DataFrame({"past_task_0": [0.8, None]}))
