"""An encoder reaches every learner, and stays out of sight of the store and of `load_policy`'s callers."""

import shutil

import numpy as np
import pytest

from ops.policies.encoders import Encoder
from pipeline import BadInput, load_experiment, load_policy, open_trajectories
from tests.helpers import TOY, TOYS, build

UNLABELLED = ["dataset.labelled=false", "awr={arms: [baseline], seeds: [0], steps: 150, learning_rate: 1e-2}"]
LEARNING = [*UNLABELLED, "ppo={total_steps: 4096, learning_rate: 1e-2, gamma: 0.5}", "evaluation.episodes=32"]
SIGNS = np.hstack([np.eye(3), np.zeros((3, 1))])  # each asks for the action of its own number


def both(encoder):
    return [f"ppo.encoder={encoder}", f"awr.encoder={encoder}"]


def mean_return(built, player):
    return built[f"evaluation[{player}/0]"].manifest.summary["mean"]


def write_encoder(folder, expression):
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text(f"def encode(observations, xp):\n    return {expression}\n")
    return f"{folder / 'mine.py'}:encode"


@pytest.mark.slow
def test_ppo_awr_and_an_online_arm_solve_a_riddle_with_a_users_encoder_and_not_without(tmp_path):
    online = "online={arms: [baseline], total_steps: 2048, num_envs: 8, rollout_steps: 8, learning_rate: 1e-2}"
    settings = [*LEARNING, f"env.name={TOYS}:Riddle", online]
    encoded = build(tmp_path, *settings, *both(f"{TOYS}:door_features"), until="evaluation")
    plain = build(tmp_path, *settings, until="evaluation")
    for player in ("ppo", "baseline", "online_baseline"):
        assert mean_return(encoded, player) > 5.5
        assert mean_return(plain, player) < 4
    episode = next(open_trajectories(encoded["trajectories[0]"].path).episodes())
    assert episode.observations[:, 1].tolist() == pytest.approx([room / 6 for room in range(7)])


@pytest.mark.slow
def test_every_policy_acts_in_the_games_order_though_it_learned_in_the_encoders(tmp_path, monkeypatch):
    """This encoder shows nothing, and calls the paying action 0. So only its order of actions can solve `Signs`."""

    def nothing(observations, xp):
        return xp.ones((len(observations), 1))

    def paying_action_first(observations, xp):
        return (xp.arange(3) - observations[:, :3].argmax(axis=1)[:, None]) % 3

    encoder = Encoder(nothing, 4, "ppo.encoder", renumbering=paying_action_first)
    monkeypatch.setattr("ops.policies.card.load_encoder", lambda *_: encoder)
    online = "online={arms: [baseline], start: awr, total_steps: 64, num_envs: 8, rollout_steps: 8}"
    settings = [*LEARNING, *both(f"{TOYS}:door_features"), "awr.arms=[baseline, oracle]", "awr.critic=iql", online]
    built = build(tmp_path, *settings, assets=["awr_policy", "online_policy"])

    for name in ("ppo_policy", "awr_policy[baseline/0]", "awr_policy[oracle/0]", "online_policy[baseline/0]"):
        probabilities = load_policy(built[name].path).probabilities(SIGNS)
        assert probabilities.diagonal().min() > 0.9
        # In its own order, each sign looks the same to a policy, and so do the teacher's probabilities to `oracle`.
        assert probabilities.diagonal() == pytest.approx(probabilities[0, 0], abs=1e-6)


def test_a_policy_refuses_its_encoder_once_a_file_that_it_reads_has_changed(tmp_path):
    (scale := tmp_path / "scale.txt").write_text("2")
    encoder = write_encoder(
        tmp_path / "code", f"observations * float(__import__('pathlib').Path('{scale}').read_text())"
    )
    built = build(tmp_path / "home", *UNLABELLED, *both(encoder), until="awr_policy")
    scale.write_text("3")
    for name, field in (("ppo_policy", "ppo.encoder"), ("awr_policy[baseline/0]", "awr.encoder")):
        with pytest.raises(BadInput, match=f"{field} no longer gives the features"):
            load_policy(built[name].path)

    start = f"online={{arms: [baseline], start: '{built['awr_policy[baseline/0]'].path}'}}"
    with pytest.raises(BadInput, match=r"Set awr\.encoder to that function"):
        build(tmp_path / "home", *UNLABELLED, start)


def test_moving_an_encoder_rebuilds_nothing_and_editing_it_rebuilds_only_its_policies(tmp_path, cli):
    home = tmp_path / "home"
    first = build(home, *UNLABELLED, f"awr.encoder={write_encoder(tmp_path / 'old', '2 * observations')}")
    logits = load_policy(first["awr_policy[baseline/0]"].path).logits(SIGNS)
    assert logits.shape == (3, 3)

    shutil.rmtree(tmp_path / "old")
    moved = f"awr.encoder={write_encoder(tmp_path / 'new', '2 * observations')}"
    assert build(home, *UNLABELLED, moved).rebuilt == set()
    assert "evaluation[baseline/0]" in build(home, *UNLABELLED, moved, "evaluation.episodes=7").rebuilt
    (study := tmp_path / "new" / "study.yaml").write_text(f"extends: {TOY}\nawr: {{encoder: 'mine:encode'}}\n")
    reply = cli("evaluate", first["awr_policy[baseline/0]"].path, "--experiment", study, "--home", home)
    assert reply.status == 0, reply.err

    write_encoder(tmp_path / "new", "3 * observations")
    assert build(home, *UNLABELLED, moved).rebuilt == {"awr_policy[baseline/0]", "evaluation[baseline/0]", "report"}


@pytest.mark.parametrize(
    ("field", "expression", "problem"),
    [
        ("ppo.encoder", "observations - xp.arange(len(observations))[:, None]", "alone than in a batch"),
        ("ppo.encoder", "observations[:, 3:] - observations[:, 3:].mean()", "alone than in a batch"),  # 0 at each start
        ("awr.encoder", "observations / 0", "NaN or infinite"),
        ("awr.encoder", "observations.sum(axis=1)", "one row of features for each"),
        ("awr.encoder", "observations.tolist()", "returned list"),
        ("awr.encoder", "observations if observations.any() else -observations", "fails with jax.numpy"),
        ("ppo.encoder", "observations.at[:, 0].set(0)", "fails with numpy"),
        ("ppo.encoder", "observations + len(xp.__name__)", "other features with jax.numpy"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*encountered in divide")
def test_a_faulty_encoder_is_refused_before_any_training(cli, tmp_path, field, expression, problem):
    reply = cli("run", TOY, f"--set={field}={write_encoder(tmp_path / 'code', expression)}")
    assert reply.status == 2
    assert field in reply.err
    assert problem in reply.err
    assert "built" not in reply.err


@pytest.mark.filterwarnings("ignore:invalid value")
def test_features_that_turn_to_nan_later_stop_training_and_play(tmp_path):
    late = write_encoder(tmp_path / "late", "xp.sqrt(0.25 - observations[:, 3:])")  # from the fourth step on
    with pytest.raises(BadInput, match=r"awr\.encoder gives NaN"):
        build(tmp_path / "home", *UNLABELLED, f"awr.encoder={late}")

    rare = write_encoder(tmp_path / "rare", "xp.sqrt(observations)")
    built = build(tmp_path / "home", *UNLABELLED, f"awr.encoder={rare}", until="awr_policy")
    with pytest.raises(BadInput, match=r"awr\.encoder gives NaN"):
        load_policy(built["awr_policy[baseline/0]"].path).actions(-SIGNS)


@pytest.mark.parametrize(
    ("source", "override", "problem"),
    [
        (TOY, "ppo.encoder=craftax", "needs Craftax's symbolic state"),
        ("pixels-smoke", "awr.encoder=Craftax", "needs Craftax's symbolic state"),
        ("smoke", "awr.encoder=crafter", "must be none, craftax, auto, or a function"),
        ("smoke", "ppo.encoder=true", "must be none, craftax, auto, or a function"),
        ("preferences-demo", "ppo.encoder=auto", "has no ppo.encoder"),
    ],
)
def test_an_encoder_that_cannot_apply_is_refused(source, override, problem):
    with pytest.raises(BadInput, match=problem) as refusal:
        load_experiment(source, [override])
    assert refusal.value.field == override.partition("=")[0]


def test_in_another_game_auto_is_no_encoder_and_reuses_what_was_built_without_one(toy_home):
    assert build(toy_home, *both("auto")).rebuilt == set()
