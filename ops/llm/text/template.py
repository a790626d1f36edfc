"""Prompt templates: Jinja text, or a user's function. Either turns a `scene` into a prompt."""

import copy
import inspect
import json
import os
import reprlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta
import jinja2.nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from resources import plugins
from resources.errors import BadInput, CraftlineError, one_line
from resources.files import read_typed_text

BUILT_IN_TEMPLATES = {
    name: Path(__file__).with_name("templates") / f"{name}.jinja" for name in ("full", "brief", "plain")
}

REPEATED_PROMPTS = 32

_FIELD = "labeller.template"
_MAIN_FILE = "its file"  # which is pinned by its text, without its path
_INCLUDED = "{# included files: "  # a pinned template ends with them in this comment, as JSON
JINJA = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)


class Template:
    """Makes prompts, and checks each. Its first few are made twice, and must come out the same."""

    def __init__(self, function: Callable[..., Any], fixed_prefix: str, name: str) -> None:
        self.fixed_prefix = fixed_prefix  # what every prompt starts with; the model reads it once
        self._function = function
        self._name = name  # for errors
        self._repeats_left = REPEATED_PROMPTS

    def render(self, scenes: Sequence[Any], histories: Sequence[Any] | None = None) -> list[str]:
        calls = list(zip(scenes) if histories is None else zip(scenes, histories, strict=True))
        repeats = _copies(calls[: self._repeats_left])
        prompts = [self._prompt(arguments) for arguments in calls]
        for arguments, prompt in zip(repeats, prompts, strict=False):
            self._require_same(prompt, self._prompt(arguments))
        self._repeats_left = max(self._repeats_left - len(repeats), 0)
        return prompts

    def _prompt(self, arguments: tuple[Any, ...]) -> str:
        try:
            prompt = self._function(*arguments)
        except CraftlineError:
            raise
        except (Exception, SystemExit) as error:
            raise self._refusal(f"fails on a scene ({one_line(error)}). Fix the template") from error
        if not isinstance(prompt, str) or not prompt.strip():
            raise self._refusal(f"gave no text for a scene, but {reprlib.repr(prompt)}. Give a string for each")
        if not prompt.startswith(self.fixed_prefix):
            raise self._refusal(
                f"gave a prompt that doesn't start with its fixed_prefix: {prompt[:80]!r}. "
                "Craftline doesn't add the prefix, so start every prompt with it, or remove the attribute"
            )
        return prompt

    def _require_same(self, first: str, second: str) -> None:
        if first != second:
            shared = os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)
            start = max(len(shared) - 40, 0)
            raise self._refusal(
                f"gave two prompts for one scene, with {first[start : start + 80]!r} and "
                f"{second[start : start + 80]!r}. A prompt must depend on its scene and history alone, "
                "and not on chance, the time or earlier calls"
            )

    def _refusal(self, problem: str) -> BadInput:
        return BadInput(f"{self._name} {problem}.", field=_FIELD)


def _copies(calls: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Copy the arguments of calls that will be repeated, since a template may change what it is given."""
    try:
        return copy.deepcopy(calls)
    except Exception:  # noqa: BLE001 (a scene can be any object, such as one that holds a lock)
        return calls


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
        name = f"{_FIELD} ({locations[pinned]})"
        fixed_prefix = getattr(function, "fixed_prefix", "")
        if not callable(function) or not isinstance(fixed_prefix, str):
            raise BadInput(f"{name} must be a function, and its fixed_prefix, if it has one, a string.", field=_FIELD)
        return Template(function, fixed_prefix, name)
    text, has_included, comment = pinned.partition(_INCLUDED)
    included = json.loads(comment.removesuffix("#}")) if has_included else {}
    return Template(_compile(text, included), _fixed_prefix(text, included), _FIELD)


def _compile(text: str, included: Mapping[str, str]) -> Callable[..., str]:
    sources = {_MAIN_FILE: text, **included}
    # Jinja puts each template's file name and line in the traceback.
    loader = jinja2.FunctionLoader(lambda name: (sources[name], name, None))
    compiled = JINJA.overlay(loader=loader, finalize=_printable).get_template(_MAIN_FILE)

    def render(scene: Any, history: Sequence[Any] = ()) -> str:
        try:
            return compiled.render(scene=scene, history=history)
        except Exception as error:
            frame = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in sources][-1]
            line = sources[frame.filename].split("\n")[(frame.lineno or 1) - 1].strip()
            raise BadInput(
                f"{_FIELD} fails on a scene ({one_line(error)}). Fix line {frame.lineno} of {frame.filename}: {line}",
                field=_FIELD,
            ) from error

    return render


def _printable(value: Any) -> Any:
    """Refuse a method, which Jinja would print with its address, as for `scene.items` of a dict."""
    if inspect.isroutine(value):
        raise TypeError(f"{value.__name__} is a method. Call it, or write ['{value.__name__}'] for a key of that name")
    return value


def _fixed_prefix(text: str, included: Mapping[str, str]) -> str:
    match JINJA.parse(text).body:
        case [jinja2.nodes.Include(template=jinja2.nodes.Const(value=name)), *_] if name in included:
            others = {other: source for other, source in included.items() if other != name}
            return _fixed_prefix(included[name], others)
    prefix = ""
    for _, kind, value in JINJA.lex(text):
        if kind == "data":
            prefix += value
        elif not kind.startswith("comment"):
            break
    return prefix
