"""The chat back ends that apply a chat template themselves decide here when a reasoning model may think.

A *constrained* reply must be one of some choices, or JSON, from its first token on. That leaves no room for a thought,
so it is asked for with thinking off. So is any other reply whose thought has used up its tokens.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from resources.models.chat_model import Question, Reply
from resources.models.prompt_format import PromptFormat
from resources.models.thinking import THOUGHT_START, is_mid_thought


class Draft(NamedTuple):
    """A `Draft` is what a model wrote for one question, which may hold no answer."""

    reply: Reply
    is_cut_off: bool  # by the question's limit on tokens


WriteDrafts = Callable[[Sequence[Question], PromptFormat], list[Draft]]
"""It has the model reply to questions, which are put to it in the given format."""


def replies_with_answers(
    questions: Sequence[Question], prompt_format: PromptFormat, write: WriteDrafts, *, may_think: bool
) -> list[Reply]:
    """Return a reply to each question, of which none was forced into the place of a thought or cut off by one."""
    thinking_rows = []
    if may_think and prompt_format.thinking != "none":
        thinking_rows = [row for row, question in enumerate(questions) if not question.is_constrained]

    replies: dict[int, Reply] = {}
    lost_tokens: dict[int, int] = {}
    for row, draft in _drafts_by_row(questions, thinking_rows, prompt_format, write).items():
        text = draft.reply.text
        if prompt_format.thinking == "opened by the template":
            text = f"{THOUGHT_START}\n{text}"
        if is_mid_thought(text) or (draft.is_cut_off and THOUGHT_START in text):
            lost_tokens[row] = draft.reply.tokens
        else:
            replies[row] = draft.reply._replace(text=text)

    other_rows = [row for row in range(len(questions)) if row not in replies]
    for row, draft in _drafts_by_row(questions, other_rows, prompt_format.without_thinking, write).items():
        replies[row] = draft.reply._replace(tokens=draft.reply.tokens + lost_tokens.get(row, 0))
    return [replies[row] for row in range(len(questions))]


def _drafts_by_row(
    questions: Sequence[Question], rows: Sequence[int], prompt_format: PromptFormat, write: WriteDrafts
) -> dict[int, Draft]:
    if not rows:
        return {}
    return dict(zip(rows, write([questions[row] for row in rows], prompt_format), strict=True))
