from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from ops.data.views import ShardView
from ops.envs.craftax.editing import edit_observation
from ops.envs.craftax.layout import layout_of
from ops.envs.settings import CLASSIC
from ops.llm.text.prompting import Past
from pipeline import BadInput, load_labeller, load_policy, open_trajectories
from resources.store.artifact import Artifact
from resources.store.tensors import read_tensors
from tests.helpers import ONE_POLICY, build
from tests.pipeline.browser import open_page
from tests.pipeline.phone import check_on_a_phone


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


def test_shuffled_is_given_its_own_bank_of_labels_and_no_prompt(toy_run, toy_home, cli, labelled):
    path = toy_home / toy_run[1].path("awr_policy", "shuffled/0").relative_to(toy_run[0])
    found = cli("examine", path, "--steps=0", "--json").json
    [state] = found["states"]
    assert (state["prompt"], found["prompts_from"], labelled) == (None, None, [])

    seen = next(open_trajectories(toy_run[1].path("trajectories", 0)).episodes()).observations[0]
    bank = read_tensors(Artifact.open(path), "shuffle_bank.safetensors")["vectors"]
    assert found["shuffled_labels"] == len(bank)
    expected = np.mean([load_policy(path).probabilities(seen, label) for label in bank], axis=0)
    assert list(state["cases"]["as it is"]["probabilities"].values()) == pytest.approx(expected, abs=1e-6)


def test_the_states_are_summed_up_and_each_examination_keeps_its_page(toy_run, toy_home, cli):
    path = toy_home / toy_run[1].path("awr_policy", "baseline/0").relative_to(toy_run[0])
    episodes = list(open_trajectories(toy_run[1].path("trajectories", 0)).episodes())
    number = np.argmax([len(episode) for episode in episodes])
    examine = ("examine", path, f"--episode={number}")
    first, second = (cli(*examine, f"--steps={steps}", "--json").json for steps in ("0-1", "0"))
    assert "step 1" in Path(first["page"]).read_text()
    assert "step 1" not in Path(second["page"]).read_text()

    seen = episodes[number].observations[:2]
    policy, summary = load_policy(path), first["summary"]["as it is"]
    assert summary["value"] == pytest.approx(policy.values(seen).mean(), abs=1e-6)
    assert list(summary["probabilities"].values()) == pytest.approx(policy.probabilities(seen).mean(axis=0), abs=1e-6)
    assert "mean of 2" in cli(*examine, "--steps=0-1").out


@pytest.mark.needs("chromium")
def test_the_page_sums_up_what_an_edit_moves_and_shows_shuffled_no_prompt(smoke_run, cli, tmp_path):
    found = {}
    for arm in ("real", "shuffled"):
        arguments = ("--edit=health=1", "--edit=zombie=left", f"--output={arm}.html", "--json")
        found[arm] = cli("examine", smoke_run[1]["awr_policy", f"{arm}/0"], *arguments).json
    assert list(found["shuffled"]["summary"]) == ["as it is", "observation"]

    cases = [state["cases"] for state in found["real"]["states"]]
    moved = [case["prompt"]["moved"] for case in cases]
    assert len(set(moved)) > 1
    likeliest = [{name: np.argmax(list(case[name]["probabilities"].values())) for name in case} for case in cases]
    summary = found["real"]["summary"]
    assert (summary["prompt"]["moved"], summary["prompt"]["most_moved"]) == pytest.approx((np.mean(moved), max(moved)))
    assert summary["both"]["changed_choices"] == sum(state["both"] != state["as it is"] for state in likeliest)

    with open_page() as page:
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto((tmp_path / "real.html").as_uri())
        row = page.locator("#summary tr", has_text="probability moved").first
        expect(row.locator("td").nth(3)).to_have_text(f"{np.mean(moved):.1%}")
        check_on_a_phone(page)
        clipped = "[...document.querySelectorAll('td, th')].filter(cell => cell.scrollWidth > cell.clientWidth).length"
        assert page.evaluate(clipped) == 0

        page.goto((tmp_path / "shuffled.html").as_uri())
        expect(page.locator("body")).to_contain_text("never reads a prompt")
        expect(page.locator("pre")).to_have_count(0)
        expect(page.get_by_role("columnheader", name="prompt")).to_have_count(0)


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
