"""A model's kind is told here from transformers' own tables, and the part of it that a labeller runs is loaded.

A *labeller* turns each prompt into a vector, its *label*, by pooling a model's hidden states over tokens. A model's
*kind* is decoder, text encoder or vision encoder.

An *architecture* is transformers' configuration of a model. It has this name so that `config` can mean Craftline's.
An *auto class* is one of transformers' loaders, such as `AutoModel`.
"""

from typing import Any

import torch
import transformers

from resources.errors import BadInput
from resources.models.labeller import LabellerConfig
from resources.models.prompt_format import explaining_load_failures, model_error, pretrained_options
from resources.models.traits import Kind


def load_architecture(config: LabellerConfig) -> Any:
    """Load transformers' configuration of the model, without its weights."""
    with explaining_load_failures(config):
        return transformers.AutoConfig.from_pretrained(config.model, **pretrained_options(config))


def kind_of(architecture: Any, config: LabellerConfig) -> Kind:
    """Return a model's kind. Of one with two towers, such as CLIP, that is the tower that reads what it is shown."""
    if _is_decoder_only(architecture):
        return "decoder"

    if hasattr(architecture, "vision_config") or _has_separate_encoder_config(architecture):
        reads_images = config.reads_images or _reads_pixels(getattr(architecture, "encoder", None))
    else:
        reads_images = _reads_pixels(architecture)
    return "vision encoder" if reads_images else "text encoder"


def load_model(auto_class: Any, config: LabellerConfig) -> tuple[Any, list[str]]:
    """Load the model for inference, and return it with the names of the weights that its files lack."""
    with explaining_load_failures(config):
        if config.random_weights is not None:
            return untrained_model(auto_class, config, config.random_weights), []
        model, loading_info = auto_class.from_pretrained(
            config.model,
            dtype=config.dtype,
            use_safetensors=True,
            output_loading_info=True,
            **pretrained_options(config),
        )
    return model.eval(), sorted(loading_info["missing_keys"])


def untrained_model(auto_class: Any, config: LabellerConfig, seed: int) -> Any:
    """Make the model as its own training would have started it.

    The weights are drawn on the CPU, so that every device gets the same ones.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        architecture = load_architecture(config)
        model = auto_class.from_config(architecture, dtype=config.dtype, trust_remote_code=config.trust_remote_code)
        return model.eval()


def missing_weights_error(config: LabellerConfig, weight_name: str) -> BadInput:
    """Make the error for a model whose files lack weights that it would run with."""
    return model_error(config, f"has no weights for {weight_name}, which would be left random. Choose another model")


def encoder_auto_class(architecture: Any) -> Any:
    """Choose the auto class for an encoder. Where transformers has one, it leaves out an encoder-decoder's decoder."""
    if _is_encoder_decoder(architecture) and type(architecture) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return transformers.AutoModelForTextEncoding
    if _has_separate_encoder_config(architecture) and _reads_pixels(architecture.encoder):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModel


def encoder_in(model: Any, kind: Kind, config: LabellerConfig) -> Any:
    """Return the part of a model that makes labels: one of its two towers, its encoder, or else all of it."""
    encoder = getattr(model, "vision_model" if kind == "vision encoder" else "text_model", None)
    if encoder is None:
        encoder = model.get_encoder() if _is_encoder_decoder(model.config) else model

    input_name = getattr(encoder, "main_input_name", "input_ids")
    if input_name not in ("input_ids", "pixel_values"):
        raise model_error(config, f"reads {input_name}, and neither text nor images. Choose a language or vision model")

    if hasattr(encoder.config, "mask_ratio"):  # a masked autoencoder hides patches at random, even outside training
        encoder.config.mask_ratio = 0.0
    return encoder


def _is_decoder_only(architecture: Any) -> bool:
    can_write = (
        type(architecture) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        or type(architecture) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        or "AutoModelForCausalLM" in getattr(architecture, "auto_map", {})  # it comes with its own code
    )
    # BERT's family is among the causal models too, for when it is told to be one.
    is_masked = type(architecture) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not _is_set_to_decode(architecture)
    return can_write and not is_masked and not _is_encoder_decoder(architecture)


def _is_encoder_decoder(architecture: Any) -> bool:
    if architecture.is_encoder_decoder:
        return True
    # An encoder that was saved without its decoder no longer says so.
    is_sequence_to_sequence = type(architecture) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return is_sequence_to_sequence and not _is_set_to_decode(architecture)


def _is_set_to_decode(architecture: Any) -> bool:
    return getattr(architecture, "is_decoder", False)


def _has_separate_encoder_config(architecture: Any) -> bool:
    return isinstance(getattr(architecture, "encoder", None), transformers.PreTrainedConfig)


def _reads_pixels(architecture: Any) -> bool:
    model_classes: Any = transformers.MODEL_MAPPING.get(type(architecture), ())
    if not isinstance(model_classes, tuple):
        model_classes = (model_classes,)
    return any(model_class.main_input_name == "pixel_values" for model_class in model_classes)
