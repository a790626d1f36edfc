"""A `Writer` has a chat model reply to prompts, and gives the part of each reply that the labeller reads.

A *labeller* is the model that turns a text into a vector. Replies may be paid for, so each is kept in the home as soon
as it arrives, and no question is ever asked twice. An *attempt* is one question about a prompt: where a reply lacks the
wanted part, the next attempt asks again with another seed.
"""

import functools
import itertools
import json
import re
import sys
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from ops.execution.settings import ExecutionSettings
from ops.llm.chat.backends import load_chat_model
from ops.llm.labels.settings import WRITER_SECTION, WriterSettings
from resources.errors import CraftlineError
from resources.files import sha256_of_json
from resources.models.chat_model import ChatModel, Question, Reply, may_lack_its_answer
from resources.models.labeller import Prompt
from resources.models.thinking import answer_in
from resources.plugins import Locations
from resources.store.label_cache import LabelCache

ATTEMPTS = 3  # at one prompt, in one run

_BATCHES_AT_ONCE = 4  # that a local model is given
_QUOTED_CHARACTERS = 300
_VETTED = "vetted"  # older kept replies lack this mark


class Writing(NamedTuple):
    """A `Writing` is the writer's answer to one prompt."""

    reply: str  # whole
    text: str  # the part that the labeller reads
    tokens: int  # read and written


def extract_part(reply: str, pattern: str | None) -> str:
    """Return the part of a reply that `labeller.extract` names, or "" if the reply lacks it.

    That is the pattern's group, or if it has none the line that follows it. A model's thinking is never searched.
    """
    answer = answer_in(reply)
    if pattern is None:
        return answer

    match = re.search(pattern, answer, re.MULTILINE)
    if match is None:
        return ""
    if match.re.groups:
        return (match[1] or "").strip()
    following = answer[match.end() :].lstrip("*_ \t\r\n")  # models put a marker in bold, or on a line of its own
    return following.partition("\n")[0].strip("*_ \t\r")


class _KeptReplies:
    """`_KeptReplies` are one writer's, by question. They are packed as the label cache is, but none is ever dropped."""

    def __init__(self, settings: WriterSettings, root: Path | None) -> None:
        self._lock = threading.Lock()
        self._in_memory: dict[str, bytes] = {}
        self._on_disk = None
        if root:
            model_digest = sha256_of_json(settings.without("max_tokens", "seed").identity())  # questions hold those two
            self._on_disk = LabelCache(root / model_digest[:24], max_bytes=sys.maxsize)

    def get(self, question: Question) -> Reply | None:
        with self._lock:
            stored = self._on_disk.get(question.key) if self._on_disk else self._in_memory.get(question.key)
        if not stored:
            return None
        text, tokens, *marks = json.loads(stored)
        return Reply(text, tokens, is_vetted=_VETTED in marks)

    def put(self, question: Question, reply: Reply) -> None:
        stored = json.dumps([reply.text, reply.tokens, _VETTED]).encode()
        with self._lock:
            if self._on_disk:
                self._on_disk.put_or_raise(question.key, stored)
            else:
                self._in_memory[question.key] = stored


class Writer:
    """A `Writer` is `labeller.writer` with its kept replies. The model is started only if a prompt has no reply yet."""

    def __init__(
        self,
        settings: WriterSettings,
        extract: str | None,
        locations: Locations,
        execution: ExecutionSettings,
        replies: Path | None,
        fixed_prefix: str = "",
    ) -> None:
        """Open the replies that are kept under `replies`. A local model reads `fixed_prefix` once for all prompts."""
        self._settings = settings
        self._extract = extract
        self._locations = locations
        self._execution = execution
        self._fixed_prefix = fixed_prefix
        self._replies = _KeptReplies(settings, replies)

    def write(self, prompts: Sequence[str]) -> list[Writing]:
        """Return a writing for each prompt, in order."""
        by_prompt = dict(self.write_as_completed(prompts))
        return [by_prompt[prompt] for prompt in prompts]

    def write_as_completed(self, prompts: Sequence[str]) -> Generator[tuple[str, Writing]]:
        """Yield each distinct prompt with its writing, as soon as that is ready."""
        unanswered = []
        for prompt in dict.fromkeys(prompts):
            writing = self.kept_writing(prompt)
            if writing:
                yield prompt, writing
            else:
                unanswered.append(prompt)
        if not unanswered:
            return

        if self._settings.backend == "openai":
            yield from self._ask_endpoint(self._model, unanswered)
        else:
            size = _BATCHES_AT_ONCE * self._execution.label_batch_size
            for start in range(0, len(unanswered), size):
                yield from self._ask(self._model, unanswered[start : start + size]).items()

    def kept_writing(self, prompt: str) -> Writing | None:
        """Return the writing that the kept replies give for a prompt, or None if the model would have to be asked."""
        for attempt, reply in enumerate(self._kept_replies(prompt)):
            if self._settings.backend == "openai" and may_lack_its_answer(self._question(prompt, attempt), reply):
                continue
            writing = self._writing_of(reply)
            if writing:
                return writing
        return None

    @functools.cached_property
    def _model(self) -> ChatModel:
        return load_chat_model(
            "writer",
            self._settings,
            self._locations,
            self._execution,
            max_tokens=self._settings.max_tokens,
            fixed_prefix=self._fixed_prefix,
            section=WRITER_SECTION,
            keep="labeller",
        )

    def _ask_endpoint(self, model: ChatModel, prompts: Sequence[str]) -> Iterator[tuple[str, Writing]]:
        """Keep `execution.request_concurrency` requests in flight, so that a slow one holds up no other."""
        pool = ThreadPoolExecutor(self._execution.request_concurrency)
        try:
            for future in as_completed([pool.submit(self._ask, model, [prompt]) for prompt in prompts]):
                yield from future.result().items()
        finally:
            pool.shutdown(cancel_futures=True)  # it waits for those in flight, which are paid for

    def _ask(self, model: ChatModel, prompts: Sequence[str]) -> dict[str, Writing]:
        """Ask the model about a batch of prompts, again for any whose reply lacks the part, and keep every reply."""
        writings = {prompt: self.kept_writing(prompt) for prompt in prompts}  # another step may just have asked
        for _ in range(ATTEMPTS if self._settings.temperature else 1):  # a greedy writer would only repeat itself
            unanswered = [prompt for prompt, writing in writings.items() if writing is None]
            if not unanswered:
                break
            questions = [self._question(prompt, attempt=len(list(self._kept_replies(prompt)))) for prompt in unanswered]
            for question, reply in zip(questions, model.reply(questions), strict=True):
                self._replies.put(question, reply)
                writings[question.text] = self._writing_of(reply)

        answered = {}
        for prompt, writing in writings.items():
            if writing is None:
                raise self._missing_part_error(prompt)
            answered[prompt] = writing
        return answered

    def _writing_of(self, reply: Reply) -> Writing | None:
        whole = reply.text.encode(errors="replace").decode()  # JSON can hold half of a character, and Parquet can't
        text = extract_part(whole, self._extract)
        return Writing(whole, text, reply.tokens) if text else None

    def _kept_replies(self, prompt: str) -> Iterator[Reply]:
        """Yield the reply to each attempt at a prompt so far."""
        for attempt in itertools.count():
            reply = self._replies.get(self._question(prompt, attempt))
            if reply is None:
                return
            yield reply

    def _question(self, prompt: str, attempt: int) -> Question:
        seed = (Prompt(prompt).seed(self._settings.seed) + attempt) % 2**31  # some endpoints take only 32 signed bits
        return Question(prompt, seed, self._settings.max_tokens)

    def _missing_part_error(self, prompt: str) -> CraftlineError:
        replies = [reply.text for reply in self._kept_replies(prompt)]
        quoted = f" The last was {replies[-1][:_QUOTED_CHARACTERS]!r}." if replies else ""
        advice = (
            "Every reply so far is kept, and running again asks again for this prompt alone. If that never helps, "
            f"change the template, or raise the max_tokens or temperature of {WRITER_SECTION}. "
            "Every reply is then written again."
        )
        if self._extract is None:
            return CraftlineError(
                f"The writer's replies to one prompt were empty.{quoted} {advice}", field=WRITER_SECTION
            )
        problem = f"labeller.extract is {self._extract!r}, and no reply to one prompt had such a part."
        return CraftlineError(f"{problem}{quoted} {advice}", field="labeller.extract")
