import functools
import sys

import pytest

from assets.experiment.loading import PLUGIN_KEYS
from pipeline import load_experiment, status
from resources import plugins
from resources.errors import BadInput
from resources.files import sha256_of_files
from tests import gym_toys
from tests.helpers import BUTTONS, TOY


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def load(reference):
        anchored = plugins.make_absolute(reference, tmp_path)
        pinned = plugins.pin(anchored, "field")
        return plugins.load(pinned, {pinned: anchored}, "field")

    return load


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_package_is_loaded_afresh_when_any_of_its_files_changes(load, tmp_path, is_installed):
    name = f"kit_{is_installed}"
    package = tmp_path / ("site" if is_installed else "") / name
    package.mkdir(parents=True)
    sys.path.append(str(tmp_path / "site"))
    (package / "__init__.py").write_text("from .inner import answer")
    for answer in ("old", "newer"):
        (package / "inner.py").write_text(f"answer = {answer!r}")
        assert load(f"{name}:answer") == load(f"{name}.inner:answer") == answer


def test_a_file_edited_after_planning_is_refused(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("answer = 1")
    pinned = plugins.pin(f"{path}:answer", "field")
    path.write_text("answer = 2")
    with pytest.raises(BadInput, match="has been edited"):
        plugins.load(pinned, {pinned: f"{path}:answer"}, "field")


def test_an_error_in_a_module_is_reported_as_bad_input(load, tmp_path):
    (tmp_path / "broken.py").write_text("1 / 0")
    with pytest.raises(BadInput, match="ZeroDivisionError"):
        load("broken:anything")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("main", "helper", "others"),
    [
        ("from wording import WORD\ndef say(): return WORD", "wording.py", {}),
        ("def say():\n    import wording\n    return wording.WORD", "wording.py", {}),
        ("from between import WORD\ndef say(): return WORD", "wording.py", {"between.py": "from wording import *"}),
        ("from loose.deep import wording\ndef say(): return wording.WORD", "loose/deep/wording.py", {}),
        ("import lab\ndef say(): return lab.WORD", "lab/inner.py", {"lab/__init__.py": "from .inner import WORD"}),
    ],
    ids=["direct", "in a function", "through another", "in a folder that is no package", "relative"],
)
def test_a_module_counts_with_those_of_the_users_that_it_imports(load, tmp_path, main, helper, others):
    write(tmp_path, {"mine.py": main, **others})
    pins = []
    for word in ("old", "new"):  # of one length and within a second, which Python's own cache can't tell apart
        write(tmp_path, {helper: f"WORD = {word!r}"})
        assert load("mine:say")() == word
        pins.append(plugins.pin(f"{tmp_path}/mine.py:say", "field"))
    write(tmp_path, {"unrelated.py": "x = 1"})
    assert pins[0] != pins[1] == plugins.pin(f"{tmp_path}/mine.py:say", "field")


def test_libraries_and_craftline_itself_do_not_count(tmp_path):
    write(tmp_path, {"mine.py": "import json, yaml, numpy.linalg, absent\nfrom ops.envs import environment"})
    assert (
        plugins.pin(f"{tmp_path}/mine.py:x", "") == f"mine:x@{sha256_of_files(tmp_path, [tmp_path / 'mine.py'])[:16]}"
    )


def test_two_experiments_each_get_their_own_helper_of_one_name(load, tmp_path):
    for name in "ab":
        main = "import wording\ndef say():\n    from wording import WORD\n    return wording.WORD + WORD"
        write(tmp_path / name, {"mine.py": main, "wording.py": f"WORD = {name!r}"})
    assert [load(f"{name}/mine.py:say")() for name in "aba"] == ["aa", "bb", "aa"]


@pytest.mark.parametrize("place", ["prompts/lib", ".", "common"])
def test_a_helper_in_a_nearby_folder_that_a_script_adds_to_the_path_counts(load, tmp_path, place):
    main = f"import sys\nsys.path.insert(0, {str(tmp_path / place)!r})\nfrom far_wording import WORD"
    write(tmp_path, {"prompts/mine.py": main})
    for word in ("old", "new"):
        write(tmp_path, {f"{place}/far_wording.py": f"WORD = {word!r}"})
        reference = f"{tmp_path}/prompts/mine.py:WORD"
        pinned = plugins.pin(reference, "")
        assert [plugins.load(pinned, {pinned: reference}, "") for _ in range(2)] == [word, word]


def test_a_file_keeps_its_whole_name(tmp_path):
    write(tmp_path, {"prompt_v1.2.py": "x = 1"})
    assert plugins.pin(f"{tmp_path}/prompt_v1.2.py:x", "").startswith("prompt_v1.2:x@")


@pytest.mark.parametrize(
    "addition",
    [
        "sys.path.append(str(Path(__file__).resolve().parents[1] / 'common'))",
        "sys.path.insert(0, os.path.join(os.path.dirname(os.path.abspath(__file__)), '..', 'common'))",
        "HERE = Path(__file__).parent\nsys.path.insert(0, f'{HERE.parent}/common')",
    ],
)
def test_a_folder_that_a_script_works_out_from_its_own_counts(load, tmp_path, addition):
    main = f"import os, sys\nfrom pathlib import Path\n{addition}\nfrom common_wording import WORD"
    write(tmp_path, {"prompts/mine.py": main})
    for word in ("old", "new"):
        write(tmp_path, {"common/common_wording.py": f"WORD = {word!r}"})
        assert load("prompts/mine.py:WORD") == word


@pytest.mark.parametrize("place", ["other", ".", "study/old"])
def test_an_absent_import_is_not_looked_for_in_other_projects(tmp_path, place):
    main = "try:\n    import local_settings\nexcept ImportError:\n    pass"
    write(tmp_path, {"study/mine.py": main, f"{place}/local_settings.py": "PASSWORD = 'another project has this'"})
    assert list(plugins.users_sources(f"{tmp_path}/study/mine.py:x", "env.name")) == ["mine.py"]


def test_a_helper_from_a_folder_that_only_running_reveals_is_refused(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HELPERS", str(tmp_path / "helpers"))
    main = "import os, sys\nsys.path.append(os.environ['HELPERS'])\nfrom unseen_wording import WORD"
    write(tmp_path, {"mine.py": main, "helpers/unseen_wording.py": "WORD = 'old'"})
    for _ in range(2):
        with pytest.raises(BadInput, match=r"unseen_wording\.py from a folder .* PYTHONPATH"):
            load("mine:WORD")


@pytest.mark.parametrize(
    ("main", "used", "counts"),
    [
        ("register('Maze-v0', entry_point='maze:Maze')", "maze.py", True),
        ("gymnasium.make('maze:Maze-v0')", "maze.py", True),
        ("importlib.import_module('maze')", "maze.py", True),
        ("json.loads(Path(__file__).with_name('maze.json').read_text())", "maze.json", True),
        ("LEVELS = Path(__file__).parent / 'levels'\nnp.load(LEVELS / 'one.npy')", "levels/one.npy", True),
        ("open(os.path.join(os.path.dirname(__file__), 'maze.txt'), 'rb')", "maze.txt", True),
        ("open(Path(__file__).with_name('steps.log'), 'a')", "steps.log", False),
        ("SEEN = Path(__file__).with_name('seen')\nSEEN.write_text(SEEN.read_text())", "seen", False),
        ("Path(__file__).with_name('api_key.txt').read_text()", "api_key.txt", False),
        ("(Path(__file__).parents[1] / 'outside.txt').read_text()", "../outside.txt", False),
    ],
)
def test_a_game_counts_with_the_modules_that_it_names_and_the_data_that_it_reads(tmp_path, main, used, counts):
    reference, pins = f"{tmp_path}/study/mine.py:make", {"env.name": set(), "labeller.backend": set()}
    for content in ("1", "2"):
        write(tmp_path / "study", {"mine.py": main, used: content})
        for field, seen in pins.items():
            seen.add(plugins.pin(reference, field))
    assert len(pins["env.name"]) == (2 if counts else 1)
    assert (used in plugins.users_sources(reference, "env.name")) == counts
    assert len(pins["labeller.backend"]) == 1  # so that labels that are stored stay fresh


@pytest.mark.parametrize(
    ("main", "hidden", "others"),
    [
        ("import pipeline.prep", "pipeline/prep.py", {"pipeline/__init__.py": ""}),
        ("from pipeline import prep", "pipeline/prep.py", {}),
        ("from ops.settings import Settings", "ops/settings.py", {}),
        ("from resources import LEVELS", "resources.py", {}),
        ("import assets", "assets/__init__.py", {}),
    ],
)
def test_a_users_package_that_craftlines_would_hide_is_refused_with_the_way_out(load, tmp_path, main, hidden, others):
    write(tmp_path, {"mine.py": f"{main}\nx = 1", hidden: "LEVELS = 3", **others})
    with pytest.raises(BadInput, match=r"Craftline has a package called \w+ too\. Rename yours") as refusal:
        load("mine:x")
    assert refusal.value.file == str(tmp_path / hidden)


def test_a_users_package_of_one_of_those_names_does_no_harm_until_it_is_imported(load, tmp_path):
    main = "from ops.envs.environment import EnvSpec\nfrom pipeline import load_policy\nx = 1"
    write(tmp_path, {"mine.py": main, "ops/deploy.py": "", "pipeline.py": "STAGES = 2", "assets/tree.png": ""})
    assert load("mine:x") == 1


def test_an_error_gives_its_whole_message_with_the_users_file_and_line(load, tmp_path):
    write(
        tmp_path, {"mine.py": "import broken_levels", "broken_levels.py": "\nraise OSError('x' * 5000 + ' the cause')"}
    )
    with pytest.raises(BadInput, match=r"the cause, in \S+/broken_levels\.py, line 2"):
        load("mine:x")


def test_a_macs_leftovers_are_no_part_of_a_package(tmp_path):
    write(tmp_path, {"kit/__init__.py": "x = 1"})
    reference = f"{tmp_path}/kit/__init__.py:x"
    clean = plugins.pin(reference, "")
    write(tmp_path, {"kit/.___init__.py": "\0\5\26\7"})
    assert plugins.pin(reference, "") == clean


def run_cell(source):
    """Return what a notebook's cell defines as `mine`."""
    cell = {"__name__": "__main__"}
    exec(source, cell)
    return cell["mine"]


def refusal_of(overrides):
    with pytest.raises(BadInput) as refusal:
        load_experiment(TOY, overrides)
    return refusal.value


@pytest.mark.parametrize("key", [*PLUGIN_KEYS, "evaluation.conditions.other.env.name"])
def test_a_notebooks_code_is_refused_with_the_way_to_save_and_name_it(key):
    function, kind = run_cell("def mine(): pass"), run_cell("class mine: pass")
    for value in (function, functools.partial(function), kind, kind(), "__main__:mine", "Untitled.ipynb:mine"):
        refusal = refusal_of({key: value})
        assert refusal.field == key
        assert all(words in refusal.message for words in ("notebook", "%%writefile my_code.py", '"my_code:mine"'))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"env.name": "__main__:Maze-v0"}, '"my_code:Maze-v0"'),
        ({"env.describe": run_cell("mine = lambda seen: 'a'")}, '"my_code:my_function"'),
        ({"sweep": {"awr.learner": [None, run_cell("class mine: pass")]}}, '"my_code:mine"'),
        ({"env.name": gym_toys.Doors}, 'Write "tests.gym_toys:Doors"'),
        ({"env.name": gym_toys.short_doors()}, "a function that makes it"),
    ],
    ids=["id", "lambda", "swept", "imported", "instance"],
)
def test_other_code_that_is_given_without_its_file_gets_a_name_to_write(overrides, words):
    assert words in refusal_of(overrides).message


def test_a_notebooks_measure_is_refused_at_its_line(tmp_path):
    (tmp_path / "behaviours.yaml").write_text("red: {test: [a]}\nblue: {test: [b], measure: '__main__:mine'}")
    with pytest.raises(BadInput, match=r"behaviours.yaml, line 2.*%%writefile my_code.py"):
        status(load_experiment(BUTTONS, {"steering.behaviours": tmp_path / "behaviours.yaml"}), tmp_path / "home")
