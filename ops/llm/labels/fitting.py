"""Fitting the `labeller` settings to the model: filling in what follows from it, and refusing what it can't do."""

from typing import Any

from ops.llm.labels.settings import VLLM_BACKENDS, LabellerSettings
from ops.settings import AUTO
from resources.errors import BadInput
from resources.models.traits import Traits


def fitted(labeller: LabellerSettings, traits: Traits) -> dict[str, Any]:
    """The keys of its identity that depend on the model, with layers counted from 0."""
    _require_able(labeller, traits)
    layer = _from_zero(labeller, traits, labeller.layer, "layer")
    layers = [_from_zero(labeller, traits, own, "layers") for own in labeller.layers]
    is_whole = {layer, *layers} == {traits.layers} and not labeller.generate_tokens
    can_give_sentences = traits.sentence_width and is_whole and labeller.backend not in VLLM_BACKENDS
    if (pooling := labeller.pooling) == AUTO:
        pooling = "sentence" if can_give_sentences and not labeller.chat else traits.pooling  # type: ignore[assignment]
    chat = traits.has_chat_template and pooling != "sentence" if labeller.chat is None else labeller.chat

    if pooling == "sentence" and (chat or not can_give_sentences):
        problem = "is sentence, which needs a sentence-transformers model, its last layer alone, and no chat"
        raise _refuse("pooling", f"{problem}. Set it to mean")
    if pooling == "first" and traits.kind == "decoder":
        raise _refuse(
            "pooling", f"is first, but the first token of {labeller.model} reads nothing. Set it to last or mean"
        )
    if pooling != "mean" and 0 in (layer, *layers):
        problem = f"its {pooling} token's embedding is alike for all prompts. Choose a later layer, or mean pooling"
        raise _refuse("layer" if layer == 0 else "layers", f"asks for layer 0, but {problem}")
    if chat and traits.kind != "decoder":
        raise _refuse("chat", f"is true, but {labeller.model} is a {traits.kind}. Remove the key")
    if labeller.reads_images and traits.kind == "decoder" and not chat:
        problem = "must be true with images, and the model needs a chat template, which says where the image goes"
        raise _refuse("chat", problem)
    width = traits.sentence_width if pooling == "sentence" else traits.widths[layer]
    if any(traits.widths[own] != traits.widths[layer] for own in layers):
        raise _refuse("layers", f"must all be as wide as labeller.layer, but the layers' widths are {traits.widths}")
    if labeller.width not in (None, width):
        raise _refuse("width", f"is {labeller.width}, but {labeller.model} is {width} wide. Remove the key")
    return {"width": width, "layer": layer, "layers": layers, "pooling": pooling, "chat": chat}


def _require_able(labeller: LabellerSettings, traits: Traits) -> None:
    if traits.kind == "decoder":
        return
    what, inputs = f"{labeller.model} is a {traits.kind}", "image" if traits.kind == "vision encoder" else "text"
    if labeller.inputs != inputs:
        raise _refuse("inputs", f"is {labeller.inputs}, but {what}. Set it to {inputs}")
    if labeller.generate_tokens:
        raise _refuse("generate_tokens", f"is set, but {what}, and can't write. Set it to 0")
    if labeller.history and inputs == "image":
        raise _refuse("history", f"is given as text, but {what}. Set it to 0")
    if labeller.backend in VLLM_BACKENDS:
        raise _refuse("backend", f"is {labeller.backend}, which runs decoders, but {what}. Set it to transformers")


def _from_zero(labeller: LabellerSettings, traits: Traits, layer: int, key: str) -> int:
    if not -traits.layers - 1 <= layer <= traits.layers:
        problem = f"{labeller.model} has {traits.layers} layers. Choose 0 to {traits.layers}, or -1 for the last"
        raise _refuse(key, f"asks for layer {layer}, but {problem}")
    return layer % (traits.layers + 1)


def _refuse(key: str, problem: str) -> BadInput:
    return BadInput(f"labeller.{key} {problem}.", field=f"labeller.{key}")
