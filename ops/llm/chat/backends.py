"""Starting the back end that a chat model's settings name."""

import functools
import pkgutil
from collections.abc import Sequence
from pathlib import Path

from ops.execution.settings import ExecutionSettings
from ops.llm.chat.settings import SECTIONS, ChatSettings, Role
from ops.llm.labels.backends import get_or_load_model, hardware_of
from resources.files import sha256_of_json
from resources.models.chat_model import ChatModel, Question, Reply, ReplyStore
from resources.models.labeller import LabellerConfig
from resources.plugins import Locations

BACKENDS = {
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
) -> ChatModel:
    config = LabellerConfig(
        model=locations.get(spec.model, spec.model),
        revision=spec.revision,
        layer=-1,
        pooling="last",
        chat=True,
        dtype=spec.dtype,
        width=0,  # no state is read
        fixed_prefix=fixed_prefix,
        generate_tokens=max(max_tokens, 1),
        temperature=spec.temperature,
        role=role,
        section=SECTIONS[role],
        reads_images=dict(spec).get("inputs") == "image",
        **hardware_of(execution, getattr(execution, f"{role}_url")),
    )
    return get_or_load_model(pkgutil.resolve_name(BACKENDS[spec.backend]), config)


# A chat model whose every reply is kept, so that it is asked nothing twice and a run can be replayed without it.


class CachedChatModel:
    """The model is loaded, or its endpoint called, only for a question that the home has no reply to."""

    def __init__(
        self,
        role: Role,
        spec: ChatSettings,
        locations: Locations,
        execution: ExecutionSettings,
        replies: Path,
        fixed_prefix: str = "",
    ) -> None:
        """A local model reads `fixed_prefix` once, for all the questions that start with it."""
        self._fixed_prefix = fixed_prefix
        self._role = role
        self._spec = spec
        self._locations = locations
        self._execution = execution
        self.store = ReplyStore(replies / sha256_of_json(ChatSettings.part_of(spec).identity())[:24])

    @functools.cached_property
    def backend(self) -> ChatModel:
        max_tokens = dict(self._spec).get("max_tokens", 1)
        return load_chat_model(
            self._role,
            self._spec,
            self._locations,
            self._execution,
            max_tokens=max_tokens,
            fixed_prefix=self._fixed_prefix,
        )

    def try_out(self) -> None:
        """Starts the model, unless this may be a replay, which needs none."""
        if self.store.is_empty:
            _ = self.backend

    def ask(self, questions: Sequence[Question]) -> list[Reply]:
        known = {question.key: reply for question in questions if (reply := self._recall(question))}
        missing = list({question.key: question for question in questions if question.key not in known}.values())
        for start in range(0, len(missing), self._execution.label_batch_size):
            batch = missing[start : start + self._execution.label_batch_size]
            for question, reply in zip(batch, self.backend.reply(batch), strict=True):
                known[question.key] = self.store.put(question, reply)
        return [known[question.key] for question in questions]

    def _recall(self, question: Question) -> Reply | None:
        reply = self.store.get(question)
        return reply if reply and (reply.text or self._spec.backend != "openai") else None  # it may have been cut off
