import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.ppo.host_trainer import FrameTrainer
from ops.envs.make import make_vector_env
from ops.policies.frame_networks import FramePolicy
from ops.studies.clip import clip_policy
from ops.studies.clip.alignment import AlignmentLoss, AlignmentTargets, embed_states
from ops.studies.clip.clip_evaluation import short_hashes
from pipeline import BadInput, load_experiment, load_policy, status
from pipeline.commands.gc import collect_garbage
from resources.home.layout import Home
from resources.models.dual_encoder import DualEncoder
from resources.store.tables import read_table
from resources.store.tensors import read_tensors
from tests.helpers import MODEL, TOYS, build
from tests.ops.studies.clip.tiny import TINY, tiny_encoder

ARMS = ("lambda_0", "lambda_0.1", "permuted_0.1", "frozen_clip", "frozen_random", "ppg", "rainbow")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("clip"))


def study(home, *settings, until=None):
    return build(home, *TINY, *settings, until=until, source="clip-smoke")


@pytest.mark.slow
def test_every_arm_runs_to_a_report_and_each_description_is_embedded_once(cli, encoder, monkeypatch):
    texts, embed = [], DualEncoder.embed_texts
    monkeypatch.setattr(DualEncoder, "embed_texts", lambda self, batch: texts.extend(batch) or embed(self, batch))
    sighted = []
    monkeypatch.setattr(clip_policy, "embed_states", lambda seen, by: sighted.extend(seen) or embed_states(seen, by))
    settings = (*TINY, encoder, f"clip.arms=[{','.join(ARMS)}]")
    reply = cli("run", "clip-smoke", "--json", *(f"--set={setting}" for setting in settings))
    assert reply.status == 0, reply.err
    assert len(texts) == len(set(texts)) > 3
    report = Path(reply.json["report"])
    summary = json.loads((report / "summary.json").read_text())
    assert tuple(summary["arms"]) == ARMS
    assert summary["distinct_starts"] == 1  # this game has no other
    assert {row["overlap"]["starts"] for row in summary["arms"].values()} == {1}
    assert {"robustness", "learning", "probes", "similarity", "samples", "videos", "scope", "overlap"} <= set(
        re.findall(r'id="(\w+)"', (report / "index.html").read_text())
    )
    built = study(".craftline", *settings)
    aligned, control = (f"[{arm}/0]" for arm in ("lambda_0.1", "permuted_0.1"))
    replayed = [
        read_tensors(built[f"clip_evaluation{arm}"], "seen.safetensors")["targets"] for arm in (aligned, control)
    ]
    assert set(np.concatenate(replayed)) == set(short_hashes(seen.content for seen in sighted if not seen.is_held_out))
    weights = (built[f"clip_policy{arm}"].manifest.files["weights.safetensors"] for arm in (aligned, control))
    assert next(weights) != next(weights)  # they start alike, and only their targets differ
    policy, frames = load_policy(built["clip_policy[rainbow/0]"].path), np.full((5, 36, 36, 3), 51, np.uint8)
    np.testing.assert_allclose(policy.logits(frames), policy.logits(frames / 255), atol=1e-6)
    for arm, is_frozen in (("frozen_random", True), ("lambda_0", False)):
        early, late = (
            read_tensors(built[f"clip_policy[{arm}/0]"], f"{name}.safetensors") for name in ("snapshots/64", "weights")
        )
        assert np.array_equal(early["encoder/kernel_0"], late["encoder/kernel_0"]) == is_frozen
    other = status(load_experiment("clip-smoke", [*settings, "clip.loss=cosine"]), ".craftline").assets
    stale = [row.partition for row in other if row.asset == "clip_policy" and row.state != "fresh"]
    assert stale == ["lambda_0.1/0", "permuted_0.1/0"]


@pytest.mark.slow
def test_with_a_weight_of_zero_the_updates_are_plain_ppos():
    experiment = load_experiment("clip-smoke", TINY)
    targets = AlignmentTargets(np.eye(32, 8, dtype="f4"), np.arange(32), np.ones(32, bool))

    def trained(weight):
        worlds = HostEnvs(make_vector_env(experiment.env, {}, range(4), frame_size=36), 4)
        aligning = (
            {} if weight is None else {"auxiliary": AlignmentLoss(weight, "infonce"), "take_targets": lambda _: targets}
        )
        trainer = FrameTrainer(
            worlds, FramePolicy(7, (36, 36, 3), target_width=8 if aligning else 0), experiment.ppo, 0, **aligning
        )
        trainer.train_once()
        trainer.train_once()
        return np.concatenate(
            [
                leaf.ravel()
                for part in ("encoder", "actor", "critic")
                for leaf in jax.tree.leaves(trainer.train_state.params[part])
            ]
        )

    plain = trained(None)
    np.testing.assert_allclose(trained(0.0), plain, atol=1e-6)
    assert np.abs(trained(0.1) - plain).max() > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("arm", ["permuted_0.1", "ppg", "rainbow"])
def test_training_resumes_with_its_optimiser_after_a_stop_and_from_a_published_checkpoint(
    tmp_path, encoder, interrupt, arm
):
    settings = (encoder, f"clip.arms={arm}", "clip.training={kinds: noise, sticky: 0.25}")
    [whole] = study(tmp_path / "whole", *settings, until="clip_policy").values()
    interrupt("training", 2)
    with pytest.raises(KeyboardInterrupt):
        study(tmp_path / "stopped", *settings, until="clip_policy")
    [resumed] = study(tmp_path / "stopped", *settings, until="clip_policy").values()
    assert (resumed.manifest.summary["resumed_at_step"], resumed.manifest.digest) == (64, whole.manifest.digest)

    middle, final = (f"clip.resume={whole.path}/resume/{step}.safetensors" for step in (64, 128))
    [again] = study(tmp_path / "whole", *settings, middle, until="clip_policy").values()
    assert again.manifest.files["weights.safetensors"] == whole.manifest.files["weights.safetensors"]
    [longer] = study(tmp_path / "whole", *settings, final, "ppo.total_steps=160", until="clip_policy").values()
    assert (longer.manifest.summary["resumed_at_step"], longer.manifest.summary["steps"]) == (128, 160)
    assert whole.path not in [
        item.path
        for item in collect_garbage(Home.at(tmp_path / "whole"), [], forget=[], unregister=True, delete=False).garbage
    ]
    with pytest.raises(BadInput, match="training_seed changed"):
        study(tmp_path / "whole", *settings, middle, "clip.seeds=[1]")


@pytest.mark.slow
@pytest.mark.parametrize(
    "game",
    [
        pytest.param("StarpilotEasy-v0", marks=pytest.mark.needs("qt")),
        pytest.param("CoinrunEasy-v0", marks=pytest.mark.needs("qt")),
        "Breakout-v5",
        "Pong-v5",
        "Seaquest-v5",
    ],
)
def test_each_game_trains_and_evaluates(tmp_path, encoder, game):
    is_procgen = game.endswith("v0")
    built = study(
        tmp_path,
        encoder,
        f"env.name={game}",
        "clip.arms=lambda_0.1",
        f"clip.target={'image' if is_procgen else 'text'}",
    )
    arm = built["clip_report"].read_json("summary.json")["arms"]["lambda_0.1"]
    assert (arm["generalisation_gap"] is not None) == is_procgen
    assert not is_procgen or arm["overlap"]["starts"] == 0
    assert read_table(built["clip_policy[lambda_0.1/0]"], "curves.parquet")["auxiliary_loss"].max() > 0
    assert len(read_table(built["clip_evaluation[lambda_0.1/0]"], "episodes.parquet")) == 2 * (4 + is_procgen)


@pytest.mark.slow
@pytest.mark.parametrize("arm", ["lambda_0", "ppg", "rainbow"])
def test_each_learner_learns_to_read_a_frame_but_not_without_the_reward(tmp_path, arm):
    settings = (
        f"clip.arms={arm}",
        "ppo={total_steps: 1536, rollout_steps: 16, epochs: 3, gamma: 0.3, learning_rate: 3e-4, anneal: false}",
    )
    rainbow = "clip.rainbow={multi_step: 1, value_range: 2, replay_period: 2, capacity: 999, warm_up: 256, noise: 0.5}"
    signs, right = np.broadcast_to(np.eye(3)[:, None, None], (3, 36, 36, 3)), {}
    for game in ("ColourSigns", "UnpaidColourSigns"):
        on_game = (f"env.name={TOYS}:{game}", "execution.checkpoint_seconds=99")
        [checkpoint] = study(tmp_path, *settings, rainbow, *on_game, until="clip_policy").values()
        logits = load_policy(checkpoint.path).logits(signs)
        right[game] = np.diag(jax.nn.softmax(logits * (10 if arm == "rainbow" else 1))).mean()
    assert right["UnpaidColourSigns"] < 0.5 < 0.85 < right["ColourSigns"]


@pytest.mark.slow
def test_a_real_pretrained_encoder_puts_a_colour_nearest_to_its_name():
    encoder = DualEncoder("google/siglip-base-patch16-224", None, "cpu", "clip.encoder.model")
    frames = [np.full((40, 40, 3), colour, np.uint8) for colour in 255 * np.eye(3)]
    texts = encoder.embed_texts([f"a plain {name} image" for name in ("red", "green", "blue")])
    assert (encoder.embed_images(frames) @ texts.T).argmax(axis=1).tolist() == [0, 1, 2]


@pytest.mark.slow
def test_a_description_that_would_be_cut_is_refused_before_any_training(cli, tmp_path):
    short = tiny_encoder(tmp_path / "short", longest=8)
    reply = cli("run", "clip-smoke", *(f"--set={setting}" for setting in (*TINY, short)))
    assert (reply.status, "clip.encoder.model: it reads 8 tokens" in reply.err) == (2, True), reply.err
    assert not Path(".craftline/store").exists()
    encoder = DualEncoder(str(tmp_path / "short"), None, "cpu", "clip.encoder.model")
    assert np.ptp(encoder.embed_texts(["abcdef", "abcdeg"]), axis=0).max() > 1e-3  # a token each, and two more
    with pytest.raises(BadInput, match=r"a description has 9: .abcdefg.*set clip\.target to image"):
        encoder.embed_texts(["a", "abcdefg"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["env.name=StarpilotEasy-v0"], "no descriptions to align to"),
        (["clip.arms=[lambda_-1]"], "must be lambda_ with a weight"),
        (["clip.arms=[permuted_0]"], "permuted_ with a weight above 0"),
        (["env.name=Pong-v6", "clip.target=image", "clip.arms=lambda_0"], "The nearest are Pong-v5"),
        (["env.name=Pendulum-v1", "clip.target=image"], "continuous actions"),
        ([f"clip.encoder.model={MODEL}"], "doesn't embed both texts and images"),
        (["clip.encoder.model=./nowhere"], "clip.encoder.model"),
    ],
)
def test_bad_input_is_refused_before_any_training(cli, settings, message):
    reply = cli("run", "clip-smoke", *(f"--set={setting}" for setting in settings))
    assert (reply.status, message in reply.err) == (2, True), reply.err
    assert not Path(".craftline/store").exists()
