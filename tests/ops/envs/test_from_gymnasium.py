import re

import gymnasium
import numpy as np
import pytest
import yaml
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env, data_equivalence

from ops.data.views import ShardView
from ops.envs import loading
from ops.envs.descriptions import describe_minigrid_view
from ops.envs.gymnasium_env import gymnasium_factory
from ops.envs.settings import EnvSettings
from ops.envs.spaces import Flattener
from ops.envs.to_gymnasium import GymnasiumView
from ops.envs.worlds import JaxVectorEnv
from ops.policies.card import CURVES
from ops.randomness import key_for
from pipeline import load_labeller, load_policy
from resources.store.artifact import Artifact
from resources.store.tables import read_table
from resources.store.tensors import WEIGHTS
from resources.store.trajectories import Trajectories
from tests.helpers import ROOT, TOY, build

GYM_TOYS = ROOT / "tests" / "gym_toys.py"
SIGNS = [f"env.name={GYM_TOYS}:Signs", "labeller.template=plain"]


@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1", "BabyAI-GoToLocal-v0", "MiniGrid-DoorKey-5x5-v0"])
def test_each_world_plays_as_gymnasiums_own_does(name):
    env = loading.load_environment(EnvSettings(name=name, time_limit=20), {})
    worlds = JaxVectorEnv(env, [key_for("world", number) for number in (0, 1, 0)])
    actions = np.random.default_rng(0).integers(env.spec.action_count, size=(20, 3))
    first, steps = worlds.observations, [worlds.step(row) for row in actions]
    for slot, seed in enumerate(np.asarray(worlds.batch.states.world.seed).tolist()):
        plain = gymnasium_factory(name, 20)()
        flattener = Flattener(plain.observation_space)
        assert np.array_equal(first[slot], flattener.flatten(plain.reset(seed=seed)[0]))
        for action, ours in zip(actions[:, slot], steps, strict=True):
            seen, reward, terminated, truncated, _ = plain.step(action)
            assert np.array_equal(ours.observations[slot], flattener.flatten(seen))
            assert [part[slot] for part in ours[1:]] == [np.float32(reward), terminated, truncated and not terminated]
            if terminated or truncated:
                break


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (30, 28, 3), np.uint8),
        spaces.Tuple([spaces.Discrete(3, start=2), spaces.Box(-1, 1, (2, 2)), spaces.MultiBinary(3)]),
        spaces.Dict({"text": spaces.Text(60, charset="ab é"), "grid": spaces.MultiDiscrete([[2, 3], [4, 5]])}),
    ],
)
def test_an_observation_comes_back_from_its_row(space):
    space.seed(0)
    flattener = Flattener(space)
    for observation in (space.sample() for _ in range(20)):
        [row] = flattener.codec.unpack(flattener.codec.pack(flattener.flatten(observation)[None]))
        assert data_equivalence(flattener.unflatten(row), observation)


def test_minigrids_scene_has_the_mission_and_what_is_in_view():
    from minigrid.core.world_object import Ball, Door, Key

    name = "MiniGrid-Empty-8x8-v0"
    game = gymnasium_factory(name, None)().unwrapped
    game.reset(seed=0)  # at (1, 1), facing right
    game.grid.set(3, 2, Ball("red"))
    game.grid.set(2, 4, Door("blue", is_locked=True))
    game.carrying = Key("yellow")
    row = Flattener(game.observation_space).flatten(game.gen_obs())
    assert loading.load_environment(EnvSettings(name=name), {}).describe(row[None]) == [
        "Mission: get to the green goal square\nCarrying: yellow key\n"
        "In view: red ball 2 ahead and 1 right; locked blue door 1 ahead and 3 right; wall 6 ahead"
    ]


@pytest.mark.parametrize(
    ("heading", "place"),
    list(enumerate(["2 ahead and 1 right", "1 ahead and 2 left", "2 behind and 1 left", "1 behind and 2 right"])),
)
def test_a_whole_minigrid_map_is_described_from_the_agent(heading, place):
    from minigrid.core.world_object import Ball
    from minigrid.wrappers import FullyObsWrapper

    env = FullyObsWrapper(gymnasium_factory("MiniGrid-Empty-8x8-v0", None)())
    env.reset(seed=0)
    env.unwrapped.grid.set(3, 2, Ball("red"))
    env.unwrapped.agent_dir = heading
    flattener = Flattener(env.observation_space)
    seen = flattener.unflatten(flattener.flatten(env.observation(env.unwrapped.gen_obs())))
    assert f"In view: red ball {place}; green goal" in describe_minigrid_view(seen)


@pytest.mark.slow
def test_ppo_learns_a_gymnasium_game_and_resumes_it_exactly(tmp_path, interrupt):
    settings = [*SIGNS, "ppo={total_steps: 3072, learning_rate: 1e-2, gamma: 0}", "execution.checkpoint_seconds=0"]
    whole = build(tmp_path / "whole", *settings, until="ppo_policy")["ppo_policy"]
    first, *_, last = read_table(whole, CURVES)["episode_return"]
    assert first < 2.5 < 4.5 < last
    interrupt("training", 44)
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path / "resumed", *settings, until="ppo_policy")
    loading._make_environment.cache_clear()  # as in a new process, which has none of the worlds
    resumed = build(tmp_path / "resumed", *settings, until="ppo_policy")["ppo_policy"]
    assert resumed.manifest.summary["resumed_at_step"] == 44 * 64
    assert resumed.read_bytes(WEIGHTS) == whole.read_bytes(WEIGHTS)


@pytest.mark.slow
def test_a_users_describe_makes_the_prompts_and_rebuilds_only_what_reads_them(tmp_path):
    settings = [*SIGNS, "awr={arms: [baseline, real], seeds: [0]}", "dataset.shards=1", "probes.enabled=false"]
    by_game = build(tmp_path, *settings, until="evaluation")
    by_setting = build(tmp_path, *settings, f"env.describe={GYM_TOYS}:shouted", until="evaluation")
    assert set(Trajectories(by_game["trajectories[0]"]).index["end"]) == {"truncated", "cut"}
    for built, start in ((by_game, "The sign says "), (by_setting, "SIGN ")):
        assert read_table(built["prompts[0]"], "prompts.parquet")["prompt"].str.starts_with(start).all()
    labels = {"prompts[0]", "hidden_states[0]", "hidden_stats"}
    assert by_setting.rebuilt == labels | {"awr_policy[real/0]", "evaluation[real/0]"}


@pytest.mark.slow
def test_babyai_goes_to_a_report_with_frames_a_video_and_online_play_and_is_played_as_the_manual_says(cli, tmp_path):
    game = {"env": {"name": "BabyAI-GoToObj-v0", "time_limit": 8}, "dataset": {"shards": 1}}
    study = {"extends": str(TOY), **game, "awr": {"arms": ["real"], "seeds": [0]}, "probes": {"enabled": False}}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    settings = ["labeller.inputs=both", "evaluation.video=real/0", "probes.enabled=true"]
    settings += ["online={arms: [real], total_steps: 64, num_envs: 4, rollout_steps: 8}"]
    reply = cli("run", "study.yaml", *(f"--set={setting}" for setting in settings), "--json")
    assert reply.status == 0, reply.err
    built = {row["asset"]: Artifact.open(row["path"]) for row in reply.json["assets"]}
    assert read_table(built["prompts"], "prompts.parquet")["prompt"].str.starts_with("Mission: go to the ").all()

    # Gymnasium's own observations and drawings get the labels of training.
    stored = next(ShardView.of(built.values()).episodes())
    labeller, policy = load_labeller(built["awr_policy"].path), load_policy(built["awr_policy"].path)
    worlds = JaxVectorEnv(loading.load_environment(EnvSettings(**game["env"]), {}), [stored.episode.key])
    envs = gymnasium.vector.SyncVectorEnv([gymnasium_factory("BabyAI-GoToObj-v0", None)] * 2)
    seen, _ = envs.reset(seed=[int(worlds.batch.states.world.seed[0]), 1])
    labels = labeller.label(seen, frame=envs.render())
    np.testing.assert_array_equal(labels[0], stored.hidden_states[0])
    expected = policy.logits(stored.episode.observations[0], labels[0])
    np.testing.assert_allclose(policy.logits(seen, labels)[0], expected, atol=1e-6)
    assert policy.actions(seen, labels) in envs.action_space

    page = (ROOT / "docs/how-to/games.md").read_text()
    loading_example, roll_out, *_ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(loading_example + roll_out, names)
    assert len(roll_out.splitlines()) == 5
    assert names["action"] in names["env"].action_space
    assert names["env"].unwrapped.step_count > 0


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Pendulum-v1", "needs Discrete ones"),
        ("FromANotebook-v0", "register it in a file"),
        ("CartPol-v1", "Did you mean: `CartPole`"),
        (f"{GYM_TOYS}:UnseededSigns", "one seed gave two different episodes"),
        (f"{GYM_TOYS}:Signs", "gives Craftax's rules"),
    ],
)
def test_a_game_that_cannot_be_used_is_refused_before_any_work(cli, tmp_path, name, cause):
    reply = cli("run", TOY, f"--set=env.name={name}", "--home", tmp_path)
    assert (reply.status, cause in reply.err) == (2, True), reply.err
    assert not list(tmp_path.glob("store/*/*"))


def test_a_jax_game_passes_gymnasiums_own_checks():
    check_env(gymnasium.make(gymnasium.envs.registration.EnvSpec("Own-v0", GymnasiumView), name="Forage-v1").unwrapped)
