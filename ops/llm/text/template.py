"""A prompt template is Jinja text or a user's function, and turns a `scene` into a prompt.

A *scene* is the game's description of one observation. To *pin* is to tie a name to its content, and a *fingerprint* is
the hash that decides whether stored prompts are reused. So editing a template has them written again.

`read_template` pins a Jinja file as one text, which goes into fingerprints. `load_template` makes a `Template` from
that text, or from the pinned name of a function.
"""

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
JINJA = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)

_FIELD = "labeller.template"
_PROMPTS_MADE_TWICE = 32
_MAIN_FILE = "its file"  # what errors call a template, which is pinned by its text, without its path
_INCLUDED_FILES_COMMENT = "{# included files: "  # a pinned template ends with their texts in this comment, as JSON


class Template:
    """A `Template` makes prompts, and checks each. Its first few are made twice, and must come out the same."""

    def __init__(self, function: Callable[..., Any], fixed_prefix: str, name: str) -> None:
        """Wrap a function of a scene, and of its history if there is one. `name` is what errors call it."""
        self.fixed_prefix = fixed_prefix  # what every prompt starts with; the model reads it once
        self._function = function
        self._name = name
        self._repeats_left = _PROMPTS_MADE_TWICE

    def render(self, scenes: Sequence[Any], histories: Sequence[Any] | None = None) -> list[str]:
        """Return a prompt for each scene, which is written with its history if `histories` is given."""
        calls: list[tuple[Any, ...]] = [(scene,) for scene in scenes]  # the arguments of each call
        if histories is not None:
            calls = list(zip(scenes, histories, strict=True))
        repeated_calls = _copy_if_possible(calls[: self._repeats_left])

        prompts = [self._make_prompt(arguments) for arguments in calls]

        for arguments, prompt in zip(repeated_calls, prompts, strict=False):
            self._require_same(prompt, self._make_prompt(arguments))
        self._repeats_left = max(self._repeats_left - len(repeated_calls), 0)
        return prompts

    def _make_prompt(self, arguments: tuple[Any, ...]) -> str:
        try:
            prompt = self._function(*arguments)
        except CraftlineError:
            raise
        except (Exception, SystemExit) as error:
            raise self._error(f"fails on a scene ({one_line(error)}). Fix the template") from error

        if not isinstance(prompt, str) or not prompt.strip():
            raise self._error(f"gave no text for a scene, but {reprlib.repr(prompt)}. Give a string for each")
        if not prompt.startswith(self.fixed_prefix):
            raise self._error(
                f"gave a prompt that doesn't start with its fixed_prefix: {prompt[:80]!r}. "
                "Craftline doesn't add the prefix, so start every prompt with it, or remove the attribute"
            )
        return prompt

    def _require_same(self, first: str, second: str) -> None:
        if first == second:
            return
        shared = os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)
        start = max(len(shared) - 40, 0)
        around_difference = slice(start, start + 80)
        raise self._error(
            f"gave two prompts for one scene, with {first[around_difference]!r} and {second[around_difference]!r}. "
            "A prompt must depend on its scene and history alone, and not on chance, the time or earlier calls"
        )

    def _error(self, problem: str) -> BadInput:
        return BadInput(f"{self._name} {problem}.", field=_FIELD)


def _copy_if_possible(calls: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Copy the arguments of calls that will be repeated, since a template may change what it is given."""
    try:
        return copy.deepcopy(calls)
    except Exception:  # noqa: BLE001 (a scene can be any object, such as one that holds a lock)
        return calls


def read_template(name_or_path: str, *, needs_scene: bool = True, needs_history: bool = False) -> str:
    """Return the pinned text of a built-in template or a Jinja file, which also holds the files that it includes.

    A template that doesn't use a variable that it `needs` is refused.
    """
    path = BUILT_IN_TEMPLATES.get(name_or_path, Path(name_or_path))
    text, variables = read_jinja(path, ("scene", "history"), _FIELD)
    included = read_included(path, text)
    for included_text in included.values():
        variables |= _variables_in(included_text)

    if needs_scene and "scene" not in variables:
        problem = "never uses the scene, so all prompts would be alike. Write {{ scene }} where it belongs"
        raise BadInput(f"{path} {problem}.", file=path, field=_FIELD)
    if needs_history and "history" not in variables:
        problem = "never uses history, but labeller.history is set. Add {% for step in history %}, or set it to 0"
        raise BadInput(f"{path} {problem}.", file=path, field=_FIELD)
    return _join_included(text, included)


def _join_included(text: str, included: Mapping[str, str]) -> str:
    """Append the texts of a template's included files to its own, as JSON in a Jinja comment."""
    if not included:
        return text
    as_json = json.dumps(included, sort_keys=True).replace("#", r"\u0023")  # so that no `#}` ends the comment early
    return text + _INCLUDED_FILES_COMMENT + as_json + " #}"


def _split_included(pinned: str) -> tuple[str, dict[str, str]]:
    """Split a pinned template into its own text, and the texts of its included files by name."""
    text, comment_start, comment = pinned.partition(_INCLUDED_FILES_COMMENT)
    if not comment_start:
        return text, {}
    return text, json.loads(comment.removesuffix("#}"))


def read_included(path: Path, text: str) -> dict[str, str]:
    """Return the text of each file that a template includes, imports or extends, at any depth, by its name.

    Every name is a built-in template's, or is relative to the folder of `path`.
    """
    included: dict[str, str] = {}
    unsearched = [(path, text)]
    while unsearched:
        file, file_text = unsearched.pop()
        for name in jinja2.meta.find_referenced_templates(JINJA.parse(file_text)):
            if name is None:
                raise BadInput(f"{file} includes a computed name. Write the name in quotes.", file=file, field=_FIELD)
            if name not in included:
                included_path = BUILT_IN_TEMPLATES.get(name, path.parent / name)
                included[name], _ = read_jinja(included_path, None, _FIELD)  # it sees its includer's variables too
                unsearched.append((included_path, included[name]))
    return included


def read_jinja(path: Path, known: Sequence[str] | None, field: str) -> tuple[str, set[str]]:
    """Return a Jinja file's text and the variables that it uses, which must be among the `known`, if those are given.

    `field` is the setting that errors blame.
    """
    # Editors differ on the final newline, and that must not cost a rebuild.
    text = read_typed_text(path, field=field).rstrip("\n")
    try:
        variables = _variables_in(text)
    except jinja2.TemplateSyntaxError as error:
        message = f"{path}, line {error.lineno}: {error.message} Fix the Jinja syntax."
        raise BadInput(message, file=path, field=field) from error

    if known and not variables.issubset(known):
        first_unknown = min(variables.difference(known))
        names = f"{', '.join(known[:-1])} and {known[-1]}"
        message = f"{path} uses {first_unknown}, but the only variables are {names}. Check the spelling."
        raise BadInput(message, file=path, field=field)
    return text, variables


def _variables_in(text: str) -> set[str]:
    return jinja2.meta.find_undeclared_variables(JINJA.parse(text))


def load_template(pinned: str, locations: plugins.Locations) -> Template:
    """Make a `Template` from a pinned Jinja text, or from the pinned name of a function.

    A function may have a `fixed_prefix` attribute. A Jinja text's prefix is the plain text that it starts with.
    """
    if not plugins.is_pinned(pinned):
        text, included = _split_included(pinned)
        return Template(_compile(text, included), _fixed_prefix_of(text, included), _FIELD)

    function = plugins.load(pinned, locations, _FIELD)
    name = f"{_FIELD} ({locations[pinned]})"
    fixed_prefix = getattr(function, "fixed_prefix", "")
    if not callable(function) or not isinstance(fixed_prefix, str):
        raise BadInput(f"{name} must be a function, and its fixed_prefix, if it has one, a string.", field=_FIELD)
    return Template(function, fixed_prefix, name)


def _compile(text: str, included: Mapping[str, str]) -> Callable[..., str]:
    """Compile Jinja text into a function of a scene and a history, whose errors quote the template's line."""
    sources = {_MAIN_FILE: text, **included}

    def load_source(name: str) -> tuple[str, str, None]:
        return sources[name], name, None  # Jinja puts the second, as a file's name, in tracebacks

    jinja = JINJA.overlay(loader=jinja2.FunctionLoader(load_source), finalize=_refuse_methods)
    compiled = jinja.get_template(_MAIN_FILE)

    def render(scene: Any, history: Sequence[Any] = ()) -> str:
        try:
            return compiled.render(scene=scene, history=history)
        except Exception as error:
            raise _rendering_error(error, sources) from error

    return render


def _rendering_error(error: Exception, sources: Mapping[str, str]) -> BadInput:
    """Make the error that quotes the innermost line of a template in `error`'s traceback."""
    template_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in sources]
    frame = template_frames[-1]
    lines = sources[frame.filename].split("\n")
    line = lines[(frame.lineno or 1) - 1].strip()
    return BadInput(
        f"{_FIELD} fails on a scene ({one_line(error)}). Fix line {frame.lineno} of {frame.filename}: {line}",
        field=_FIELD,
    )


def _refuse_methods(value: Any) -> Any:
    """Pass on a value that Jinja will print, unless it is a method, as `scene.items` is where the scene is a dict."""
    if inspect.isroutine(value):  # it would be printed with its address
        raise TypeError(f"{value.__name__} is a method. Call it, or write ['{value.__name__}'] for a key of that name")
    return value


def _fixed_prefix_of(text: str, included: Mapping[str, str]) -> str:
    """Return the plain text before a template's first tag, or the prefix of a file that it opens by including."""
    match JINJA.parse(text).body:
        case [jinja2.nodes.Include(template=jinja2.nodes.Const(value=name)), *_] if name in included:
            others = dict(included)
            first_file = others.pop(name)  # taken out, so that a file that includes itself is not followed forever
            return _fixed_prefix_of(first_file, others)

    prefix = ""
    for _, token_kind, token_text in JINJA.lex(text):
        if token_kind == "data":
            prefix += token_text
        elif not token_kind.startswith("comment"):
            break
    return prefix
