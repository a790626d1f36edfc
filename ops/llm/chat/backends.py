"""Starting the back end that a chat model's settings name."""

import pkgutil

from ops.execution.settings import ExecutionSettings
from ops.llm.chat.settings import SECTIONS, ChatSettings, Role
from ops.llm.labels.backends import get_or_load_model, hardware_of
from resources.models.chat_model import ChatModel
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
