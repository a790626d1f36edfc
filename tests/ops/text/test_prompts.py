import polars as pl
import pytest

from ops.text.template import load_template, read_template
from pipeline import BadInput, open_trajectories
from tests.helpers import TOYS, build


def prompts_with(home, template):
    built = build(home, f"labeller.template={template}", until="prompts")
    return built, pl.read_parquet(built["prompts[0]"].path / "prompts.parquet")


def test_each_labelled_step_gets_the_prompt_of_its_own_observation(toy_home, tmp_path):
    (template := tmp_path / "mine.jinja").write_text("Rules. {{ scene }} Go!\n")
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
    assert template.render(["x"])[0].startswith(prefix)


def test_a_scene_stays_text():
    assert load_template("{{ scene }}", {}).render(["{{ 1 + 1 }} <b>"]) == ["{{ 1 + 1 }} <b>"]


@pytest.mark.parametrize(
    ("text", "words"), [("a\n{{ scene", "line 2"), ("{{ sceen }}", "uses sceen"), ("{scene}", "never uses the scene")]
)
def test_an_unusable_template_is_refused_when_read(tmp_path, text, words):
    (path := tmp_path / "bad.jinja").write_text(text)
    with pytest.raises(BadInput, match=words) as caught:
        read_template(str(path))
    assert caught.value.file == str(path)


def test_a_missing_attribute_is_an_error_not_a_blank():
    with pytest.raises(BadInput, match="helth"):
        load_template("{{ scene.helth }}", {}).render(["text"])
