"""A model's traits are found here, from its configuration or a trial pass with random weights.

*Traits* are what must be known of a model before it is run: whether it is a decoder or an encoder, the width of each
layer, and how its tokens' states are usually pooled into one vector.

It needs torch, so `resources.models.traits` runs it in a process of its own and keeps the answer.
"""

import math
from typing import Any

import torch
import transformers
from PIL import Image

from resources.models.architecture import encoder_auto_class, encoder_in, kind_of, load_architecture, untrained_model
from resources.models.encoder_labellers import as_token_states, layer_states, load_image_processor, sentence_width
from resources.models.labeller import LabellerConfig
from resources.models.prompt_format import PromptFormat, explaining_load_failures
from resources.models.traits import Traits


def inspect_model(model: str, revision: str, reads_images: bool, trust_remote_code: bool) -> Traits:
    """Find a model's traits without loading its weights."""
    config = LabellerConfig(
        model=model,
        revision=revision,
        reads_images=reads_images,
        trust_remote_code=trust_remote_code,
        # No label is made, so the rest need only be valid.
        layer=-1,
        pooling="last",
        chat=False,
        dtype="float32",
        width=1,
        fixed_prefix="",
        device="cpu",
        batch_size=1,
    )
    architecture = load_architecture(config)
    with explaining_load_failures(config):
        kind = kind_of(architecture, config)
        if kind == "vision encoder":
            return _vision_encoder_traits(architecture, config)
        if kind == "text encoder":
            return _text_encoder_traits(architecture, config)
        return _decoder_traits(architecture, config)


def _decoder_traits(architecture: Any, config: LabellerConfig) -> Traits:
    has_chat_template = bool(PromptFormat(config).processor.chat_template)
    text_config = architecture.get_text_config()

    # Some project their last state to another width, which is then that of the language-model head.
    last_width = text_config.hidden_size
    if type(architecture) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and text_config is architecture:
        with torch.device("meta"):  # no memory is taken for the weights
            head = untrained_model(transformers.AutoModelForCausalLM, config, seed=0).get_output_embeddings()
        last_width = getattr(head, "in_features", last_width)

    inner_widths = (text_config.hidden_size,) * text_config.num_hidden_layers
    return Traits(
        kind="decoder",
        widths=(*inner_widths, last_width),
        pooling="last",
        has_chat_template=has_chat_template,
        sentence_width=sentence_width(config),
    )


def _text_encoder_traits(architecture: Any, config: LabellerConfig) -> Traits:
    with torch.device("meta"):  # no memory is taken for the weights
        model = untrained_model(encoder_auto_class(architecture), config, seed=0)
        encoder_config = encoder_in(model, "text encoder", config).config

    widths = (encoder_config.hidden_size,) * (encoder_config.num_hidden_layers + 1)
    return Traits(kind="text encoder", widths=widths, pooling="mean", sentence_width=sentence_width(config))


@torch.no_grad()
def _vision_encoder_traits(architecture: Any, config: LabellerConfig) -> Traits:
    model = untrained_model(encoder_auto_class(architecture), config, seed=0)
    encoder = encoder_in(model, "vision encoder", config)
    inputs = load_image_processor(config)(images=[Image.new("RGB", (64, 64))], return_tensors="pt")
    output = encoder(**inputs, output_hidden_states=True)
    widths = tuple(as_token_states(states).shape[2] for states in layer_states(output))

    pooling = "first" if _has_class_token(output.last_hidden_state) else "mean"
    return Traits(kind="vision encoder", widths=widths, pooling=pooling)


def _has_class_token(last_states: torch.Tensor) -> bool:
    """Say whether an image's tokens are more than a square of patches. A convolutional feature map has no others."""
    if last_states.ndim != 3:
        return False
    tokens = last_states.shape[1]
    return math.isqrt(tokens) ** 2 != tokens
