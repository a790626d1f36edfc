import numpy as np
import pytest

from assets.experiment.sweeps import variants_of
from assets.registry import GRAPH
from ops.policies.arms import ARMS
from ops.policies.card import PolicyCard
from pipeline import BadInput, load_experiment, load_policy
from resources.store.arrays import StoredArray
from resources.store.tensors import read_tensors
from tests.helpers import TOY, build
from tests.resources.models.tiny import tiny_model

SIX = ("baseline", "real", "zero", "shuffled", "lexical", "untrained")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    model = tiny_model(tmp_path_factory.mktemp("model"))
    settings = (
        f"labeller={{backend: transformers, model: {model}, width: null, layer: 2}}",
        "dataset.shards=1",
        "awr={arms: auto, seeds: [0]}",
        "online={arms: [lexical, untrained], total_steps: 16, num_envs: 2, rollout_steps: 8}",
    )
    home = tmp_path_factory.mktemp("home")
    return home, settings, build(home, *settings)


def test_the_default_is_every_arm_that_the_back_end_can_make():
    assert load_experiment("demo").awr.arms == load_experiment("online").online.arms == SIX
    assert load_experiment(TOY, ["awr.arms=[AUTO, bc, real]"]).awr.arms == (*SIX[:5], "bc")
    swept = load_experiment(
        "demo", ["labeller.layer=-1", "sweep={labeller.backend: [transformers, vllm, vllm_server]}"]
    )
    assert [variant.awr.arms for variant in variants_of(swept)] == [SIX, SIX, SIX[:5]]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["awr.arms=[untrained]"], "this back end can't make"),
        (["awr.arms=[lexicl]"], "Did you mean lexical"),
        (["awr.arms=[lexical]", "dataset.labelled=false"], "lexical, which needs labels"),
        (["labeller.random_weights=1"], "unless labeller.backend is transformers"),
        (["labeller={backend: lexical, generate_tokens: 4}"], "must be 0 with the lexical"),
        (["awr.beta=atuo"], "must be auto, or a finite number"),
    ],
)
def test_an_arm_that_cannot_have_its_input_is_refused(settings, words):
    with pytest.raises(BadInput, match=words):
        load_experiment(TOY, settings)


def test_on_slurm_the_controls_ask_for_the_hardware_of_their_like():
    jobs = "{hidden_states: {gpus: 2}, prompts: {gpus: 0}, hidden_stats: {gpus: 0}, lexical_stats: {gpus: 3}}"
    slurm = load_experiment("demo", [f"execution.slurm={{gpus: 1, jobs: {jobs}}}"]).execution.slurm
    assets = ("untrained_states", "untrained_stats", "lexical_states", "lexical_stats", "awr_policy")
    assert [int(slurm.for_job(asset, GRAPH[asset].runs_like).gpus) for asset in assets] == [2, 0, 0, 3, 1]


@pytest.mark.slow
def test_each_control_has_labels_statistics_and_lineage_of_its_own(study, cli):
    built = study[2]
    vectors = {}
    for arm in ("real", "lexical", "untrained"):
        labels, policy = ARMS[arm].labels, built[f"awr_policy[{arm}/0]"]
        vectors[arm] = StoredArray(built[f"{labels.states}[0]"], "vectors.zarr")[:]
        for asset in ["awr_policy"] if arm == "real" else ["awr_policy", "online_policy"]:
            mean = read_tensors(built[f"{asset}[{arm}/0]"], "weights.safetensors")["label_mean"]
            np.testing.assert_allclose(mean, vectors[arm].mean(axis=0), atol=1e-5)
        behind = {row["asset"] for row in cli("lineage", policy.path, "--json").json["artifacts"]}
        assert {asset for asset in behind if "_stat" in asset} == {labels.states, labels.stats}
        with pytest.raises(BadInput, match="Pass hidden_states"):
            load_policy(policy.path).logits(np.zeros((1, 4)))
    assert vectors["real"].shape == vectors["untrained"].shape == (len(vectors["lexical"]), 16)
    assert vectors["lexical"].shape[1] == 256
    assert not np.allclose(vectors["real"], vectors["untrained"], atol=1e-3)


def test_a_narrow_label_does_not_narrow_the_lexical_control_and_an_earlier_narrow_one_still_plays(
    cli, toy_home, monkeypatch
):
    def lexical_policy():
        built = build(toy_home, "labeller.width=3", "awr={arms: [lexical], seeds: [0]}", until="awr_policy")
        return built["awr_policy[lexical/0]"]

    assert PolicyCard.read(lexical_policy()).label_width == 256
    with monkeypatch.context() as as_released:
        as_released.setattr("ops.llm.labels.settings.LEAST_LEXICAL_WIDTH", 1)
        narrow = lexical_policy()
    assert PolicyCard.read(narrow).label_width == 3
    assert cli("evaluate", narrow.path, "--episodes=2").status == 0


def test_the_untrained_twin_differs_only_in_its_weights_which_follow_the_seed(study, tmp_path):
    _, settings, built = study
    real, twin = (built[f"{asset}[0]"].manifest for asset in ("hidden_states", "untrained_states"))
    twin_labeller = dict(twin.settings["labeller"])
    seed = twin_labeller.pop("random_weights")
    assert twin_labeller == real.settings["labeller"]
    again = build(tmp_path, *settings, f"labeller.random_weights={seed}", until="hidden_states")["hidden_states[0]"]
    assert again.manifest.digest == twin.digest
    other = build(tmp_path, *settings, "seed=1", until="untrained_states")["untrained_states[0]"]
    assert other.manifest.settings["labeller"]["random_weights"] != seed


@pytest.mark.parametrize("arm", ["lexical", "untrained"])
def test_a_controls_checkpoint_is_evaluated_alone_with_its_own_labeller(study, cli, arm):
    built = study[2]
    reply = cli("evaluate", built[f"awr_policy[{arm}/0]"].path, "--episodes=6", "--set=evaluation.num_envs=4", "--json")
    assert reply.json["path"] == str(built[f"evaluation[{arm}/0]"].path)


def test_a_dry_run_counts_the_untrained_models_labels_and_no_lexical_ones(study, cli):
    def needs(arms):
        settings = [f"--set={setting}" for setting in (*study[1], "online.arms=[]", f"awr.arms={arms}")]
        return cli("run", TOY, "--dry-run", "--json", *settings).json["needs"]

    one, six = needs("[real]"), needs("auto")
    assert (one["untrained_labels"], six["untrained_labels"], six["labels"]) == (0, one["labels"], 2 * one["labels"])
    assert six["evaluation_labels_at_most"] == 2 * one["evaluation_labels_at_most"]
