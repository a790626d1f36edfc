"""`craftline play` and `craftline record`."""

import json
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
import requests
from PIL import Image
from playwright.sync_api import expect

from ops.evaluation import video
from pipeline import load_policy, open_trajectories
from resources.store.tables import read_table
from tests.helpers import CRAFTLINE, build
from tests.pipeline.browser import open_page

NOTE = "Chop <b>trees</b> first: {{ wood }} is wanted"


def test_play_shows_evaluations_episode_with_the_critics_values(toy_home, cli, monkeypatch):
    built, drawn, write_gif = build(toy_home), [], video.write_gif
    monkeypatch.setattr(video, "write_gif", lambda *arguments: drawn.extend(arguments) or write_gif(*arguments))
    for source in ("ppo_policy", "evaluation[shuffled/1]", "awr_policy[real/0]", "evaluation[random/0]"):
        played = cli("play", built[source].path, "--world=2", "--json").json
        evaluation = built[f"evaluation[{built[source].manifest.partition or 'ppo/0'}]"]
        expected = read_table(evaluation, "episodes.parquet").row(2, named=True)
        assert (played["return"], played["length"]) == (expected["return"], expected["length"])
        with Image.open(played["path"]) as gif:
            assert gif.n_frames == played["length"] + 1

    _, _, stills, values, _ = drawn[:5]
    seen = [np.append(np.eye(3)[sign], step / 10) for sign, step, _ in (still.picture[0, 0] for still in stills)]
    np.testing.assert_allclose(values, load_policy(built["ppo_policy"].path).values(seen), atol=1e-6)
    assert cli("play", built["returns[0]"].path).status == 2
    assert cli("play", built["ppo_policy"].path, "-o", "film.mp4").status == 2


def test_the_report_shows_a_video(toy_home):
    page = build(toy_home, "evaluation.video=real/1")["report"].read_bytes("index.html").decode()
    assert page.index('<img id="video" src="data:image/gif;base64,R0lG') < page.index('<div class="verdict')


@contextmanager
def recorder(home):
    with subprocess.Popen(
        [CRAFTLINE, "record", "--name=mine", "--home", home, "--json"], stdout=subprocess.PIPE
    ) as process:
        try:
            yield process, json.loads(b"".join(process.stdout.readline() for _ in range(4)))["url"]
        finally:
            process.terminate()


def use_the_keyboard_and_change_marks(page, file):
    """Mark the fourth step, edit that mark and remove it, without taking a step."""
    page.locator("#note").fill("A slip")
    page.keyboard.press("Escape")
    for key in ("Tab", "Shift+Tab", "Tab"):
        page.keyboard.press(key)
    assert page.evaluate("document.activeElement.tagName") != "BODY"
    page.get_by_role("button", name="Mark").press("Space")
    notes = page.locator("#examples input")
    expect(notes).to_have_count(2)

    page.locator("#note").fill("Marked again")
    page.get_by_role("button", name="Mark").press("Enter")
    expect(notes.first).to_have_value("Marked again")
    notes.first.fill("")
    page.keyboard.type("was <i>sad</i>")  # whose letters are keys of the game
    page.keyboard.press("Enter")
    expect(page.locator("#message")).to_contain_text("note is saved")
    assert [json.loads(line)["reasoning"] for line in file.read_text().splitlines()] == [NOTE, "was <i>sad</i>"]

    page.reload()
    expect(notes.first).to_have_value("was <i>sad</i>")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.locator("h1").scroll_into_view_if_needed()
    expect(page.get_by_role("button", name="left")).to_be_in_viewport()
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Remove").first.click()
    expect(page.locator("#saved")).to_contain_text("Examples: 1")
    expect(notes).to_have_value(NOTE)
    expect(page.locator("#progress")).to_contain_text("Step 4: right")


@pytest.mark.slow
@pytest.mark.needs("chromium")
def test_a_scripted_game_survives_a_closed_tab_and_a_kill_and_its_example_is_in_the_next_prompt(tmp_path, cli):
    with recorder(tmp_path) as (process, url), open_page() as page:
        page.goto(url)
        expect(page.locator("#progress")).to_contain_text("Step 0")
        for key in ("ArrowLeft", "w", " ", "Enter"):
            page.keyboard.press(key)
        page.keyboard.type(NOTE)
        page.keyboard.press("Enter")
        expect(page.locator("#saved")).to_contain_text("Examples: 1")
        page.locator("#note").fill(NOTE)
        page.get_by_role("button", name="Mark").dblclick()
        expect(page.locator("#note")).to_have_value("")
        page.get_by_role("button", name="Mark").click()
        page.keyboard.press("d")
        expect(page.locator("#progress")).to_contain_text("Step 4: right")
        expect(page.locator("#saved")).to_contain_text("Examples: 1")
        use_the_keyboard_and_change_marks(page, tmp_path / "recordings/mine/examples.jsonl")
        scene = page.locator("#scene").text_content()
        page.close()

        assert requests.post(url[:-2] + "!/", json={"action": "do"}).status_code == 403
        assert requests.post(url, json={"action": "fly"}).status_code == 400
        assert "being recorded already" in cli("record", "--name=mine", "--home", tmp_path).err
        process.kill()

    with recorder(tmp_path) as (process, url):
        state = requests.post(url, json={"look": True}).json()
        assert (state["steps"], state["scene"]) == (4, scene)
        for request in ({"new_game": True}, {"action": "up"}, {"new_game": True}, {"action": "down"}):
            requests.post(url, json=request).raise_for_status()
    assert process.returncode == 0

    cloned = build(tmp_path, "dataset.imported=mine", "awr.arms=[bc]", source="ppo-smoke", until="awr_policy")
    games = [open_trajectories(cloned[f"trajectories[{game}]"].path).actions[:].tolist() for game in range(3)]
    assert games == [[1, 3, 5, 2], [3], [4]]
    assert cloned["awr_policy[bc/0]"].manifest.summary["training_steps"] >= 2

    assert cli("export", "mine", "--format=npz", "--output=old", "--home", tmp_path).status == 0
    assert cli("import", "old", "--name=again", "--num-envs=1", "--home", tmp_path, "--json").json["steps"] == 6

    short = ("player.examples=mine", "dataset={steps_per_shard: 1, num_envs: 1}")
    shard = build(tmp_path, *short, source="player-smoke", until="trajectories")["trajectories[0]"]
    [turn] = read_table(shard, "texts.parquet").to_dicts()
    assert f"Reasoning: {NOTE}\nAction: do" in turn["text_obs"]
    assert "sad" not in turn["text_obs"]
    assert "Possible now: noop, left, right, up, down, do.\n" in turn["text_obs"]
    assert turn["is_legal"]
