import base64
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from ops.data.viewer.sketch import sketch
from ops.data.viewer.viewer import choose_episodes
from ops.data.views import ShardView
from ops.envs.settings import CLASSIC, CLASSIC_PIXELS
from pipeline import open_trajectories
from resources.store.artifact import Artifact
from resources.store.observations import ObservationCodec
from resources.store.trajectories import Episode, TrajectoryWriter
from tests.helpers import TOY, build, seal
from tests.pipeline.browser import open_page
from tests.pipeline.commands.old_files import episodes_in, real_play, save
from tests.pipeline.phone import check_on_a_phone

HOSTILE = '</script><img src=x onerror="window.oops=1"><!--'


@pytest.mark.slow
def test_the_summary_counts_what_was_played(cli, tmp_path):
    play = real_play()
    cli("import", save(tmp_path / "old", play, range(12)), "--name=old", "--shard-steps=500")
    summary, episodes = cli("inspect", "old", "--json").json, episodes_in(play, range(12))
    finished = [play.reward[steps, env].sum() for env, steps in episodes if play.done[steps[-1], env]]
    assert (summary["steps"], summary["ends"]["terminated"]) == (play.done.size, len(finished))
    assert summary["finished_returns"]["mean"] == pytest.approx(np.mean(finished), abs=1e-6)
    assert summary["actions"]["noop"] == (play.action == 0).sum()
    assert Path(summary["page"]).is_file()
    assert cli("inspect", "old", f"--episodes=0-{len(episodes)}", "--json").json["error"]["field"] == "episodes"


def test_the_viewer_offers_whole_episodes_though_a_cut_one_has_the_lowest_return(toy_run):
    view = ShardView(Artifact.open(toy_run[1].path("trajectories", 0)))
    ends = view.index["end"].to_numpy()
    assert "cut" in ends[view.index["return"].to_numpy() == view.index["return"].min()]
    assert "cut" not in ends[choose_episodes([view], None)]


def shard_of(folder, *ends):
    """Write a shard whose episodes end so, each with a return of its own length."""
    folder.mkdir()
    writer = TrajectoryWriter(folder, "Made-up", ObservationCodec(1, 0), action_count=2)
    for length, end in enumerate(ends, start=1):
        steps = np.ones(length, np.float32)
        writer.add(Episode(np.zeros((length + 1, 1), np.float32), steps.astype(np.int32), steps, steps, end, None))
    writer.close()
    return ShardView(seal(folder, "imported"))


def test_unfinished_games_are_offered_beside_one_that_has_ended(tmp_path):
    recording = [shard_of(tmp_path / str(game), end) for game, end in enumerate(["cut", *["terminated"] * 5, "cut"])]
    assert choose_episodes(recording[:2], None) == [0, 1]
    assert {0, 6} <= set(choose_episodes(recording, None))
    assert choose_episodes([shard_of(tmp_path / "short", "cut", "terminated", "cut")], None) == [0, 1, 2]


def test_a_page_of_other_episodes_does_not_replace_the_last(cli, toy_home):
    pages = [cli("inspect", TOY, "--home", toy_home, f"--episodes={number}", "--json").json["page"] for number in "010"]
    assert pages[0] == pages[2] != pages[1]


@pytest.mark.slow
def test_a_sketch_shows_what_the_games_own_frame_shows():
    """The same play in both forms, by day, compared by each tile's mean colour."""
    sketches, frames = sketch(real_play().obs[30], CLASSIC), real_play(CLASSIC_PIXELS).obs[30, :, :49] * 255
    ours, theirs = (a.reshape(4, 7, n, 9, n, 3).mean(axis=(2, 4)) for a, n in ((sketches, 16), (frames, 7)))
    assert np.abs(ours - theirs).mean() < np.abs(ours - theirs[:, :, ::-1]).mean() / 2


@pytest.mark.slow
@pytest.mark.needs("chromium")
def test_the_viewer_steps_through_an_episode_with_its_frame_prompt_generation_and_numbers(cli, toy_home):
    generating = "labeller.generate_tokens=2"
    built = build(toy_home, generating, until="hidden_states")
    first, second = (open_trajectories(built[f"trajectories[{shard}]"].path) for shard in range(2))
    number, episode = max(enumerate(second.episodes(), start=len(first)), key=lambda pair: len(pair[1]))
    path = cli("inspect", TOY, "--home", toy_home, "--set", generating, f"--episodes=0,{number}", "--json").json["page"]
    with open_page() as page:
        page.goto(Path(path).as_uri())
        check_on_a_phone(page)
        page.select_option("#episode", index=1)
        page.click("#next")
        for _ in range(3):
            page.keyboard.press("ArrowRight")
        expect(page.locator("#position")).to_have_text(f"4 of 0 to {len(episode) - 1}")
        expect(page.locator("#action")).to_have_text(str(episode.actions[4]))
        expect(page.locator("#reward")).to_have_text(f"{episode.rewards[4]:.2f}")
        expect(page.locator("#to-go")).to_have_text(
            f"{sum(0.99**n * r for n, r in enumerate(episode.rewards[4:])):.2f}"
        )
        expect(page.locator("#prompt")).to_contain_text(f"Sign {episode.observations[3, :3].argmax()} at step 3.")
        expect(page.locator("#prompt-title")).to_have_text("Prompt, held from step 3")
        expect(page.locator("#about")).to_contain_text(f"Episode {number} is from trajectories[1].")
        expect(page.locator("#generated")).to_contain_text("<b>")
        page.wait_for_function("document.querySelector('#frame').naturalWidth == 9")
        frame = Image.open(io.BytesIO(base64.b64decode(page.locator("#frame").get_attribute("src").split(",")[1])))
        assert frame.getpixel((0, 0)) == (episode.observations[4, :3].argmax(), 4, 200)

        (toy_home / "other.html").write_text("Another page")
        page.goto((toy_home / "other.html").as_uri())
        for come_back in (page.go_back, page.reload):
            come_back()
            expect(page.locator("#episode option:checked")).to_contain_text(f"Episode {number}:")
            expect(page.locator("#about")).to_contain_text(f"Episode {number} is from")
            expect(page.locator("#position")).to_have_text(f"4 of 0 to {len(episode) - 1}")
            expect(page.locator("#step")).to_have_value("4")
        expect(page.locator("#shown")).to_contain_text(f"2 of the dataset's {len(first) + len(second)} episodes")
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        page.click("#play")
        expect(page.locator("#position")).to_have_text(f"{len(episode) - 1} of 0 to {len(episode) - 1}")


@pytest.mark.slow
@pytest.mark.needs("chromium")
def test_a_models_text_stays_text_and_the_page_asks_for_nothing(cli, tmp_path):
    texts = np.full(real_play().done.shape, HOSTILE)
    cli("import", save(tmp_path / "old", real_play(), [0], text_generated=texts, text_obs=texts), "--name=old")
    cli("inspect", "old", "--output=viewer.html")
    with open_page() as page:
        problems = []
        page.on("pageerror", problems.append)
        page.on("requestfailed", problems.append)
        page.goto((tmp_path / "viewer.html").as_uri())
        expect(page.locator("#generated")).to_have_text(HOSTILE)
        expect(page.locator("#prompt")).to_have_text(HOSTILE)
        assert (page.evaluate("window.oops"), page.locator("img").count(), problems) == (None, 1, [])


def test_labels_that_no_arm_reads_are_shown_if_they_were_built(cli, toy_home):
    unread = ("--set=awr.arms=[bc]", "--set=probes.enabled=false")
    assert cli("inspect", TOY, "--home", toy_home, *unread, "--json").json["labels"] > 0
