"""The real games, end to end."""

import json
from pathlib import Path

import pytest

from pipeline import load_policy, open_trajectories
from tests.helpers import ONE_POLICY, build, run_json


def test_smoke_runs_every_asset_with_the_real_model(smoke_run):
    home, paths = smoke_run
    assert len({asset for asset, _ in paths}) == 15
    card = json.loads(Path(paths["awr_policy", "real/0"], "policy.json").read_text())
    assert (card["labeller"]["model"], card["label_width"]) == ("HuggingFaceTB/SmolLM2-135M-Instruct", 576)
    assert run_json("verify", "--home", home) == {"checked": len(paths), "damaged": [], "set_aside": []}


@pytest.mark.slow
def test_the_full_game_runs_to_a_report(tmp_path):
    overrides = ["env.name=Craftax-Symbolic-v1", "labeller.template=full", "ppo.resets=optimistic", *ONE_POLICY]
    built = build(tmp_path, *overrides, source="smoke")
    assert next(open_trajectories(built["trajectories[0]"].path).episodes()).observations.shape[1] == 8268
    real = built["report"].read_json("summary.json")["arms"]["real"]
    assert (len(real["achievements"]), real["score"]) == (67, None)
    assert real["percent_of_best"] == pytest.approx(100 * real["mean"] / 226)


@pytest.mark.slow
def test_with_craftaxs_encoder_the_store_and_the_policies_still_have_raw_observations(tmp_path):
    overrides = ["ppo.encoder=auto", "awr={encoder: auto, arms: [baseline, oracle]}", "evaluation.video=none"]
    built = build(tmp_path, *overrides, source="ppo-smoke")
    episode = next(open_trajectories(built["trajectories[0]"].path).episodes())
    assert episode.observations.shape[1] == 1345
    for name in ("ppo_policy", "awr_policy[oracle/0]"):
        policy = load_policy(built[name].path)
        assert policy.card.encoder == "craftax"
        assert policy.logits(episode.observations).shape == (len(episode.observations), 17)
    assert built["report"].read_json("summary.json")["arms"].keys() == {"baseline", "oracle"}


@pytest.mark.slow
@pytest.mark.long
def test_in_the_demo_ppo_and_baseline_awr_beat_random_with_intervals_apart(tmp_path):
    overrides = ["awr.arms=[baseline]", "evaluation.video=none"]
    summary = build(tmp_path, *overrides, assets=["report"], source="demo")["report"].read_json("summary.json")
    best_case_for_random = summary["references"]["random"]["interval"][1]
    assert summary["references"]["ppo"]["interval"][0] > best_case_for_random
    assert summary["arms"]["baseline"]["interval"][0] > best_case_for_random
