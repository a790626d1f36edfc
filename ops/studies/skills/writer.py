"""Putting one skill's questions to the model, within the budget of tokens."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from ops.envs.craftax.layout import Layout
from ops.llm.chat.cached import CachedChatModel
from ops.llm.text.template import JINJA
from ops.randomness import key_for
from ops.studies.skills.record import Exchange, SkillRecord
from ops.studies.skills.settings import Authoring
from ops.studies.skills.state import out_of_sight, thing_names, value_names
from resources.errors import BadInput, one_line
from resources.models.chat_model import Question

# Each question, and what its template is given besides the game and the skills so far.
IN_WORDS: dict[str, tuple[str, ...]] = {"propose": (), "analyse": ("code", "episodes")}
IN_CODE: dict[str, tuple[str, ...]] = {
    "write": ("proposal",),
    "repair": ("code", "error"),
    "refine": ("code", "analysis"),
}


class OutOfTokens(Exception):
    pass


@dataclass(frozen=True)
class Writer:
    settings: Authoring
    chat: CachedChatModel
    layout: Layout
    earlier: Sequence[SkillRecord]
    record: SkillRecord  # each exchange is added to it
    seed: int

    def ask(self, purpose: str, **about: str) -> str:
        """Raises `OutOfTokens` once the budget is spent. The last reply can go over it."""
        if sum(record.tokens for record in (*self.earlier, self.record)) >= self.settings.token_budget:
            raise OutOfTokens
        prompt = compose(self.settings.templates, purpose, self.layout, self.earlier, about)
        # A seed for each place in the run, so that the same failure twice can get two different repairs.
        seed = int(key_for("skill writer", self.seed, len(self.earlier), len(self.record.exchanges))[0]) >> 1
        longest = max(self.settings.writer.max_tokens // (4 if purpose in IN_WORDS else 1), 1)
        [reply] = self.chat.ask([Question(prompt, seed, longest)])
        self.record.exchanges.append(Exchange(purpose=purpose, prompt=prompt, reply=reply.text, tokens=reply.tokens))
        return without_thinking(reply.text)


def compose(
    templates: Mapping[str, str], purpose: str, layout: Layout, earlier: Sequence[SkillRecord], about: Mapping[str, str]
) -> str:
    variables: dict[str, Any] = {
        "skills": [record for record in earlier if record.name],
        "values": value_names(layout),
        "things": [name for name in thing_names(layout) if not name.startswith(("unused", "invalid", "none"))],
        "out_of_sight": out_of_sight(layout),
    }
    try:
        template = JINJA.overlay(loader=jinja2.DictLoader(templates), cache_size=0).get_template(f"{purpose}.jinja")
        return template.render(**variables, **about)
    except Exception as error:
        field = "skills.templates"
        raise BadInput(f"{field}: {purpose}.jinja fails ({one_line(error)}). Fix it.", field=field) from error


def without_thinking(reply: str) -> str:
    return reply.rpartition("</think>")[2].strip()


def code_in(reply: str) -> str:
    """The last fenced block that has TASKS, or else the last one, or else the whole reply."""
    blocks = re.findall(r"```[^\n`]*\n(.*?)(?:```|\Z)", reply, re.DOTALL) or [reply]
    return ([block for block in blocks if "TASKS" in block] or blocks)[-1].strip() + "\n"
