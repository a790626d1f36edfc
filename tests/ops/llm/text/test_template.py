"""A user's template, with the slips that people make."""

import pytest

from ops.llm.text.template import TemplateInput, load_template, read_template
from pipeline import BadInput
from resources import plugins

SCENES = [f"scene {number}" for number in range(40)]


@pytest.fixture
def function(tmp_path):
    def load(source):
        (tmp_path / "mine.py").write_text(f"import itertools, random, sys\n{source}\n")
        reference = f"{tmp_path}/mine.py:prompt"
        pinned = plugins.pin(reference, "labeller.template")
        return load_template(pinned, {pinned: reference})

    return load


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def prompt(scene): return random.choice('ab') + scene", "two prompts for one scene"),
        ("calls = itertools.count()\ndef prompt(scene): return f'{next(calls)} {scene}'", "'0 scene 0' and '40 scene"),
        ("def prompt(scene): return scene\nprompt.fixed_prefix = 'Rules.'", "doesn't start with its fixed_prefix"),
        ("def prompt(scene): return scene\nprompt.fixed_prefix = None", "fixed_prefix, if it has one, a string"),
        ("prompt = 'Look: {scene}'", "must be a function"),
        ("def prompt(scene): scene.upper()", r"mine.py:prompt\) gave no text for a scene, but None"),
        ("def prompt(scene): sys.exit('bad scene')", r"bad scene, in \S+mine.py, line 2"),
        ("def prompt(scene): return 1 / 0", r"division by zero, in \S+mine.py, line 2"),
        ("def prompt(scene): return scene if scene < 'scene 5' else next(iter([]))", "StopIteration"),
    ],
    ids=["random", "counter", "prefix", "prefix type", "string", "none", "exit", "error", "stop"],
)
def test_a_faulty_function_is_refused(function, source, words):
    with pytest.raises(BadInput, match=words):
        function(source).render([TemplateInput(scene) for scene in SCENES])


def test_a_function_may_change_what_it_is_given(function):
    template = function("def prompt(scene, history): return scene.pop('goal') + history.pop()")
    assert template.render([TemplateInput({"goal": "a"}, ["b"])]) == ["ab"]


@pytest.mark.parametrize(
    ("text", "scenes", "words"),
    [
        ("{{ ['a', 'b'] | random }} {{ scene }}", SCENES, "two prompts for one scene"),
        ("You see {{ scene }}", [object()], "two prompts for one scene.*object at 0x"),
        ("{{ scene.items }}", [{"items": "a key"}], r"items is a method.*\['items'\]"),
        ("Rules.\n{{ scene }}\n{{ scene.helth }}", SCENES, "helth.*line 3 of its file: {{ scene.helth }}"),
        ("{% include 'rules.jinja' %}{{ scene }}", SCENES, "by zero.*line 2 of rules.jinja"),
    ],
    ids=["random", "address", "method", "line", "included line"],
)
def test_a_faulty_file_is_refused(tmp_path, text, scenes, words):
    (tmp_path / "rules.jinja").write_text("Rules.\n{{ scene | length // 0 }}")
    (tmp_path / "mine.jinja").write_text(text)
    with pytest.raises(BadInput, match=words):
        load_template(read_template(str(tmp_path / "mine.jinja")), {}).render(
            [TemplateInput(scene) for scene in scenes]
        )


@pytest.mark.parametrize(
    ("text", "prefix"),
    [("A  {#- why -#}  B {{ scene }}", "AB "), ("A\n{%- if scene %}{{ scene }}{% endif %}", "A")],
)
def test_the_fixed_prefix_follows_jinjas_whitespace_control(text, prefix):
    template = load_template(text, {})
    assert template.fixed_prefix == prefix
    assert template.render([TemplateInput("x")]) == [prefix + "x"]
