"""`craftline steer`."""

import json
import subprocess

import pytest
import requests
from playwright.sync_api import expect

from tests.helpers import BUTTONS, CRAFTLINE, ONE_POLICY, build_buttons
from tests.pipeline.browser import open_page


@pytest.mark.slow
@pytest.mark.needs("chromium")
def test_the_policy_changes_course_when_a_person_types(tmp_path):
    build_buttons(tmp_path, *ONE_POLICY, until="awr_policy")
    command = [CRAFTLINE, "steer", BUTTONS, "--set=evaluation.guidance=3", "--home", tmp_path, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process, open_page() as page:
        try:
            url = json.loads(b"".join(process.stdout.readline() for _ in range(3)))["url"]
            page.goto(url)
            for instruction, colour in (("<b>teal</b>", "blue"), ("jade", "green")):
                page.locator("#instruction").fill(instruction)
                page.keyboard.press("Enter")
                page.get_by_role("button", name="New game").click()
                expect(page.locator("#log .asked")).to_have_text([instruction])
                expect(page.locator("#progress")).to_contain_text(f"Step 8: {colour}")
            page.close()

            assert requests.post(url, json={"step": True}).status_code == 400  # the game is over
            assert requests.post(url[:-2] + "!/", json={"look": True}).status_code == 403
            requests.post(url, json={"new_game": True})
            assert requests.post(url, json={"step": True}).json()["action"] == "green"
            requests.post(url, json={"instruction": "ruby"})
            assert requests.post(url, json={"step": True}).json()["events"] == ["press red"]
        finally:
            process.terminate()
    assert process.returncode == 0


def test_without_a_policy_that_hears_it_says_what_to_do(tmp_path, cli):
    assert "Run `craftline run" in cli("steer", BUTTONS, "--home", tmp_path).err
    built = build_buttons(tmp_path, *ONE_POLICY, "labeller.play_template=plain", until="awr_policy")
    assert "never uses `instruction`" in cli("steer", built["awr_policy[real/0]"].path).err
    assert "reads no words" in cli("steer", built["ppo_policy"].path).err
