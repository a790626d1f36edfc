"""A prompt is put to a model in one way, which every back end that tokenises follows, so that they agree.

What those back ends share for loading a model, and for explaining why one can't be used, is here too.

The *fixed prefix* is the text that every prompt starts with. A config's `section` is the part of the experiment file
that names the model, which errors point to.
"""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property, partial
from typing import Any, Self

from resources.errors import BadInput, one_line
from resources.models.labeller import LabellerConfig
from resources.models.revisions import hub_options
from resources.models.thinking import Thinking, render_without_thinking, thinking_of
from resources.models.traits import Kind

# Some chat templates state today's date, which would change the model's outputs every midnight.
_FIXED_DATE = datetime(2025, 1, 1)
_CALL_FOR_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<date_format>.*?)\1\s*\)""")

# A tokenizer may join each of these to the text before it in a different way.
_UNLIKE_ENDINGS = ("A", "7", " b", "\n(")

# For each section: the key that sets the length of its prompts, and how to shorten them.
_ADVICE_FOR_LONG_PROMPTS = {
    "labeller": ("labeller.template", "Shorten the template"),
    "labeller.writer": ("labeller.template", "Shorten it, lower labeller.future or labeller.writer.max_tokens"),
    "player": ("player.history", "Lower it or player.max_examples"),
    "skills.writer": ("skills.templates", "Shorten them, lower skills.writer.max_tokens"),
    "preferences.model": ("preferences.model.moments", "Lower it"),
}


class PromptFormat:
    """A `PromptFormat` is a model's tokenizer, chat template and context length, without its weights.

    `processor` is the tokenizer itself, unless the model `has_vision`. `context` is in tokens, or None if unknown.
    """

    def __init__(self, config: LabellerConfig, kind: Kind = "decoder") -> None:
        import transformers

        self._config = config
        self._skips_thinking = False
        with explaining_load_failures(config):
            self.model_config = transformers.AutoConfig.from_pretrained(config.model, **pretrained_options(config))
            self.has_vision = kind == "decoder" and hasattr(self.model_config, "vision_config")
            auto_class: Any = transformers.AutoProcessor if self.has_vision else transformers.AutoTokenizer
            self.processor = auto_class.from_pretrained(config.model, **pretrained_options(config))
        self.tokenizer = self.processor.tokenizer if self.has_vision else self.processor

        self.context: int | None = getattr(self.model_config.get_text_config(), "max_position_embeddings", None)
        if self.context and kind != "decoder":  # RoBERTa's family has positions that no token can take
            self.context = min(self.context, self.tokenizer.model_max_length)

        # Some processors cut an image into 17 tiles by default, which a small frame doesn't need.
        self.image_options: dict[str, Any] = {}
        if hasattr(getattr(self.processor, "image_processor", None), "do_image_splitting"):
            self.image_options["do_image_splitting"] = False

        self._require_suitable_model()

    def wrap(self, text: str) -> str:
        """Put a prompt's text in the chat template, if that is used, with one placeholder where the image goes."""
        if not self._config.chat:
            return text
        if self._skips_thinking:
            return render_without_thinking(partial(self._render, text))
        return self._render(text)

    @cached_property
    def thinking(self) -> Thinking:
        """The chat template shows whether the model thinks by default."""
        return thinking_of(partial(self._render, "Hello.")) if self._config.chat else "none"

    @cached_property
    def without_thinking(self) -> Self:
        """In this copy of the format, a prompt is followed at once by the model's answer."""
        prompt_format = copy.copy(self)
        prompt_format._skips_thinking = self.thinking != "none"
        return prompt_format

    def _render(self, text: str, **variables: Any) -> str:
        parts = [{"type": "text", "text": text}]
        if self._config.reads_images:
            parts.append({"type": "image"})
        turn = {"role": "user", "content": parts if self.has_vision else text}
        return self.processor.apply_chat_template(
            [turn], tokenize=False, add_generation_prompt=True, chat_template=self._chat_template, **variables
        )

    def tokens(self, text: str) -> list[int]:
        """Wrap and tokenise a prompt's text. An image's placeholder is not expanded."""
        return self.tokenizer(self.wrap(text), add_special_tokens=not self._config.chat, verbose=False)["input_ids"]

    def fixed_tokens(self) -> list[int]:
        """Return the leading tokens that stay the same whatever follows the fixed prefix, and so can be cached."""
        if self.has_vision:  # such a model works out positions from the whole sequence
            return []

        examples = [self.tokens(self._config.fixed_prefix + ending) for ending in _UNLIKE_ENDINGS]
        shared_tokens = []
        for tokens_at_position in zip(*examples, strict=False):
            if len(set(tokens_at_position)) > 1:
                break
            shared_tokens.append(tokens_at_position[0])
        return shared_tokens

    def require_fit(self, prompt_tokens: int) -> None:
        """Refuse a prompt that, with the tokens to be generated, is longer than this model's context."""
        require_fit(self._config, prompt_tokens, self.context)

    @cached_property
    def _chat_template(self) -> str:
        """The model's chat template has a fixed date here in the place of today's."""
        template = self.processor.chat_template
        if isinstance(template, dict):
            template = template["default"]
        return _CALL_FOR_TODAY.sub(lambda call: json.dumps(_FIXED_DATE.strftime(call["date_format"])), template)

    def _require_suitable_model(self) -> None:
        config = self._config
        if config.reads_images and not self.has_vision:
            advice = f"Choose a vision-language model, or {config.section}.inputs: text"
            raise model_error(config, f"can't read images. {advice}")

        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):  # made up when the files are absent
            raise model_error(config, "has no tokenizer files. Save the tokenizer beside the weights")

        if config.chat and not self.processor.chat_template:
            if config.section != "labeller":
                raise model_error(config, "has no chat template. Choose a chat model")
            raise BadInput(
                f"labeller.chat: {config.model} has no chat template. Set labeller.chat to false.",
                field="labeller.chat",
            )


def require_fit(config: LabellerConfig, prompt_tokens: int, context: int | None) -> None:
    """Refuse a prompt that, with the tokens to be generated, is longer than `context`, if that is known."""
    if not context or prompt_tokens + config.generate_tokens <= context:
        return

    length = f"a prompt has {prompt_tokens} tokens"
    if config.generate_tokens:
        length += f", and {config.generate_tokens} more are to be generated"
    field, advice = _ADVICE_FOR_LONG_PROMPTS[config.section]
    raise BadInput(
        f"{field}: {length}, but {config.model} reads at most {context}. "
        f"{advice}, or choose a model with a longer context.",
        field=field,
    )


def pretrained_options(config: LabellerConfig) -> dict[str, Any]:
    """Return the keyword arguments for `from_pretrained` that say which revision to load, and whether to trust it."""
    return {"trust_remote_code": config.trust_remote_code, **hub_options(config.model, config.revision)}


def model_error(config: LabellerConfig, problem: str) -> BadInput:
    """Make the error for a model that can't be used. `problem` carries on from the model's name."""
    return BadInput(f"{config.section}.model: {config.model} {problem}.", field=f"{config.section}.model")


@contextmanager
def explaining_load_failures(config: LabellerConfig) -> Iterator[None]:
    """Silence transformers, and turn a failure within the block into an error that says what to do about the model."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except BadInput:
        raise
    except Exception as error:  # transformers raises many kinds, from many libraries
        raise model_error(config, _load_problem(error)) from error


def _load_problem(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "comes with its own code. If you trust it, set execution.trust_remote_code to true"
    if "torchvision" in str(error).lower():
        return "needs torchvision. Install Craftline's `vision` extra"
    return f"can't be loaded ({one_line(error)}). Check its files, or choose another"
