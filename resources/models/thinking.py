"""A reasoning model writes a *thought* before its answer, between `<think>` and `</think>`.

Its chat template may have a switch for that, and may write the opening tag itself. What a template does is found here,
without importing transformers, so that the planner can ask too.
"""

import re
from collections.abc import Callable
from typing import Literal

THOUGHT_START = "<think>"
THOUGHT_END = "</think>"
NO_THINKING = {"enable_thinking": False}  # for a chat template, which ignores it if it has no such switch

Thinking = Literal["none", "opened by the model", "opened by the template"]
"""A model's `Thinking` says whether a thought comes first in its replies by default, and who writes its opening tag."""

Render = Callable[..., str]
"""A `Render` gives one prompt in a chat template. Its keyword arguments are further variables for the template."""

_TRAINING_MARK = re.compile(r"{%[-+]?\s*(end)?generation\s*[-+]?%}")  # transformers' own tag, which writes nothing


def is_mid_thought(reply: str) -> bool:
    """Say whether a reply ends inside a thought."""
    return reply.count(THOUGHT_START) > reply.count(THOUGHT_END)


def answer_in(reply: str) -> str:
    """Return what a reply says after any thought. That is nothing if it ends inside one."""
    if is_mid_thought(reply):
        return ""
    return reply.rpartition(THOUGHT_END)[2].strip()


def opens_a_thought(rendered_prompt: str) -> bool:
    """Say whether a prompt, in its chat template, leaves the model inside a thought."""
    return rendered_prompt.rstrip().endswith(THOUGHT_START)


def render_without_thinking(render: Render) -> str:
    """Render a prompt so that the model's next token begins its answer."""
    rendered_prompt = render(**NO_THINKING)
    if opens_a_thought(rendered_prompt):  # it has no switch, so the thought is closed while it is empty
        return f"{rendered_prompt}\n{THOUGHT_END}\n\n"
    return rendered_prompt


def thinking_of(render: Render) -> Thinking:
    """Find how a model thinks, from what its chat template makes of a prompt."""
    usual_prompt = render()
    if opens_a_thought(usual_prompt):
        return "opened by the template"
    return "none" if usual_prompt == render_without_thinking(render) else "opened by the model"


def thinking_of_template(source: str) -> Thinking:
    """Find how a model thinks, from the text of its chat template."""
    if "think" not in source:
        return "none"
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    variables = {
        "messages": [{"role": "user", "content": "Hello."}],
        "add_generation_prompt": True,
        "tools": None,
        "bos_token": "",
        "eos_token": "",
        "strftime_now": str,
    }
    try:
        return thinking_of(environment.from_string(_TRAINING_MARK.sub("", source), variables).render)
    except (TemplateError, TypeError):
        # It speaks of thinking, and needs more than this gives it. This answer trusts none of its earlier replies.
        return "opened by the template"
