"""Finding a model's traits, from its configuration or a trial pass with random weights."""

import math
from dataclasses import replace
from typing import Any

import torch
import transformers
from PIL import Image

from resources.models.architecture import architecture_of, encoder_in, encoder_loader, kind_of, untrained
from resources.models.encoder_labellers import load_image_processor, sentence_width, token_states
from resources.models.labeller import LabellerConfig
from resources.models.prompt_format import PromptFormat, loading
from resources.models.traits import Traits


def inspect_model(model: str, revision: str, reads_images: bool, trust_remote_code: bool) -> Traits:
    config = LabellerConfig(model, revision, -1, "last", False, "float32", 1, "", "cpu", 1)
    config = replace(config, reads_images=reads_images, trust_remote_code=trust_remote_code)
    architecture = architecture_of(config)
    with loading(config):
        if (kind := kind_of(architecture, config)) == "vision encoder":
            return _of_vision_encoder(architecture, config)
        if kind == "text encoder":
            with torch.device("meta"):
                own = encoder_in(untrained(encoder_loader(architecture), config, 0), kind, config).config
            return Traits(kind, (own.hidden_size,) * (own.num_hidden_layers + 1), "mean", False, sentence_width(config))
        has_template = bool(PromptFormat(config).processor.chat_template)
        return Traits(kind, _decoder_widths(architecture, config), "last", has_template, sentence_width(config))


def _decoder_widths(architecture: Any, config: LabellerConfig) -> tuple[int, ...]:
    """Some project their last state to another width, which is then that of the language-model head."""
    text, head = architecture.get_text_config(), None
    if type(architecture) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and text is architecture:
        with torch.device("meta"):
            head = untrained(transformers.AutoModelForCausalLM, config, 0).get_output_embeddings()
    return (*[text.hidden_size] * text.num_hidden_layers, getattr(head, "in_features", text.hidden_size))


@torch.no_grad()
def _of_vision_encoder(architecture: Any, config: LabellerConfig) -> Traits:
    encoder = encoder_in(untrained(encoder_loader(architecture), config, 0), "vision encoder", config)
    inputs = load_image_processor(config)(images=[Image.new("RGB", (64, 64))], return_tensors="pt")
    output = encoder(**inputs, output_hidden_states=True)
    states = [token_states(own) for own in (*output.hidden_states[:-1], output.last_hidden_state)]
    # A square of patches, and then a class token.
    has_class_token = output.last_hidden_state.ndim == 3 and math.isqrt(count := states[-1].shape[1]) ** 2 != count
    return Traits("vision encoder", tuple(own.shape[2] for own in states), "first" if has_class_token else "mean")
