"""How a prompt is put to a model. Every back end that tokenises does it this way, so that they agree."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from typing import Any

from resources.errors import BadInput, one_line
from resources.models.labeller import LabellerConfig
from resources.models.revisions import where_from
from resources.models.traits import Kind

# Some chat templates state today's date, which would change the labels every midnight.
_FIXED_DATE = datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# For each section: the key that sets the length of its prompts, and how to shorten them.
_TOO_LONG = {
    "labeller": ("labeller.template", "Shorten the template"),
    "player": ("player.history", "Lower it or player.max_examples"),
    "skills.writer": ("skills.templates", "Shorten them, lower skills.writer.max_tokens"),
    "preferences.model": ("preferences.model.moments", "Lower it"),
}


def refuse_model(config: LabellerConfig, problem: str) -> BadInput:
    return BadInput(f"{config.section}.model: {config.model} {problem}.", field=f"{config.section}.model")


def source_of(config: LabellerConfig) -> dict[str, Any]:
    """Arguments for `from_pretrained`."""
    return {"trust_remote_code": config.trust_remote_code, **where_from(config.model, config.revision)}


class PromptFormat:
    """The model's tokenizer, chat template and context length, without its weights."""

    def __init__(self, config: LabellerConfig, kind: Kind = "decoder") -> None:
        import transformers

        self._config = config
        with loading(config):
            self.model_config = transformers.AutoConfig.from_pretrained(config.model, **source_of(config))
            self.has_vision = kind == "decoder" and hasattr(self.model_config, "vision_config")
            loader: Any = transformers.AutoProcessor if self.has_vision else transformers.AutoTokenizer
            self.processor = loader.from_pretrained(config.model, **source_of(config))
        self.tokenizer = self.processor.tokenizer if self.has_vision else self.processor
        self.context: int | None = getattr(self.model_config.get_text_config(), "max_position_embeddings", None)
        if self.context and kind != "decoder":  # RoBERTa's family has positions that no token can take
            self.context = min(self.context, self.tokenizer.model_max_length)
        # Some processors cut an image into 17 tiles by default, which a small frame doesn't need.
        splits_images = hasattr(getattr(self.processor, "image_processor", None), "do_image_splitting")
        self.image_options: dict[str, Any] = {"do_image_splitting": False} if splits_images else {}

        if config.reads_images and not self.has_vision:
            advice = f"Choose a vision-language model, or {config.section}.inputs: text"
            raise refuse_model(config, f"can't read images. {advice}")
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):  # made up when the files are absent
            raise refuse_model(config, "has no tokenizer files. Save the tokenizer beside the weights")
        if config.chat and not self.processor.chat_template:
            if config.section != "labeller":
                raise refuse_model(config, "has no chat template. Choose a chat model")
            raise BadInput(
                f"labeller.chat: {config.model} has no chat template. Set labeller.chat to false.",
                field="labeller.chat",
            )

    @cached_property
    def _chat_template(self) -> str:
        template = self.processor.chat_template
        template = template["default"] if isinstance(template, dict) else template
        return _TODAY.sub(lambda call: json.dumps(_FIXED_DATE.strftime(call[2])), template)

    def wrap(self, text: str) -> str:
        """The prompt in the chat template, with one placeholder where the image goes."""
        if not self._config.chat:
            return text
        parts = [{"type": "text", "text": text}, *([{"type": "image"}] if self._config.reads_images else [])]
        turn = {"role": "user", "content": parts if self.has_vision else text}
        return self.processor.apply_chat_template(
            [turn], tokenize=False, add_generation_prompt=True, chat_template=self._chat_template
        )

    def tokens(self, text: str) -> list[int]:
        """An image's placeholder is not expanded."""
        return self.tokenizer(self.wrap(text), add_special_tokens=not self._config.chat, verbose=False)["input_ids"]

    def fixed_tokens(self) -> list[int]:
        """The leading tokens that stay the same whatever follows the fixed prefix, and so can be cached."""
        if self.has_vision:  # such a model works out positions from the whole sequence
            return []
        endings = [self.tokens(self._config.fixed_prefix + ending) for ending in ("A", "7", " b", "\n(")]
        shared = itertools.takewhile(lambda tokens: len(set(tokens)) == 1, zip(*endings, strict=False))
        return [tokens[0] for tokens in shared]

    def require_fit(self, prompt_tokens: int) -> None:
        require_fit(self._config, prompt_tokens, self.context)


def require_fit(config: LabellerConfig, prompt_tokens: int, context: int | None) -> None:
    generated = config.generate_tokens
    if context and prompt_tokens + generated > context:
        field, advice = _TOO_LONG[config.section]
        raise BadInput(
            f"{field}: a prompt has {prompt_tokens} tokens"
            f"{f', and {generated} more are to be generated' if generated else ''}, but {config.model} "
            f"reads at most {context}. {advice}, or choose a model with a longer context.",
            field=field,
        )


@contextmanager
def loading(config: LabellerConfig) -> Iterator[None]:
    """Quietly, and with a failure explained."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except BadInput:
        raise
    except Exception as error:  # transformers raises many kinds, from many libraries
        raise explain_load_failure(config, error) from error


def explain_load_failure(config: LabellerConfig, error: Exception) -> BadInput:
    if "trust_remote_code" in str(error):
        return refuse_model(config, "comes with its own code. If you trust it, set execution.trust_remote_code to true")
    if "torchvision" in str(error).lower():
        return refuse_model(config, "needs torchvision. Install Craftline's `vision` extra")
    return refuse_model(config, f"can't be loaded ({one_line(error)}). Check its files, or choose another")
