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
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import jinja2.meta
import jinja2.nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ops.display.text import listed
from ops.llm.text.settings import TEMPLATE_FIELD
from resources import plugins
from resources.errors import BadInput, CraftlineError, one_line
from resources.files import read_typed_text

BUILT_IN_TEMPLATES = {
    name: Path(__file__).with_name("templates") / f"{name}.jinja"
    for name in ("full", "brief", "plain", "caption", "instruction")
}
JINJA = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)

_VARIABLES = ("scene", "history", "future", "instruction")
_PROMPTS_MADE_TWICE = 32
_MAIN_FILE = "its file"  # what errors call a template, which is pinned by its text, without its path
_INCLUDED_FILES_COMMENT = "{# included files: "  # a pinned template ends with their texts in this comment, as JSON

_FUTURE_IN_PLAY = "uses future, which a policy in play can never get. Write it from the scene alone"
_UNUSED_VARIABLE_PROBLEMS = {
    "scene": "never uses the scene, so all prompts would be alike. Write {{ scene }} where it belongs",
    "history": "never uses history, but labeller.history is set. Add {% for step in history %}, or set it to 0",
    "future": "never uses future, but labeller.future is set. Add {% for step in future %}, or set it to 0",
    "instruction": "never uses instruction, so nothing could be asked. Write {{ instruction }} where it belongs",
}


class TemplateInput(NamedTuple):
    """A `TemplateInput` is all that one prompt is written from."""

    scene: Any
    history: Sequence[Any] | None = None  # None unless `labeller.history` is set
    future: Sequence[Any] | None = None  # only a stored step can have one
    instruction: str = ""  # what the policy is asked to do, if anything


class Template:
    """A `Template` makes prompts, and checks each. Its first few are made twice, and must come out the same."""

    def __init__(self, write: Callable[[TemplateInput], Any], fixed_prefix: str, name: str, field: str) -> None:
        """Wrap a function that writes one prompt. `name` is what errors call it, and `field` the setting they blame."""
        self.fixed_prefix = fixed_prefix  # what every prompt starts with; the model reads it once
        self._write = write
        self._name = name
        self._field = field
        self._repeats_left = _PROMPTS_MADE_TWICE

    def render(self, inputs: Sequence[TemplateInput]) -> list[str]:
        """Return a prompt for each input."""
        repeated_inputs = _copy_if_possible(inputs[: self._repeats_left])

        prompts = [self._make_prompt(template_input) for template_input in inputs]

        for template_input, prompt in zip(repeated_inputs, prompts, strict=False):
            self._require_same(prompt, self._make_prompt(template_input))
        self._repeats_left = max(self._repeats_left - len(repeated_inputs), 0)
        return prompts

    def _make_prompt(self, template_input: TemplateInput) -> str:
        try:
            prompt = self._write(template_input)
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
        return BadInput(f"{self._name} {problem}.", field=self._field)


def _copy_if_possible(inputs: Sequence[TemplateInput]) -> Sequence[TemplateInput]:
    """Copy the inputs that will be used again, since a template may change what it is given."""
    try:
        return copy.deepcopy(inputs)
    except Exception:  # noqa: BLE001 (a scene can be any object, such as one that holds a lock)
        return inputs


def read_template(
    name_or_path: str,
    *,
    field: str = TEMPLATE_FIELD,
    needs: Collection[str] = ("scene",),
    is_for_play: bool = False,
) -> str:
    """Return the pinned text of a built-in template or a Jinja file, which also holds the files that it includes.

    It is refused unless it uses each variable that it `needs`, and also if it uses a `future` that it won't get.
    """
    path = BUILT_IN_TEMPLATES.get(name_or_path, Path(name_or_path))
    text, variables = read_jinja(path, _VARIABLES, field)
    included = read_included(path, text, field)
    for included_text in included.values():
        variables |= _variables_in(included_text)

    problem = None
    for variable in needs:
        if variable not in variables:
            problem = _UNUSED_VARIABLE_PROBLEMS[variable]
    if "future" in variables and "future" not in needs:
        problem = (
            _FUTURE_IN_PLAY if is_for_play else "uses future, but labeller.future is 0. Set it to a number of steps"
        )
    if problem:
        raise BadInput(f"{path} {problem}.", file=path, field=field)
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


def read_included(path: Path, text: str, field: str = TEMPLATE_FIELD) -> dict[str, str]:
    """Return the text of each file that a template includes, imports or extends, at any depth, by its name.

    Every name is a built-in template's, or is relative to the folder of `path`.
    """
    included: dict[str, str] = {}
    unsearched = [(path, text)]
    while unsearched:
        file, file_text = unsearched.pop()
        for name in jinja2.meta.find_referenced_templates(JINJA.parse(file_text)):
            if name is None:
                raise BadInput(f"{file} includes a computed name. Write the name in quotes.", file=file, field=field)
            if name not in included:
                included_path = BUILT_IN_TEMPLATES.get(name, path.parent / name)
                included[name], _ = read_jinja(included_path, None, field)  # it sees its includer's variables too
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
        message = f"{path} uses {first_unknown}, but the only variables are {listed(known)}. Check the spelling."
        raise BadInput(message, file=path, field=field)
    return text, variables


def _variables_in(text: str) -> set[str]:
    return jinja2.meta.find_undeclared_variables(JINJA.parse(text))


def load_template(pinned: str, locations: plugins.Locations, field: str = TEMPLATE_FIELD) -> Template:
    """Make a `Template` from a pinned Jinja text, or from the pinned name of a function.

    A function may have a `fixed_prefix` attribute. A Jinja text's prefix is the plain text that it starts with.
    """
    if not plugins.is_pinned(pinned):
        text, included = _split_included(pinned)
        return Template(_compile(text, included, field), _fixed_prefix_of(text, included), field, field)

    function = plugins.load(pinned, locations, field)
    name = f"{field} ({locations[pinned]})"
    fixed_prefix = getattr(function, "fixed_prefix", "")
    if not callable(function) or not isinstance(fixed_prefix, str):
        raise BadInput(f"{name} must be a function, and its fixed_prefix, if it has one, a string.", field=field)
    return Template(_calling(function, name, field), fixed_prefix, name, field)


def _calling(function: Callable[..., Any], name: str, field: str) -> Callable[[TemplateInput], Any]:
    """Return what calls a user's function: with the scene and any history, and by name with the other variables."""
    try:
        parameters = dict(inspect.signature(function).parameters)
    except ValueError:  # a built-in such as `str` states none
        parameters = {}
    needs_future = "future" in parameters and parameters["future"].default is inspect.Parameter.empty

    def write(template_input: TemplateInput) -> Any:
        arguments = [template_input.scene]
        if template_input.history is not None:
            arguments.append(template_input.history)

        named_arguments: dict[str, Any] = {}
        if template_input.future is not None:
            named_arguments["future"] = template_input.future
        elif needs_future:
            advice = "Only labeller.template can have one, for stored steps, and only if labeller.future is set"
            raise BadInput(f"{name} takes a future, which it can't be given. {advice}.", field=field)
        if "instruction" in parameters:
            named_arguments["instruction"] = template_input.instruction
        return function(*arguments, **named_arguments)

    return write


def _compile(text: str, included: Mapping[str, str], field: str) -> Callable[[TemplateInput], str]:
    """Compile Jinja text into a function whose errors quote the template's line."""
    sources = {_MAIN_FILE: text, **included}

    def load_source(name: str) -> tuple[str, str, None]:
        return sources[name], name, None  # Jinja puts the second, as a file's name, in tracebacks

    jinja = JINJA.overlay(loader=jinja2.FunctionLoader(load_source), finalize=_refuse_methods)
    compiled = jinja.get_template(_MAIN_FILE)

    def write(template_input: TemplateInput) -> str:
        scene, history, future, instruction = template_input
        variables = {"scene": scene, "history": history or (), "instruction": instruction}
        if future is not None:
            variables["future"] = future
        try:
            return compiled.render(variables)
        except CraftlineError:  # from the game or a measure, which a future calls when it is first read
            raise
        except Exception as error:
            raise _rendering_error(error, sources, field) from error

    return write


def _rendering_error(error: Exception, sources: Mapping[str, str], field: str) -> BadInput:
    """Make the error that quotes the innermost line of a template in `error`'s traceback."""
    template_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in sources]
    frame = template_frames[-1]
    lines = sources[frame.filename].split("\n")
    line = lines[(frame.lineno or 1) - 1].strip()
    return BadInput(
        f"{field} fails on a scene ({one_line(error)}). Fix line {frame.lineno} of {frame.filename}: {line}",
        field=field,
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
