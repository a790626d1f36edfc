import numpy as np
import pytest
import safetensors.numpy

from pipeline import BadInput, load_policy
from tests.helpers import MODEL, ONE_POLICY, TOYS, build

OBSERVATIONS, LABELS = np.random.default_rng(0).normal(size=(5, 4)), np.random.default_rng(1).normal(size=(5, 6))


@pytest.mark.slow
def test_only_arms_that_read_the_scene_win_where_only_its_words_tell_the_right_action(tmp_path):
    """The real model adds nothing to the words. Chance earns 3, and the best is 6."""
    built = build(
        tmp_path,
        f"env.name={TOYS}:Riddle",
        f"labeller={{backend: transformers, model: {MODEL}, width: null, layer: 4, every: 1}}",
        "dataset.steps_per_shard=1200",
        "returns.gamma=0",
        "awr.arms=[baseline, real, zero, shuffled, lexical]",
        "awr={steps: 200, batch_size: 64, beta: 0.2, learning_rate: 3e-3, seeds: [0, 1, 2]}",
        "evaluation={episodes: 64, num_envs: 64}",
    )
    summary = built["report"].read_json("summary.json")
    assert summary["verdict"] == "inconclusive"
    assert min(summary["arms"][arm]["mean"] for arm in ("real", "lexical")) > 5.5
    for control in ("baseline", "zero", "shuffled"):
        assert summary["arms"][control]["mean"] == pytest.approx(3, abs=0.5)
        assert summary["controls"][control]["answer"] == "yes"


@pytest.mark.parametrize("observations", [OBSERVATIONS, OBSERVATIONS * [0, 1, 0, 1]], ids=["dense", "sparse"])
def test_logits_match_a_plain_forward_pass_on_normalised_labels(toy_run, observations):
    path = toy_run[1].path("awr_policy", "real/0")
    weights = safetensors.numpy.load_file(path / "weights.safetensors")
    stats = safetensors.numpy.load_file(toy_run[1].path("hidden_stats") / "stats.safetensors")

    def layer(name, values):
        return values @ weights[f"actor.{name}.weight"].T + weights[f"actor.{name}.bias"]

    normalised = (LABELS - stats["mean"]) / stats["std"]
    features = np.tanh(np.hstack([layer("observation", observations), layer("label", normalised)]))
    expected = layer("output", np.tanh(layer("hidden.1", np.tanh(layer("hidden.0", features)))))
    np.testing.assert_allclose(load_policy(path).logits(observations, LABELS), expected, atol=1e-5)
    np.testing.assert_allclose(load_policy(path).logits(observations[0], LABELS[0]), expected[0], atol=1e-5)


def test_the_controls_have_the_real_arms_network(toy_home):
    built = build(toy_home)
    sizes = [built[f"awr_policy[{arm}/0]"].manifest.summary["parameters"] for arm in ("real", "zero", "shuffled")]
    assert len(set(sizes)) == 1
    assert built["awr_policy[real/0]"].manifest.digest != built["awr_policy[real/1]"].manifest.digest


@pytest.mark.parametrize("arm", ["baseline", "zero"])
def test_arms_without_labels_ignore_them(toy_run, arm):
    policy = load_policy(toy_run[1].path("awr_policy", f"{arm}/0"))
    np.testing.assert_array_equal(policy.logits(OBSERVATIONS), policy.logits(OBSERVATIONS, LABELS))


def test_bc_weighs_every_step_alike(toy_home):
    built = build(toy_home, "awr={arms: [baseline, bc], seeds: [0], beta: 0.1}", until="awr_policy")
    assert built["awr_policy[bc/0]"].manifest.summary["effective_sample_share"] == 1
    assert built["awr_policy[baseline/0]"].manifest.summary["effective_sample_share"] < 0.9


@pytest.mark.parametrize(
    ("observations", "labels", "words"),
    [
        (OBSERVATIONS, None, "Pass hidden_states"),
        (OBSERVATIONS[:, :3], LABELS, "rows of 4 values"),
        (OBSERVATIONS, LABELS[:, :2], "rows of 6 values"),
        (OBSERVATIONS, LABELS[:2], "one for each"),
        (OBSERVATIONS, LABELS * np.nan, "NaN"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(toy_run, observations, labels, words):
    with pytest.raises(BadInput, match=words):
        load_policy(toy_run[1].path("awr_policy", "real/0")).logits(observations, labels)


@pytest.mark.slow
def test_an_interrupted_run_ends_with_the_same_bytes(toy_home, tmp_path, interrupt):
    overrides = (*ONE_POLICY, "awr={steps: 60, buffer_steps: 100}")
    interrupt("training", 32)
    with pytest.raises(KeyboardInterrupt):
        build(toy_home, *overrides, "execution.checkpoint_seconds=0", until="awr_policy")
    resumed = build(toy_home, *overrides, until="awr_policy")["awr_policy[real/0]"].manifest

    assert resumed.summary["resumed_at_step"] == 32
    assert resumed.digest == build(tmp_path, *overrides, until="awr_policy")["awr_policy[real/0]"].manifest.digest
