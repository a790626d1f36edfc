import functools
import re
import textwrap
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from ops.envs.craftax.layout import layout_of
from ops.envs.craftax.scenes import describe
from ops.envs.loading import load_environment
from ops.envs.settings import CLASSIC, FULL, EnvSettings
from ops.envs.worlds import JaxVectorEnv
from ops.randomness import key_for
from ops.studies.skills.chain import chain_of
from ops.studies.skills.language import ModuleRejected
from ops.studies.skills.library import TEMPLATES, read_library
from ops.studies.skills.progress import judge_task
from ops.studies.skills.sandbox import find_faults
from ops.studies.skills.settings import Limits
from ops.studies.skills.state import ObservedState, out_of_sight
from ops.studies.skills.trial_process import sample_observations
from ops.studies.skills.writer import extract_code
from pipeline import BadInput, CraftlineError, load_experiment

TASKS = 'TASKS = [Task("chop", done=done, reward=reward)]'


def module(reward="return 0", done="return after.wood >= 1", top="", tasks=TASKS):
    reward, done = (textwrap.indent(body, "    ") for body in (reward, done))
    return f"{top}\ndef done(before, after):\n{done}\ndef reward(before, after):\n{reward}\n{tasks}\n"


FORBIDDEN = [
    (module(top="import os\nos.mkdir('made')"), "line 1: Imports are not allowed"),
    (module("from pathlib import Path\nreturn 0"), "Imports are not allowed"),
    (module("return __import__('os').mkdir('made')"), "__import__ is private"),
    (module("return open('made', 'w')"), "open can't be called"),
    (module(top="open('made', 'w')"), "The top level holds only"),
    (module(top="X = open('made', 'w')"), "X must be a plain number"),
    (module("return eval('1')"), "eval can't be called"),
    (module("run = exec\nreturn 0"), "exec is not defined here"),
    (module("return getattr(after, 'layout')"), "getattr can't be called"),
    (module("return socket.socket()"), "This can't be called"),
    (module("return jnp.save('made', 1)"), "jnp.save can't be called"),
    (module("return jnp.numpy.save('made', 1)"), "This can't be called"),
    (module("return after.__class__"), "__class__ is private"),
    (module("return after._tiles_with('tree')"), "_tiles_with is private"),
    (module("return after.layout.size"), "can only be read, each by one name"),
    (module("after.wood = 9\nreturn 0"), "can only be read"),
    (module("while True:\n    pass\nreturn 0"), "Loops are not allowed"),
    (module("for x in range(10**9):\n    pass\nreturn 0"), "Loops are not allowed"),
    (module("return max(x for x in after)"), "Loops are not allowed"),
    (module("return reward(before, after)"), "reward can't be called"),
    (module("return (lambda: 1)()"), "A lambda is not allowed"),
    (module("def inner():\n    return 1\nreturn 0"), "can't be defined inside another"),
    (module("with after:\n    return 0"), "With is not allowed"),
    (module("global TASKS\nreturn 0"), "Global is not allowed"),
    (module("yield 0"), "Yield is not allowed"),
    (module("return f'{after}'"), "JoinedStr is not allowed"),
    (module("return 'x' * 10**10"), "'x' must be a plain number"),
    (module("return 0x" + "f" * 4000), "This must be a plain number"),
    (module("return after['wood']"), "Indexing is not allowed"),
    (module("return 1, 2"), "Tuple is not allowed"),
    (module("if after.wood:\n    return 1"), "must return a value"),
    (module(top="class Thing:\n    pass"), "The top level holds only"),
    (module(top="@open('made', 'w')\ndef helper():\n    return 1"), "no defaults, stars or decorators"),
    (module(top="def helper(file=open('made', 'w')):\n    return 1"), "no defaults, stars or decorators"),
    (module("return " + "-" * 100 + "1"), "too deeply nested"),
    (module("return " + "(" * 500 + "1" + ")" * 500), "not valid Python"),
    (module("return 0  # " + "x" * 30_000), "longer than 20000 characters"),
    (module("return 0\0"), "Python"),
    (module(tasks=""), "There is no list TASKS"),
    (module(tasks=TASKS.replace("chop", "../made")), "A task's name"),
    (module(tasks=TASKS.replace("=done", "=don")), "Did you mean done?"),
    (module(tasks=TASKS.replace("done=done", "n=open('made', 'w'), done=done")), "n must be a plain number"),
    (module(tasks='TASKS = [Task("fly")]'), "No task fly has been learned"),
]
DOUBLING = "def f0(x):\n    return x\n" + "".join(
    f"def f{n}(x):\n    return f{n - 1}(x) + f{n - 1}(x + 1)\n" for n in range(1, 40)
)
UNSOUND = [
    (module("return after.wod"), "line 5: A state has no wod. Did you mean wood?"),
    (module("return after.observation"), "A state has no observation"),
    (module("return after.distance('tre')"), "Did you mean tree?"),
    (module("return after"), "A number or a truth value is needed"),
    (module("return 1 / after.wood"), "not always finite"),
    (module("return 1 / (after.wood - 5)"), "not always finite"),
    (module("if after.wood:\n    before = 1\nreturn 0"), "A state can't be replaced"),
    (module("return 9 ** 9 ** 9 ** 9"), "not always finite"),
    (module("return jnp.where(after.wood)"), "jnp.where can't take 1 arguments"),
    (module("if after.wood:\n    gain = 1\nreturn gain"), "gain may have no value"),
    (module(done="return after.wood"), "gives a number"),
    (module(done="return after.health > 0"), "is done as the game begins"),
]


@functools.cache
def starts(game=CLASSIC):
    return JaxVectorEnv(
        load_environment(EnvSettings(name=game), {}), [key_for("test", n) for n in range(4)]
    ).observations


@pytest.mark.parametrize(("source", "message"), FORBIDDEN, ids=[message for _, message in FORBIDDEN])
def test_a_forbidden_module_is_rejected_with_a_reason_and_no_side_effect(source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModuleRejected, match=re.escape(message)):
        chain_of(source)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_trial_process_rejects_wrong_types_and_rewards_and_accepts_the_shipped_modules():
    library = [module.source for _, module in read_library(["classic"])]
    example = extract_code((TEMPLATES / "interface.jinja").read_text())
    chains = [*((source,) for source, _ in UNSOUND), (module(),), (example,), tuple(library)]
    faults = find_faults(chains, layout_of(CLASSIC), starts(), Limits())
    assert [message for (_, message), fault in zip(UNSOUND, faults, strict=False) if message not in (fault or "")] == []
    assert faults[len(UNSOUND) :] == [None] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limits", "message"), [(Limits(check_seconds=2), "more than 2 s"), (Limits(check_megabytes=60), "60 MB of memory")]
)
def test_a_module_that_takes_too_much_is_stopped(limits, message):
    [fault] = find_faults([(module("return f39(after.wood)", top=DOUBLING),)], layout_of(CLASSIC), starts(), limits)
    assert message in fault


@pytest.mark.parametrize(
    "body",
    [
        "return after.wood - before.wood if after.stone > 1 else -STEP",
        "return (after.wood and after.stone) or 7",
        "return 1 < after.wood <= before.wood != 3",
        "return (not after.wood) + (after.wood > 1) + ((after.stone > 1) & (after.coal > 1))",
        "return min(after.wood, 2, before.wood) + max(abs(-after.iron), 1) + int(after.coal / 2) + after.wood % 2",
        "x = 1\nif after.wood > 1:\n    x += 2\n    if after.stone:\n        return x * 10\nelif after.coal:\n"
        "    return -1\nelse:\n    x = x / 4\nx -= after.iron // 2\nreturn x",
        "if after.wood:\n    return 5\nelse:\n    y = twice(after.stone)\nreturn y ** 2",
    ],
)
def test_the_interpreter_agrees_with_python(body):
    source, layout = module(body, top="STEP = 0.5\ndef twice(x):\n    return 2 * x"), layout_of(CLASSIC)
    before, after = np.split(sample_observations(layout, np.random.default_rng(0), 200), 2)
    chain, python = chain_of(source), {"Task": lambda *_, **__: None}
    exec(source, python)

    def plain(row):
        counts = np.round(10 * row[layout.map_size :].astype(float))
        return SimpleNamespace(**{value.name: float(n) for value, n in zip(layout.values, counts, strict=True)})

    found = jax.vmap(functools.partial(judge_task, chain, layout, chain.tasks[0]))(before, after).reward
    np.testing.assert_allclose(
        found, [python["reward"](plain(b), plain(a)) for b, a in zip(before, after, strict=True)]
    )


@pytest.mark.slow
@pytest.mark.parametrize("game", [CLASSIC, FULL])
def test_a_state_says_what_the_decoder_does(game):
    layout, ahead = layout_of(game), {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
    for observation, scene in zip(starts(game), describe(starts(game), layout), strict=True):
        state, told = ObservedState(layout, observation), scene.as_json()
        assert {name: state.value(name) for name in told["inventory"]} == told["inventory"]
        assert state.value("health") == pytest.approx(told["status"]["health"])
        for thing in ("tree", "grass", "water", "diamond"):
            places = [(block["row"], block["col"]) for block in told["blocks"] if block["name"] == thing]
            assert state.count(thing) == len(places)
            assert state.distance(thing) == min((abs(r) + abs(c) for r, c in places), default=out_of_sight(layout))
            assert state.near(thing) == any(max(abs(r), abs(c)) == 1 for r, c in places)
            assert state.facing(thing) == (ahead[told["status"]["direction"]] in places)


def test_a_description_can_always_be_written_to_a_page():
    assert chain_of(module(top=r'"""A \ud83c\ntree."""')).module.description == "A ? tree."


def test_the_trial_process_imports_from_the_users_pythonpath(tmp_path, monkeypatch):
    (tmp_path / "libraries").mkdir()
    (tmp_path / "libraries" / "jax.py").write_text("raise SystemExit('the JAX of a cluster module')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", "libraries")
    with pytest.raises(CraftlineError, match="the JAX of a cluster module"):
        find_faults([(module(),)], layout_of(CLASSIC), np.zeros((1, 1)), Limits())


@pytest.mark.slow
def test_the_full_games_modules_are_sound():
    library = tuple(module.source for _, module in read_library(["full"]))
    assert find_faults([library], layout_of(FULL), starts(FULL), Limits()) == [None]


@pytest.mark.slow
def test_a_users_faulty_file_is_refused_with_its_line_before_anything_runs(tmp_path, cli):
    path = tmp_path / "my skill.py"
    path.write_text(module(top="import os"))
    with pytest.raises(BadInput, match=r"my skill\.py, line 1: Imports"):
        load_experiment("skills-demo", {"skills.modules": path})
    path.write_text(module("return after.wod"))
    reply = cli("run", "skills-demo", f"--set=skills.modules={path}", "--json")
    assert (reply.status, reply.json["error"]["file"]) == (2, str(path))
    assert "line 5: A state has no wod" in reply.err
    assert not (tmp_path / ".craftline" / "store").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("skills.modules=classic/stone", "Did you mean collect_stone?"),
        ("skills.modules=[]", "no skills to learn"),
        ("env.name=Craftax-Pixels-v1", "symbolic state"),
        ("ppo.memory=8", "no memory"),
        ("skills.steps_per_skill=10", "at least ppo.num_envs"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_load(setting, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        load_experiment("skills-demo", [setting])
