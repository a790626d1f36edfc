"""The `Writer` puts one skill's questions to a chat model, and the `CodeAuthor` uses it to get a module as code.

A skill's *module* is source code whose `TASKS` lists the tasks that the agent does in order, with their rewards. A
`Chain` is such a module once it is parsed. In the study's other form, "structured", the model writes no code, and only
chooses from *menus*, which are the options of a JSON schema.
"""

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
from ops.studies.skills.language import ModuleRejected
from ops.studies.skills.library import TEMPLATES_FIELD
from ops.studies.skills.record import Exchange, SkillFailed, SkillRecord, SuccessTest
from ops.studies.skills.settings import Authoring
from ops.studies.skills.state import out_of_sight, real_things, value_names
from resources.errors import BadInput, one_line
from resources.models.chat_model import Question
from resources.models.thinking import answer_in

_ANSWERED_IN_CODE = ("write", "repair", "refine")  # their replies may be four times as long as the others'


class OutOfTokens(Exception):
    """The study has spent `skills.token_budget`, so the model is asked nothing more."""


@dataclass(frozen=True)
class Writer:
    """A `Writer` asks the model about one skill, within the study's budget of tokens, and records each exchange."""

    settings: Authoring
    chat: CachedChatModel
    layout: Layout
    earlier_records: Sequence[SkillRecord]
    record: SkillRecord  # of this skill; each exchange is added to it
    seed: int

    def ask(self, purpose: str, schema: dict[str, Any] | None = None, **variables: Any) -> str:
        """Ask the question whose template is named `purpose`, and return the reply without the model's thinking.

        It raises `OutOfTokens` once the budget is spent. The last reply can go over the budget.
        """
        assert self.settings.writer
        spent_tokens = sum(record.tokens for record in (*self.earlier_records, self.record))
        if spent_tokens >= self.settings.token_budget:
            raise OutOfTokens

        prompt = render_prompt(self.settings.templates, purpose, self.layout, self.earlier_records, variables)
        max_tokens = self.settings.writer.max_tokens
        if purpose not in _ANSWERED_IN_CODE:
            max_tokens = max(max_tokens // 4, 1)
        seed = self._next_seed(is_from_menus=bool(schema))

        [reply] = self.chat.ask([Question(prompt, seed, max_tokens, schema=schema)])
        self.record.exchanges.append(Exchange(purpose=purpose, prompt=prompt, reply=reply.text, tokens=reply.tokens))
        return answer_in(reply.text)

    def choose(self, purpose: str, schema: dict[str, Any], **variables: Any) -> Any:
        """Ask a question whose answer is JSON, and raise `SkillFailed` unless the answer fits `schema`."""
        reply = self.ask(purpose, schema, **variables)
        try:
            answer = json.loads(reply)
            jsonschema.validate(answer, schema)
        except (ValueError, jsonschema.ValidationError):
            fix = "Raise skills.writer.max_tokens, or use an endpoint that follows a JSON schema."
            raise SkillFailed(f"Its reply to {purpose} was not from the menus. {fix}") from None
        return answer

    def _next_seed(self, *, is_from_menus: bool) -> int:
        """Return the sampling seed of the next question."""
        if is_from_menus:
            # The same question comes up for many skills. It keeps its seed, and so its answer, until a skill fails.
            failures = [record for record in self.earlier_records if record.status == "failed"]
            key = key_for("skill writer", self.seed, len(failures))
        else:
            # Each place in the run has its own seed, so that the same fault twice can get two different repairs.
            key = key_for("skill writer", self.seed, len(self.earlier_records), len(self.record.exchanges))
        return int(key[0]) >> 1  # 31 bits


def open_writer_chat(settings: Authoring, layout: Layout, job: Job[Any] | Trial[Any]) -> CachedChatModel:
    """Return the writer's chat model, whose replies are cached on disk."""
    assert settings.writer
    fixed_prefix = ""  # a local model reads this once, for all the prompts that start with it
    if settings.form == "structured":
        fixed_prefix = render_prompt(settings.templates, "examples", layout, [], {})
    return CachedChatModel("writer", settings.writer, job.locations, job.execution, job.store.replies, fixed_prefix)


def render_prompt(
    templates: Mapping[str, str],
    purpose: str,
    layout: Layout,
    earlier_records: Sequence[SkillRecord],
    variables: Mapping[str, Any],
) -> str:
    """Fill in the template named `purpose` with the skills so far, the game's names, and `variables`."""
    common_variables: dict[str, Any] = {
        "skills": [record for record in earlier_records if record.name],
        "values": value_names(layout),
        "things": real_things(layout),
        "out_of_sight": out_of_sight(layout),
    }
    try:
        environment = JINJA.overlay(loader=jinja2.DictLoader(templates), cache_size=0)
        return environment.get_template(f"{purpose}.jinja").render(**common_variables, **variables)
    except Exception as error:
        problem = f"{purpose}.jinja fails ({one_line(error)}). Fix it."
        raise BadInput(f"{TEMPLATES_FIELD}: {problem}", field=TEMPLATES_FIELD) from error


@dataclass(frozen=True)
class CodeAuthor:
    """A `CodeAuthor` has the model write a skill's module as free-form code, which takes a large enough model."""

    writer: Writer
    accept: Callable[[str], Chain]  # checks a module's source, and may raise `ModuleRejected`

    def write(self) -> Chain:
        """Have the model propose the next skill and write its module, and return that module's chain."""
        proposal = self.writer.ask("propose")
        reply = self.writer.ask("write", proposal=proposal)
        return self._accept_with_repairs(extract_code(reply))

    def revise(self, chain: Chain, trial: SuccessTest) -> Chain | None:
        """Show the model how a brief training went, and return its corrected chain, or None if it keeps the module."""
        code = chain.module.source
        analysis = self.writer.ask("analyse", code=code, episodes=trial.words, facts=trial.facts)
        reply = self.writer.ask("refine", code=code, analysis=analysis)

        new_code = extract_code(reply)
        has_module = "TASKS" in reply
        if not has_module or new_code == code:
            return None
        return self._accept_with_repairs(new_code)

    def _accept_with_repairs(self, code: str) -> Chain:
        """Send rejected code back to the model with its error, up to `skills.retries` times."""
        for _ in range(self.writer.settings.retries):
            try:
                return self.accept(code)
            except ModuleRejected as error:
                code = extract_code(self.writer.ask("repair", code=code, error=str(error)))
        return self.accept(code)


def extract_code(reply: str) -> str:
    """Return the reply's last fenced block that has TASKS, or else its last block, or else the whole reply."""
    blocks = re.findall(r"```[^\n`]*\n(.*?)(?:```|\Z)", reply, re.DOTALL)
    blocks_with_tasks = [block for block in blocks if "TASKS" in block]
    if blocks_with_tasks:
        code = blocks_with_tasks[-1]
    elif blocks:
        code = blocks[-1]
    else:
        code = reply
    return code.strip() + "\n"
