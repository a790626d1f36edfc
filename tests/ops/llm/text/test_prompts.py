import dataclasses
import shutil

import jax
import numpy as np
import polars as pl
import pytest
import zarr
from craftax.craftax_classic import constants as classic_constants
from craftax.craftax_env import make_craftax_env_from_name

from ops.llm.text.frames import replay_frames
from ops.llm.text.template import TemplateInput, load_template, read_template
from pipeline import BadInput, CraftlineError, open_trajectories
from tests.helpers import TOYS, build, toy_environment


def prompts_with(home, template):
    built = build(home, f"labeller.template={template}", until="prompts")
    return built, pl.read_parquet(built["prompts[0]"].path / "prompts.parquet")


def test_each_labelled_step_gets_the_prompt_of_its_own_observation(toy_home, tmp_path):
    template = tmp_path / "mine.jinja"
    template.write_text("Rules. {{ scene }} Go!\n")
    built, table = prompts_with(toy_home, template)
    assert table.rows() == [
        (number, step, f"Rules. Sign {episode.observations[step, :3].argmax()} at step {step}. Go!")
        for number, episode in enumerate(open_trajectories(built["trajectories[0]"].path).episodes())
        for step in range(0, len(episode), 3)
    ]


def test_a_function_can_be_the_template(toy_home):
    assert prompts_with(toy_home, f"{TOYS}:shout")[1]["prompt"].str.starts_with("LOOK: SIGN").all()


@pytest.mark.parametrize(
    ("text", "prefix"),
    [("Rules.\n{{ scene }} Go", "Rules.\n"), ("{{ scene }} Go", ""), ("{# why #}A {# b #}C {{- scene }}", "A C")],
)
def test_the_fixed_prefix_is_what_precedes_the_scene(text, prefix):
    template = load_template(text, {})
    assert template.fixed_prefix == prefix
    assert template.render([TemplateInput("x")])[0].startswith(prefix)


def test_a_scene_stays_text():
    assert load_template("{{ scene }}", {}).render([TemplateInput("{{ 1 + 1 }} <b>")]) == ["{{ 1 + 1 }} <b>"]


@pytest.mark.parametrize(
    ("text", "words"), [("a\n{{ scene", "line 2"), ("{{ sceen }}", "uses sceen"), ("{scene}", "never uses the scene")]
)
def test_an_unusable_template_is_refused_when_read(tmp_path, text, words):
    path = tmp_path / "bad.jinja"
    path.write_text(text)
    with pytest.raises(BadInput, match=words) as caught:
        read_template(str(path))
    assert caught.value.file == str(path)


def test_a_missing_attribute_is_an_error_not_a_blank():
    with pytest.raises(BadInput, match="helth"):
        load_template("{{ scene.helth }}", {}).render([TemplateInput("text")])


def test_history_holds_the_episodes_own_last_steps(toy_home, tmp_path):
    template = tmp_path / "t.jinja"
    template.write_text(
        "{% for s in history %}{{ s.ago }} {{ s.scene }} {{ s.action }} {{ s.reward }}|{% endfor %}{{ scene }}"
    )
    built = build(toy_home, f"labeller.template={template}", "labeller.history=4", until="prompts")
    expected = []
    for episode in open_trajectories(built["trajectories[0]"].path).episodes():
        scenes = [f"Sign {row[:3].argmax()} at step {step}." for step, row in enumerate(episode.observations)]
        for step in range(0, len(episode), 3):
            earlier = [f"{step - t} {scenes[t]} {episode.actions[t]} {episode.rewards[t]}" for t in range(step)]
            expected.append("|".join([*earlier[-4:], scenes[step]]))
    assert pl.read_parquet(built["prompts[0]"].path / "prompts.parquet")["prompt"].to_list() == expected


def test_history_that_the_template_would_drop_is_refused(toy_home, tmp_path):
    template = tmp_path / "t.jinja"
    template.write_text("{{ scene }}")
    with pytest.raises(BadInput, match="never uses history"):
        build(toy_home, f"labeller.template={template}", "labeller.history=1")


def test_switching_to_images_keeps_the_dataset_and_gives_each_step_its_own_frame(toy_home):
    built = build(toy_home, "labeller.inputs=image", until="prompts")
    assert built.rebuilt == {"prompts[0]", "prompts[1]"}
    episodes = list(open_trajectories(built["trajectories[0]"].path).episodes())
    table = pl.read_parquet(built["prompts[0]"].path / "prompts.parquet")
    expected = [(episodes[e].observations[t, :3].argmax(), t) for e, t in table.select("episode", "step").rows()]
    np.testing.assert_array_equal(zarr.open_array(built["prompts[0]"].path / "frames.zarr")[:, 0, 0, :2], expected)
    assert not table["prompt"].str.contains("Sign").any()


def test_a_replay_that_strays_from_the_stored_episode_is_an_error(toy_run):
    episode = max(open_trajectories(toy_run[1].path("trajectories", 0)).episodes(), key=len)
    with pytest.raises(CraftlineError, match="differs from the stored one"):
        replay_frames(toy_environment("Signs", 12), [dataclasses.replace(episode, key=episode.key + 1)], 3, 8)


@pytest.mark.slow
def test_craftax_frames_are_those_of_its_pixels_environment(smoke_run, tmp_path, monkeypatch):
    home = shutil.copytree(smoke_run[0] / "store", tmp_path / "store").parent
    built = build(home, "labeller.inputs=both", "dataset.shards=1", until="prompts", source="smoke")
    frames = zarr.open_array(built["prompts[0]"].path / "frames.zarr")

    # Craftax's own loader, pointed away from its package, and without the two sizes that only slow it down.
    monkeypatch.setattr(classic_constants, "TEXTURE_CACHE_FILE", str(tmp_path / "textures.pbz2"))
    monkeypatch.setattr(classic_constants, "BLOCK_PIXEL_SIZE_IMG", 7)
    monkeypatch.setattr(classic_constants, "BLOCK_PIXEL_SIZE_HUMAN", 7)
    game = make_craftax_env_from_name("Craftax-Classic-Pixels-v1", auto_reset=False)
    episode = next(open_trajectories(built["trajectories[0]"].path).episodes())
    pixels, state = game.reset(jax.random.fold_in(episode.key, 0))
    for step, action in enumerate(episode.actions):
        if step % 20 == 0:
            np.testing.assert_allclose(frames[step // 20], pixels * 255, atol=0.51)
        pixels, state, *_ = game.step(jax.random.fold_in(episode.key, step + 1), state, action)
    assert len(episode) > 40


@pytest.mark.parametrize(
    ("main", "prefix"),
    [
        ('{% include "parts/rules.jinja" %} {{ scene }}', "Be "),
        ('{% import "macros.jinja" as m %}{{ m.rules() }} {{ scene }}', ""),
        ('{% extends "base.jinja" %}{% block seen %}{{ scene }}{% endblock %}', ""),
        ('{% include "whole.jinja" %}', "Be "),
    ],
)
def test_included_files_are_rendered_and_count(tmp_path, main, prefix):
    rules = '{% include "parts/rules.jinja" %}'
    files = {
        "main.jinja": main,
        "parts/rules.jinja": 'Be {# a note #}{% include "word.txt" %}.\n',
        "macros.jinja": "{% macro rules() %}" + rules + "{% endmacro %}",
        "base.jinja": rules + " {% block seen %}{% endblock %}",
        "whole.jinja": rules + " {{ scene }}",
    }
    (tmp_path / "parts").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    pinned = {}
    for word in ("brave", "calm"):
        (tmp_path / "word.txt").write_text(word)
        pinned[word] = read_template(str(tmp_path / "main.jinja"))
    shutil.rmtree(tmp_path)
    for word, text in pinned.items():
        template = load_template(text, {})
        assert (template.render([TemplateInput("x")]), template.fixed_prefix) == ([f"Be {word}. x"], prefix)


@pytest.mark.parametrize(("name", "words"), [('"absent.jinja"', "absent.jinja can't be read"), ("scene", "computed")])
def test_an_include_that_cannot_be_followed_is_refused_when_read(tmp_path, name, words):
    path = tmp_path / "main.jinja"
    path.write_text("{% include " + name + " %}{{ scene }}")
    with pytest.raises(BadInput, match=words):
        read_template(str(path))
