from pathlib import Path

import numpy as np
import pytest

from ops.data.views import ShardView
from ops.envs.craftax.editing import edit_observation
from ops.envs.craftax.layout import layout_of
from ops.envs.settings import CLASSIC
from ops.llm.text.prompting import Past
from pipeline import BadInput, load_labeller, load_policy, open_trajectories
from tests.helpers import ONE_POLICY, build


def first_episode(built):
    view = ShardView.of(built[name] for name in ("trajectories[0]", "prompts[0]", "hidden_states[0]"))
    return max(view.episodes(), key=lambda stored: len(stored.episode))


@pytest.mark.slow
@pytest.mark.parametrize("reading", ["labeller.inputs=text", "labeller.history=2", "labeller.inputs=both"])
def test_a_checkpoints_labeller_gives_the_stored_prompt_and_label(tmp_path, reading):
    template = tmp_path / "t.jinja"
    template.write_text("{% for step in history %}{{ step.scene }} {% endfor %}{{ scene }}")
    built = build(tmp_path, *ONE_POLICY, reading, f"labeller.template={template}", until="awr_policy")
    stored, labeller = first_episode(built), load_labeller(built["awr_policy[real/0]"].path)
    episode = stored.episode
    seen, past = episode.observations[3], Past(episode.observations[:3], episode.actions[:3], episode.rewards[:3])
    frame = np.broadcast_to(np.uint8([seen[:3].argmax(), 3, 200]), (8, 9, 3))
    assert labeller.prompt(seen, past) == stored.prompts[3]
    assert np.array_equal(labeller.label(seen, past, frame), stored.hidden_states[3])


def test_a_labeller_that_has_drifted_or_is_absent_is_refused(toy_run, monkeypatch):
    _, result = toy_run
    with pytest.raises(BadInput, match="records no labeller"):
        load_labeller(result.path("awr_policy", "baseline/0"))
    monkeypatch.setenv("TOY_FAULT", "drift")
    with pytest.raises(BadInput, match="canary"):
        load_labeller(result.path("awr_policy", "real/0"))


def test_states_come_from_the_checkpoints_own_episodes_or_from_a_file(toy_run, toy_home, cli, tmp_path):
    path = toy_home / toy_run[1].path("awr_policy", "real/0").relative_to(toy_run[0])
    shards = [open_trajectories(toy_run[1].path("trajectories", shard)) for shard in (0, 1)]
    seen = next(shards[1].episodes()).observations[0]
    [state] = cli("examine", path, f"--episode={len(shards[0])}", "--steps=0", "--json").json["states"]
    label, policy = load_labeller(path).label(seen), load_policy(path)
    assert state["cases"]["as it is"]["value"] == policy.values(seen, label)
    assert list(state["cases"]["as it is"]["probabilities"].values()) == policy.probabilities(seen, label).tolist()

    np.save(tmp_path / "one.npy", seen)
    assert cli("examine", path, "one.npy", "--json").json["states"] == [state | {"state": "row 0"}]
    np.save(tmp_path / "wide.npy", np.ones((2, 5)))
    for arguments, words in [
        (["wide.npy"], "shape (2, 5)"),
        (["--episode=999"], "--episode"),
        (["--set=labeller.layer=1"], "fixed by the checkpoint"),
        (["--edit=a=1"], "Craftax"),
    ]:
        reply = cli("examine", path, *arguments)
        assert (reply.status, words in reply.err) == (2, True)


@pytest.mark.slow
def test_an_edit_is_shown_in_the_observation_in_the_prompt_and_in_both(smoke_run, cli):
    _, paths = smoke_run
    path, edits = paths["awr_policy", "real/0"], ["health=1", "zombie=left"]
    found = cli("examine", path, "--steps=2", *(f"--edit={edit}" for edit in edits), "-o", "page.html", "--json").json
    [state] = found["states"]
    assert "zombie" in state["edited_prompt"]
    assert "zombie" not in state["prompt"].partition("Health")[2].lower()

    before = next(open_trajectories(paths["trajectories", "0"]).episodes()).observations[2]
    after, labeller, policy = (
        edit_observation(before, edits, layout_of(CLASSIC)),
        load_labeller(path),
        load_policy(path),
    )
    inputs = {
        "as it is": (before, before),
        "observation": (after, before),
        "prompt": (before, after),
        "both": (after, after),
    }
    values = {case: float(policy.values(seen, labeller.label(read))) for case, (seen, read) in inputs.items()}
    assert {case: output["value"] for case, output in state["cases"].items()} == pytest.approx(values, abs=1e-6)
    assert len({round(value, 4) for value in values.values()}) == 4
    assert Path(found["page"]).read_text().count("data:image/webp") == 2
