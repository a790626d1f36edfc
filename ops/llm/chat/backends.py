"""`load_chat_model` starts the back end that a chat model's settings name, and `CachedChatModel` keeps its replies.

A *back end* is the software that runs the model. A model's *role* is what it is asked to do: the `player` chooses
actions, a `writer` writes skills or what a labeller reads, and the `teacher` compares clips. The *home* is Craftline's
working folder.
"""

import functools
import pkgutil
from collections.abc import Sequence
from pathlib import Path

from ops.execution.settings import ExecutionSettings
from ops.llm.chat.settings import SECTIONS, ChatSettings, Role
from ops.llm.loading import execution_fields, get_or_load_model
from resources.files import sha256_of_json
from resources.models.chat_model import ChatModel, Question, Reply, ReplyStore, may_lack_its_answer
from resources.models.labeller import LabellerConfig
from resources.plugins import Locations

_BACKENDS = {  # named as text, so that only the one in use is imported
    "transformers": "resources.models.transformers_chat:TransformersChatModel",
    "vllm": "resources.models.vllm_labeller:VllmLabeller",
    "openai": "resources.models.openai_chat:OpenAiChatModel",
}


def load_chat_model(
    role: Role,
    spec: ChatSettings,
    locations: Locations,
    execution: ExecutionSettings,
    *,
    max_tokens: int = 1,
    fixed_prefix: str = "",
    section: str | None = None,
    keep: str | None = None,
) -> ChatModel:
    """Start a chat model, or return the loaded one if it is the same.

    A local model reads `fixed_prefix` once, for all the questions that start with it. `section` is where it is set,
    if that is not its role's usual section, and `keep` is the section of a loaded model that must stay beside it.
    """
    url = getattr(execution, f"{role}_url")
    config = LabellerConfig(
        model=locations.get(spec.model, spec.model),
        revision=spec.revision,
        layer=-1,
        pooling="last",
        chat=True,
        dtype=spec.dtype,
        width=0,  # no hidden state is read
        fixed_prefix=fixed_prefix,
        generate_tokens=max(max_tokens, 1),
        temperature=spec.temperature,
        role=role,
        may_think=spec.thinking is not False,
        section=section or SECTIONS[role],
        reads_images=getattr(spec, "inputs", None) == "image",  # only some roles' settings have this key
        **execution_fields(execution, url),
    )
    return get_or_load_model(pkgutil.resolve_name(_BACKENDS[spec.backend]), config, keep)


class CachedChatModel:
    """A `CachedChatModel` keeps every reply, so that nothing is asked twice and a replay needs no model.

    The model is loaded, or its endpoint called, only for a question that the home has no reply to.
    """

    def __init__(
        self,
        role: Role,
        spec: ChatSettings,
        locations: Locations,
        execution: ExecutionSettings,
        replies: Path,
        fixed_prefix: str = "",
    ) -> None:
        """Open this model's stored replies, which have a folder of their own under `replies`."""
        self._role = role
        self._spec = spec
        self._locations = locations
        self._execution = execution
        self._fixed_prefix = fixed_prefix

        model_digest = sha256_of_json(ChatSettings.part_of(spec).identity())
        self.store = ReplyStore(replies / model_digest[:24])

    @functools.cached_property
    def backend(self) -> ChatModel:
        """The back end is the model itself, which is started when this is first read."""
        return load_chat_model(
            self._role,
            self._spec,
            self._locations,
            self._execution,
            max_tokens=getattr(self._spec, "max_tokens", 1),  # only some roles' settings have this key
            fixed_prefix=self._fixed_prefix,
        )

    def try_out(self) -> None:
        """Start the model to see that it can be, unless it has stored replies, since a replay needs no model."""
        if self.store.is_empty:
            _ = self.backend

    def ask(self, questions: Sequence[Question]) -> list[Reply]:
        """Return a reply to each question. The model gets, in batches, only those that have no stored reply."""
        replies: dict[str, Reply] = {}
        unanswered: dict[str, Question] = {}
        for question in questions:
            reply = self._stored_reply(question)
            if reply is None:
                unanswered[question.key] = question
            else:
                replies[question.key] = reply

        to_ask = list(unanswered.values())
        batch_size = self._execution.label_batch_size
        for start in range(0, len(to_ask), batch_size):
            batch = to_ask[start : start + batch_size]
            for question, reply in zip(batch, self.backend.reply(batch), strict=True):
                replies[question.key] = self.store.put(question, reply)
        return [replies[question.key] for question in questions]

    def _stored_reply(self, question: Question) -> Reply | None:
        reply = self.store.get(question)
        if reply is not None and self._spec.backend == "openai" and may_lack_its_answer(question, reply):
            return None
        return reply
