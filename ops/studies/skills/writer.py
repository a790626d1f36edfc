"""Putting one skill's questions to the model, within the budget of tokens."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import jsonschema

from ops.envs.craftax.layout import Layout
from ops.job import Job, Trial
from ops.llm.chat.backends import CachedChatModel
from ops.llm.text.template import JINJA
from ops.randomness import key_for
from ops.studies.skills.chain import Chain
from ops.studies.skills.language import Rejected
from ops.studies.skills.record import Exchange, Failed, SkillRecord, SuccessTest
from ops.studies.skills.settings import Authoring
from ops.studies.skills.state import out_of_sight, real_things, value_names
from resources.errors import BadInput, one_line
from resources.models.chat_model import Question

_IN_CODE = ("write", "repair", "refine")  # their replies may be four times as long as the others'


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

    def ask(self, purpose: str, schema: dict[str, Any] | None = None, **about: Any) -> str:
        """Raises `OutOfTokens` once the budget is spent. The last reply can go over it."""
        assert self.settings.writer
        if sum(record.tokens for record in (*self.earlier, self.record)) >= self.settings.token_budget:
            raise OutOfTokens
        prompt = compose(self.settings.templates, purpose, self.layout, self.earlier, about)
        # A seed for each place in the run, so that the same failure twice can get two different repairs.
        place = [len(self.earlier), len(self.record.exchanges)]
        if schema:  # but a goal is stated many times, and only a failure is a reason to think again
            place = [sum(record.status == "failed" for record in self.earlier)]
        seed = int(key_for("skill writer", self.seed, *place)[0]) >> 1
        longest = max(self.settings.writer.max_tokens // (1 if purpose in _IN_CODE else 4), 1)
        [reply] = self.chat.ask([Question(prompt, seed, longest, schema=schema)])
        self.record.exchanges.append(Exchange(purpose=purpose, prompt=prompt, reply=reply.text, tokens=reply.tokens))
        return without_thinking(reply.text)

    def choose(self, purpose: str, schema: dict[str, Any], **about: Any) -> Any:
        reply = self.ask(purpose, schema, **about)
        try:
            jsonschema.validate(answer := json.loads(reply), schema)
        except (ValueError, jsonschema.ValidationError):
            fix = "Raise skills.writer.max_tokens, or use an endpoint that follows a JSON schema."
            raise Failed(f"Its reply to {purpose} was not from the menus. {fix}") from None
        return answer


def chat_for(settings: Authoring, layout: Layout, job: Job[Any] | Trial[Any]) -> CachedChatModel:
    assert settings.writer
    opening = compose(settings.templates, "examples", layout, [], {}) if settings.form == "structured" else ""
    return CachedChatModel("writer", settings.writer, job.locations, job.execution, job.store.replies, opening)


def compose(
    templates: Mapping[str, str], purpose: str, layout: Layout, earlier: Sequence[SkillRecord], about: Mapping[str, Any]
) -> str:
    variables: dict[str, Any] = {
        "skills": [record for record in earlier if record.name],
        "values": value_names(layout),
        "things": real_things(layout),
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


# Writing a skill as free-form code, for a model that is large enough.


@dataclass(frozen=True)
class CodeAuthor:
    writer: Writer
    accept: Callable[[str], Chain]

    def write(self) -> Chain:
        return self._repaired(code_in(self.writer.ask("write", proposal=self.writer.ask("propose"))))

    def revise(self, chain: Chain, trial: SuccessTest) -> Chain | None:
        code = chain.module.source
        analysis = self.writer.ask("analyse", code=code, episodes=trial.words, facts=trial.facts)
        reply = self.writer.ask("refine", code=code, analysis=analysis)
        return None if "TASKS" not in reply or code_in(reply) == code else self._repaired(code_in(reply))

    def _repaired(self, code: str) -> Chain:
        for _ in range(self.writer.settings.retries):
            try:
                return self.accept(code)
            except Rejected as error:
                code = code_in(self.writer.ask("repair", code=code, error=str(error)))
        return self.accept(code)


def code_in(reply: str) -> str:
    """The last fenced block that has TASKS, or else the last one, or else the whole reply."""
    blocks = re.findall(r"```[^\n`]*\n(.*?)(?:```|\Z)", reply, re.DOTALL) or [reply]
    return ([block for block in blocks if "TASKS" in block] or blocks)[-1].strip() + "\n"
