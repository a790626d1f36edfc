import pytest

from pipeline import BadInput, load_experiment, status
from tests.helpers import TOY

PIXELS = "env: {name: Craftax-Classic-Pixels-v1}"


@pytest.mark.parametrize(
    ("preset", "line", "field", "fix"),
    [
        ("smoke", PIXELS, "labeller.inputs", "to image"),
        ("player-smoke", PIXELS, "env.name", "Craftax-Classic-Symbolic-v1"),
        ("smoke", "dataset: {labelled: false}", "awr.arms", "needs labels"),
        ("ppo-smoke", "online: {arms: [shuffled]}", "online.arms", "needs labels"),
        ("ppo-smoke", "schedule: {sensor: true}", "dataset.labelled", "Turn it on"),
        ("smoke", "online: {arms: [bc]}", "online.arms", "baseline"),
        ("finetune-smoke", "online: {arms: [zero]}", "online.arms", "Add it to awr.arms"),
        ("online-smoke", "online: {total_steps: 1}", "online.total_steps", "online.num_envs"),
        ("rnn-smoke", "ppo: {minibatches: 32}", "ppo.minibatches", "must divide ppo.num_envs"),
        ("player-smoke", "player: {backend: openai}", "execution.player_url", "endpoint"),
        ("smoke", "player: {examples: mine}", "player.form", "harnessed"),
        ("player-smoke", "player: {examples: [gone.jsonl]}", "player.examples", "no file"),
        ("ppo-smoke", "evaluation: {video: real/0}", "evaluation.video", "baseline/0, ppo/0"),
    ],
)
def test_what_cannot_work_is_refused_as_the_file_loads(tmp_path, preset, line, field, fix):
    path = tmp_path / "study.yaml"
    path.write_text(f"extends: {preset}\n{line}\n")
    with pytest.raises(BadInput, match=f"line 2: .*{fix}") as refusal:
        load_experiment(path)
    assert refusal.value.field == field


@pytest.mark.parametrize("idle", ["ppo.bonus_weight=1", "player.history=9", "player.dtype=bfloat16"])
def test_a_setting_with_no_effect_rebuilds_nothing(tmp_path, idle):
    study = ["player={enabled: true, backend: openai}", "execution.player_url=http://127.0.0.1:1"]
    before = status(load_experiment(TOY, study), tmp_path).assets
    after = status(load_experiment(TOY, [*study, idle]), tmp_path).assets
    assert [state.fingerprint for state in before] == [state.fingerprint for state in after]
