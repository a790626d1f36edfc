"""An experiment names files of skill modules, and templates for the writer's prompts. Both are read here.

A *skill module* is a short piece of Python that lists a skill's tasks, with their tests and rewards. The *writer* is a
language model that proposes more skills. Its *form* of writing is `code`, or `structured` choices from menus.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ops.envs.settings import CLASSIC
from ops.llm.text.template import read_jinja
from ops.settings import closest_match
from ops.studies.skills.chain import chain_of
from ops.studies.skills.language import ModuleRejected, SkillModule
from resources.errors import BadInput
from resources.files import read_typed_text

_MODULES_FIELD = "skills.modules"
TEMPLATES_FIELD = "skills.templates"

_SHIPPED_FOLDERS = {folder.name: folder for folder in sorted(Path(__file__).with_name("modules").glob("[a-z]*"))}
TEMPLATES = Path(__file__).with_name("templates")

# Every template is given these variables, about the skills so far and the game.
_COMMON_VARIABLES = ("skills", "values", "things", "out_of_sight")
# For each form of writing: its questions, and the further variables that each one's template is given.
QUESTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "code": {
        "propose": (),
        "write": ("proposal",),
        "repair": ("code", "error"),
        "analyse": ("code", "episodes", "facts"),
        "refine": ("code", "analysis"),
    },
    "structured": {
        "choose": ("goals",),
        "state": ("goal",),
        "correct": ("goal", "statement", "facts", "used_up"),
    },
}
# For each form of writing: the templates that its questions include.
_INCLUDED_TEMPLATES = {"code": ("rules", "known", "interface"), "structured": ("examples", "manual")}


class ModuleFile(NamedTuple):
    """A `ModuleFile` is a checked skill module, with the file that it was read from."""

    path: Path
    module: SkillModule


def is_shipped(name: str) -> bool:
    """Tell whether an entry of `skills.modules` names skills that come with Craftline, as `classic` does."""
    folder_name = name.partition("/")[0]
    return folder_name in _SHIPPED_FOLDERS and not name.endswith(".py")


def read_library(names: Sequence[str]) -> list[ModuleFile]:
    """Read the modules that `skills.modules` names, in order.

    Each must keep to the skill language, and may repeat only tasks that come before it.
    """
    library = []
    sources = []
    for name in names:
        for path in _module_paths(name):
            sources.append(read_typed_text(path, field=_MODULES_FIELD).rstrip() + "\n")
            try:
                chain = chain_of(*sources)
            except ModuleRejected as error:
                raise bad_module_file(path, str(error)) from None
            library.append(ModuleFile(path, chain.module))
    return library


def bad_module_file(path: Path, fault: str) -> BadInput:
    """Return the error that tells a user why their module's file was rejected."""
    separator = "," if fault.startswith("line") else ":"
    return BadInput(f"{path}{separator} {fault}", file=path, field=_MODULES_FIELD)


def _module_paths(name: str) -> list[Path]:
    """Return the files that one entry of `skills.modules` stands for."""
    if not is_shipped(name):
        path = Path(name)
        return _modules_in(path) if path.is_dir() else [path]

    folder_name, _, last_skill = name.partition("/")
    paths = _modules_in(_SHIPPED_FOLDERS[folder_name])
    if not last_skill:
        return paths

    skills = [path.stem.partition("_")[2] for path in paths]  # a file is named as in 01_collect_wood.py
    if last_skill not in skills:
        problem = f"{folder_name} has no {last_skill}. Did you mean {closest_match(last_skill, skills)}?"
        raise BadInput(f"{_MODULES_FIELD}: {problem}", field=_MODULES_FIELD)
    return paths[: skills.index(last_skill) + 1]


def _modules_in(folder: Path) -> list[Path]:
    paths = sorted(folder.glob("[!._]*.py"), key=_name_with_padded_numbers)
    if not paths:
        problem = f"{folder} holds no .py files. Give a folder that does."
        raise BadInput(f"{_MODULES_FIELD}: {problem}", file=folder, field=_MODULES_FIELD)
    if folder != _SHIPPED_FOLDERS["full"]:
        return paths

    # The full game's folder holds only the modules that differ from Classic's, and it ends where its last one does.
    last_name = paths[-1].name
    for classic_path in _modules_in(_SHIPPED_FOLDERS["classic"]):
        if classic_path.name < last_name and not (folder / classic_path.name).exists():
            paths.append(classic_path)
    return sorted(paths, key=lambda path: path.name)


def _name_with_padded_numbers(path: Path) -> str:
    """Return a sort key that puts `2.py` before `10.py`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), path.name)


def read_templates(folder: str | None, env_name: str, form: str) -> dict[str, str]:
    """Return the text of each template that this form of writing uses, by file name.

    A file in the user's `folder` replaces the shipped one of its name. The shipped `rules.jinja` depends on the game.
    """
    paths = {path.name: path for path in TEMPLATES.glob("*.jinja")}
    paths["rules.jinja"] = TEMPLATES / "rules" / ("classic.jinja" if env_name == CLASSIC else "full.jinja")

    if folder:
        for path in _templates_in(folder):
            if path.name not in paths:
                problem = f"{path} replaces no template. Did you mean {closest_match(path.name, paths)}?"
                raise BadInput(problem, file=path, field=TEMPLATES_FIELD)
            paths[path.name] = path

    variables = _template_variables()
    used_names = sorted(paths.keys() - _templates_of_other_forms(form))
    return {name: read_jinja(paths[name], variables, TEMPLATES_FIELD)[0] for name in used_names}


def _templates_in(folder: str) -> list[Path]:
    paths = sorted(Path(folder).glob("[!.]*.jinja"))
    if not paths:
        problem = f"{folder} holds no .jinja files. Copy some from {TEMPLATES}."
        raise BadInput(f"{TEMPLATES_FIELD}: {problem}", file=folder, field=TEMPLATES_FIELD)
    return paths


def _templates_of_other_forms(form: str) -> set[str]:
    names: list[str] = []
    for other_form, questions in QUESTIONS.items():
        if other_form != form:
            names += [*questions, *_INCLUDED_TEMPLATES[other_form]]
    return {f"{name}.jinja" for name in names}


def _template_variables() -> tuple[str, ...]:
    """Return every variable that some template is given, each once."""
    names = list(_COMMON_VARIABLES)
    for questions in QUESTIONS.values():
        for variables in questions.values():
            names += variables
    return tuple(dict.fromkeys(names))
