"""A stored step's template gets the steps that followed, and a policy in play never does."""

import json
from collections import Counter

import pytest

from assets.planner.plan import make_plan
from pipeline import BadInput, load_experiment, load_labeller, open_trajectories
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from resources.store.tables import read_table
from tests.buttons import COLOURS
from tests.helpers import BUTTONS, ONE_POLICY, build_buttons

SMALL = (*ONE_POLICY, "dataset={shards: 1, steps_per_shard: 122}", "awr.steps=2", "steering.behaviours=")
EVERYTHING = """[{% for step in future %}[{{ step.ahead }}, "{{ step.previous_scene }}", "{{ step.action }}",
{{ step.reward }}, {{ step.events | tojson }}, "{{ step.scene }}"], {% endfor %}{{ future.end | tojson }}]"""


def written(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    return tmp_path / name


def scene_of(observation):
    return f"Room {round(observation[0] * 1e6)} at step {round(observation[1] * 8)}."


def test_the_future_is_the_next_steps_of_the_same_episode(tmp_path):
    template = written(tmp_path, "all.jinja", EVERYTHING)
    built = build_buttons(tmp_path, *SMALL, f"labeller={{template: {template}, future: 3, every: 2}}", until="prompts")

    expected = []
    for episode in open_trajectories(built["trajectories[0]"].path).episodes():
        for start in range(0, len(episode), 2):
            future = []
            for step in range(start, min(start + 3, len(episode))):
                action = COLOURS[episode.actions[step]]
                before, after = map(scene_of, episode.observations[step : step + 2])
                events = ["press red"] if action == "red" else []
                future.append([step - start + 1, before, action, float(episode.rewards[step]), events, after])
            expected.append([*future, episode.end if start + 3 >= len(episode) else None])

    assert [json.loads(prompt) for prompt in read_table(built["prompts[0]"], "prompts.parquet")["prompt"]] == expected
    assert {future[-1] for future in expected} == {None, "terminated", "cut"}


def test_a_caption_asks_for_the_next_behaviour_in_a_training_wording(tmp_path):
    green = f"{{measure: '{BUTTONS.with_suffix('.py')}:pressed_green', train: [Green.]}}"
    behaviours = written(tmp_path, "two.yaml", f"press_red: {{train: [Red., Crimson.]}}\ngreen: {green}")
    built = build_buttons(
        tmp_path, f"labeller={{captions: {behaviours}, future: 2}}", "steering.behaviours=", until="prompts"
    )
    prompts = read_table(built["prompts[0]"], "prompts.parquet")["prompt"].to_list()

    allowed = []
    for episode in open_trajectories(built["trajectories[0]"].path).episodes():
        for step in range(len(episode)):
            first = next((action for action in episode.actions[step : step + 2] if action != 2), 2)
            allowed.append([{"Red.", "Crimson."}, {"Green."}, {"Wander about."}][first])
    assert all(prompt in {*choices, "Play as you like."} for prompt, choices in zip(prompts, allowed, strict=True))
    counts = Counter(prompts)
    assert 0.1 < counts["Play as you like."] / len(prompts) < 0.2
    assert 0.4 < counts["Red."] / (counts["Red."] + counts["Crimson."]) < 0.6


def test_a_policy_in_play_reads_only_the_play_template(tmp_path, labelled, cli):
    functions = written(
        tmp_path,
        "prompts.py",
        "def both(scene, future=None):\n    return f'{scene} Then {future[0].action}.' if future else f'{scene} ruby?'",
    )
    settings = (
        *SMALL,
        f"labeller={{template: '{functions}:both', play_template: '{functions}:both'}}",
        "probes.enabled=true",
    )
    build_buttons(tmp_path, *settings, until="awr_policy")
    assert all("Then" in prompt.text for prompt in labelled)

    labelled.clear()
    built = build_buttons(tmp_path, *settings, "online={arms: [real], total_steps: 16, num_envs: 2, rollout_steps: 8}")
    assert len(labelled) > 48 * 8
    assert all(prompt.text.endswith("ruby?") for prompt in labelled)

    checkpoint = built["awr_policy[real/0]"].path
    assert load_labeller(checkpoint).prompt([0.5, 0]) == "Room 500000 at step 0. ruby?"
    examined = cli("examine", checkpoint, "--json").json
    assert examined["prompts_from"] == "labeller.play_template"
    assert all(state["prompt"].endswith("ruby?") for state in examined["states"])
    assert built["probes"].read_json("probes.json")["prompt"] == "labeller.template"
    assert "which saw the future" in built["report"].read_bytes("index.html").decode()


def test_another_play_template_labels_nothing_again(tmp_path):
    build_buttons(tmp_path, *SMALL, until="hidden_stats")
    built = build_buttons(tmp_path, *SMALL, "labeller.play_template=plain", until="hidden_stats")
    assert built.rebuilt == {"hidden_stats"}


@pytest.mark.parametrize(
    ("override", "field", "problem"),
    [
        ("labeller.play_template=", "labeller.play_template", "can never get the future"),
        ("labeller.play_template=caption", "labeller.play_template", "can never get"),
        ("labeller.play_template={folder}/including.jinja", "labeller.play_template", "can never get"),
        (
            "evaluation.conditions.peek.labeller.template=caption",
            "evaluation.conditions.peek.labeller.template",
            "never",
        ),
        ("labeller={{future: 0, captions: null}}", "labeller.template", "labeller.future is 0"),
        ("labeller.template=plain", "labeller.template", "never uses future"),
        ("labeller.future=0", "labeller.future", "at least 1 for labeller.captions"),
        ("labeller.play_template=plain", "labeller.play_template", "never uses instruction"),
    ],
)
def test_a_future_in_the_wrong_place_is_refused_in_planning(tmp_path, override, field, problem):
    written(tmp_path, "including.jinja", "{{ instruction }} {% include 'caption' %}")

    def plan():
        experiment = load_experiment(BUTTONS, [override.format(folder=tmp_path)])
        make_plan(experiment, ModelResolver(Home.at(tmp_path).models, online=False))

    with pytest.raises(BadInput, match=problem) as refusal:
        plan()
    assert refusal.value.field == field


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("def play(scene, future, instruction): return instruction", "takes a future"),
        ("def play(scene): return scene", "same prompt whatever is asked"),
    ],
)
def test_a_function_that_needs_the_future_or_is_deaf_is_refused_before_any_work(tmp_path, cli, source, problem):
    functions = written(tmp_path, "play.py", source)
    refusal = cli("run", BUTTONS, f"--set=labeller.play_template={functions}:play", "--dry-run")
    assert refusal.status == 2
    assert problem in refusal.err
