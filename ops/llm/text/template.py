"""Prompt templates: Jinja text, or a user's function. Either turns a `scene` into a prompt."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta
import jinja2.nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from resources import plugins
from resources.errors import BadInput, one_line
from resources.files import read_typed_text

BUILT_IN_TEMPLATES = {
    name: Path(__file__).with_name("templates") / f"{name}.jinja" for name in ("full", "brief", "plain")
}

_FIELD = "labeller.template"
_INCLUDED = "{# included files: "  # a pinned template ends with them in this comment, as JSON
JINJA = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)


@dataclass(frozen=True)
class Template:
    fixed_prefix: str  # what every prompt starts with; the model reads it once
    _render: Callable[..., str]

    def render(self, scenes: Sequence[Any], histories: Sequence[Any] | None = None) -> list[str]:
        try:
            prompts = list(map(self._render, scenes) if histories is None else map(self._render, scenes, histories))
        except Exception as error:
            raise BadInput(f"{_FIELD} fails on a scene ({one_line(error)}). Fix the template.", field=_FIELD) from error
        if not all(isinstance(prompt, str) and prompt.strip() for prompt in prompts):
            raise BadInput(f"{_FIELD} gave no text for a scene. Make it return a string for each.", field=_FIELD)
        return prompts


def read_template(name_or_path: str, *, needs_scene: bool = True, needs_history: bool = False) -> str:
    """The text of a built-in template or a file, with the files that it includes, once it is known to be usable."""
    path = BUILT_IN_TEMPLATES.get(name_or_path, Path(name_or_path))
    text, variables = read_jinja(path, ("scene", "history"), _FIELD)
    if included := read_included(path, text):
        variables.update(*(jinja2.meta.find_undeclared_variables(JINJA.parse(own)) for own in included.values()))
        text += _INCLUDED + json.dumps(included, sort_keys=True).replace("#", r"\u0023") + " #}"
    if needs_scene and "scene" not in variables:
        problem = "never uses the scene, so all prompts would be alike. Write {{ scene }} where it belongs"
    elif needs_history and "history" not in variables:
        problem = "never uses history, but labeller.history is set. Add {% for step in history %}, or set it to 0"
    else:
        return text
    raise BadInput(f"{path} {problem}.", file=path, field=_FIELD)


def read_included(path: Path, text: str) -> dict[str, str]:
    """What it includes, imports or extends, at any depth. Every name is relative to its folder."""
    included: dict[str, str] = {}
    waiting = [(path, text)]
    while waiting:
        file, text = waiting.pop()
        for name in jinja2.meta.find_referenced_templates(JINJA.parse(text)):
            if name is None:
                raise BadInput(f"{file} includes a computed name. Write the name in quotes.", file=file, field=_FIELD)
            if name not in included:
                own = BUILT_IN_TEMPLATES.get(name, path.parent / name)
                included[name], _ = read_jinja(own, None, _FIELD)  # it sees its includer's variables too
                waiting.append((own, included[name]))
    return included


def read_jinja(path: Path, known: Sequence[str] | None, field: str) -> tuple[str, set[str]]:
    """A template's text, and the variables that it uses, which must be among the `known`, if they are given."""
    # Editors differ on the final newline, and that must not cost a rebuild.
    text = read_typed_text(path, field=field).rstrip("\n")
    try:
        variables = jinja2.meta.find_undeclared_variables(JINJA.parse(text))
    except jinja2.TemplateSyntaxError as error:
        message = f"{path}, line {error.lineno}: {error.message} Fix the Jinja syntax."
        raise BadInput(message, file=path, field=field) from error
    if known and (unknown := sorted(variables - set(known))):
        names = f"{', '.join(known[:-1])} and {known[-1]}"
        message = f"{path} uses {unknown[0]}, but the only variables are {names}. Check the spelling."
        raise BadInput(message, file=path, field=field)
    return text, variables


def load_template(pinned: str, locations: plugins.Locations) -> Template:
    """`pinned` is a template's text or a pinned function, which may have a `fixed_prefix` attribute."""
    if plugins.is_pinned(pinned):
        function = plugins.load(pinned, locations, _FIELD)
        return Template(getattr(function, "fixed_prefix", ""), function)
    text, has_included, comment = pinned.partition(_INCLUDED)
    included = json.loads(comment.removesuffix("#}")) if has_included else {}
    compiled = JINJA.overlay(loader=jinja2.DictLoader(included)).from_string(text)
    return Template(
        _fixed_prefix(text, included), lambda scene, history=(): compiled.render(scene=scene, history=history)
    )


def _fixed_prefix(text: str, included: Mapping[str, str]) -> str:
    match JINJA.parse(text).body:
        case [jinja2.nodes.Include(template=jinja2.nodes.Const(value=name)), *_] if name in included:
            return _fixed_prefix(included[name], {other: own for other, own in included.items() if other != name})
    _, kind, first = next(JINJA.lex(re.sub(r"(?s)\{#.*?#\}", "", text)), (0, "", ""))
    return first if kind == "data" else ""
