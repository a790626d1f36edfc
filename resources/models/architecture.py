"""Telling a model's kind from transformers' own tables, and loading the part of it that a labeller runs."""

from typing import Any

import torch
import transformers

from resources.errors import BadInput
from resources.models.labeller import LabellerConfig
from resources.models.prompt_format import loading, refuse_model, source_of
from resources.models.traits import Kind


def architecture_of(config: LabellerConfig) -> Any:
    with loading(config):
        return transformers.AutoConfig.from_pretrained(config.model, **source_of(config))


def kind_of(architecture: Any, config: LabellerConfig) -> Kind:
    """Of a model with two towers, such as CLIP, the one that reads what it will be shown."""
    own, custom = type(architecture), getattr(architecture, "auto_map", {})
    # BERT's family is among the causal models too, for when it is told to be one.
    is_masked = own in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(architecture, "is_decoder", False)
    writes = own in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or own in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if (writes or "AutoModelForCausalLM" in custom) and not (is_masked or _has_encoder(architecture)):
        return "decoder"
    if hasattr(architecture, "vision_config") or isinstance(
        getattr(architecture, "encoder", None), transformers.PreTrainedConfig
    ):
        return (
            "vision encoder" if config.reads_images or _sees(getattr(architecture, "encoder", None)) else "text encoder"
        )
    return "vision encoder" if _sees(architecture) else "text encoder"


def load_model(loader: Any, config: LabellerConfig) -> tuple[Any, list[str]]:
    """With the names of the weights that its files lack."""
    with loading(config):
        if config.random_weights is not None:
            return untrained(loader, config, config.random_weights), []
        model, report = loader.from_pretrained(
            config.model, dtype=config.dtype, use_safetensors=True, output_loading_info=True, **source_of(config)
        )
    return model.eval(), sorted(report["missing_keys"])


def untrained(loader: Any, config: LabellerConfig, seed: int) -> Any:
    """As its own training would have started. Drawn on the CPU, so that every device gets the same weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        options = {"dtype": config.dtype, "trust_remote_code": config.trust_remote_code}
        return loader.from_config(architecture_of(config), **options).eval()


def lacks_weights(config: LabellerConfig, name: str) -> BadInput:
    return refuse_model(config, f"has no weights for {name}, which would be left random. Choose another model")


def encoder_loader(architecture: Any) -> Any:
    """One that leaves out an encoder-decoder's decoder, where transformers has one."""
    is_listed = _has_encoder(architecture) and type(architecture) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    if not is_listed and isinstance(getattr(architecture, "encoder", None), transformers.PreTrainedConfig):
        return transformers.AutoModelForImageTextToText if _sees(architecture.encoder) else transformers.AutoModel
    return transformers.AutoModelForTextEncoding if is_listed else transformers.AutoModel


def encoder_in(model: Any, kind: Kind, config: LabellerConfig) -> Any:
    tower = getattr(model, "vision_model" if kind == "vision encoder" else "text_model", None)
    encoder = tower or (model.get_encoder() if _has_encoder(model.config) else model)
    if (reads := getattr(encoder, "main_input_name", "input_ids")) not in ("input_ids", "pixel_values"):
        raise refuse_model(config, f"reads {reads}, and neither text nor images. Choose a language or vision model")
    if hasattr(encoder.config, "mask_ratio"):  # a masked autoencoder hides patches at random, even outside training
        encoder.config.mask_ratio = 0.0
    return encoder


def _has_encoder(architecture: Any) -> bool:
    """An encoder that was saved without its decoder no longer says so."""
    is_sequence_to_sequence = type(architecture) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return architecture.is_encoder_decoder or (
        is_sequence_to_sequence and not getattr(architecture, "is_decoder", False)
    )


def _sees(architecture: Any) -> bool:
    classes: Any = transformers.MODEL_MAPPING.get(type(architecture), ())
    return any(own.main_input_name == "pixel_values" for own in (classes if isinstance(classes, tuple) else [classes]))
