"""Generating, and pooling over what was generated, against plain unbatched transformers."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from resources.models.labeller import LabellerConfig, Prompt
from resources.models.torch_model import _Sampler
from resources.models.transformers_labeller import TransformersLabeller
from tests.helpers import MODEL

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PREFIX = "You are playing a survival game. "
TEXTS = [PREFIX + "A zombie stands by the tree on your left. What now?", PREFIX + "Say only: yes", "Is it night?"]
CONFIG = LabellerConfig(MODEL, None, 30, "last", True, "float32", 576, PREFIX, "cpu", 3, generate_tokens=8)
MODES = list(itertools.product(["prompt", "generated", "both"], ["last", "mean"]))


def plain(model, inputs, tokens):
    """The greedy tokens, the prompt's length, and every layer's states over the prompt and those tokens."""
    with torch.no_grad():
        whole = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        images = {name: value for name, value in inputs.items() if name.startswith("pixel")}
        states = model(whole, **images, output_hidden_states=True).hidden_states
    length = inputs["input_ids"].shape[1]
    return tuple(whole[0, length:].tolist()), length, [layer[0].numpy() for layer in states]


def assert_matches(labeller, prompts, expected, pool_over, pooling, monkeypatch):
    monkeypatch.setattr(
        labeller, "_config", dataclasses.replace(labeller._config, pool_over=pool_over, pooling=pooling)
    )
    labels = labeller.label(prompts)
    for layer, vectors in {30: labels.vectors, **labels.extra_layers}.items():
        for vector, (_, length, states) in zip(vectors, expected, strict=True):
            part = {"prompt": states[layer][:length], "generated": states[layer][length:], "both": states[layer]}[
                pool_over
            ]
            pooled = part[-1] if pooling == "last" else part.mean(axis=0)
            assert np.linalg.norm(vector - pooled) < 1e-3 * np.linalg.norm(pooled)  # a cosine above 0.999999


def with_generations(labeller, prompts):
    return [dataclasses.replace(p, generation=g) for p, g in zip(prompts, labeller.generate(prompts), strict=True)]


@pytest.fixture(scope="module")
def text(tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    turns = [[{"role": "user", "content": text}] for text in TEXTS]
    expected = [
        plain(model, tokenizer.apply_chat_template(t, add_generation_prompt=True, return_tensors="pt"), 8)
        for t in turns
    ]
    labeller = TransformersLabeller(dataclasses.replace(CONFIG, extra_layers=(0, 11)))
    return labeller, with_generations(labeller, [Prompt(text) for text in TEXTS]), expected


@pytest.fixture(scope="module")
def vision():
    processor = transformers.AutoProcessor.from_pretrained(VISION_MODEL)
    model = transformers.AutoModelForImageTextToText.from_pretrained(VISION_MODEL, dtype=torch.float32)
    frames = np.random.default_rng(0).integers(256, size=(2, 9, 9, 3), dtype=np.uint8).repeat(7, 1).repeat(7, 2)
    prompts, expected = [Prompt(text, frame) for text, frame in zip(TEXTS[::2], frames, strict=True)], []
    for prompt in prompts:
        turn = {"role": "user", "content": [{"type": "text", "text": prompt.text}, {"type": "image"}]}
        chat = processor.apply_chat_template([turn], add_generation_prompt=True)
        inputs = processor(
            text=chat, images=[Image.fromarray(prompt.image)], do_image_splitting=False, return_tensors="pt"
        )
        expected.append(plain(model, inputs, 4))
    config = dataclasses.replace(CONFIG, model=VISION_MODEL, reads_images=True, generate_tokens=4, extra_layers=(11,))
    labeller = TransformersLabeller(config)
    return labeller, with_generations(labeller, prompts), expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", pytest.param("vision", marks=pytest.mark.slow)])
def test_greedy_generation_in_a_batch_is_that_of_each_prompt_alone(kind, request):
    _, prompts, expected = request.getfixturevalue(kind)
    assert [prompt.generation.tokens for prompt in prompts] == [tokens for tokens, _, _ in expected]
    assert all(prompt.generation.text and "<|" not in prompt.generation.text for prompt in prompts)


@pytest.mark.slow
@pytest.mark.parametrize(("pool_over", "pooling"), MODES)
@pytest.mark.parametrize("kind", ["text", pytest.param("vision", marks=pytest.mark.slow)])
def test_each_pooling_mode_matches_a_plain_forward_pass(kind, pool_over, pooling, request, monkeypatch):
    assert_matches(*request.getfixturevalue(kind), pool_over, pooling, monkeypatch)


@pytest.mark.slow
def test_a_model_that_favours_the_image_token_does_not_write_it(vision):
    labeller, [prompt, _], _ = vision
    model = labeller.model._model

    def favour(module, inputs, logits):
        logits[..., model.config.image_token_id] = 1e4

    with model.lm_head.register_forward_hook(favour):
        assert labeller.generate([Prompt(prompt.text, prompt.image)]) == [prompt.generation]


@pytest.mark.slow
def test_a_generation_stops_at_its_end_token_while_its_batch_goes_on(tokenizer):
    labeller = TransformersLabeller(dataclasses.replace(CONFIG, generate_tokens=20))
    short, long = labeller.generate([Prompt("What is the capital of France?"), Prompt("Tell a long story.")])
    assert len(short.tokens) < 20 == len(long.tokens)
    assert short.tokens[-1] == tokenizer.eos_token_id
    assert "Paris" in short.text


def test_seeded_sampling_repeats_whatever_the_batch_and_changes_with_the_seed(save_tiny_model):
    def sample(texts, seed):
        config = dataclasses.replace(CONFIG, model=model, layer=1, width=16, temperature=1, generation_seed=seed)
        return TransformersLabeller(config).generate([Prompt(text) for text in texts])

    model = str(save_tiny_model())
    assert sample(TEXTS, 0)[1] == sample(TEXTS[1:2], 0)[0] != sample(TEXTS[1:2], 1)[0]


def test_sampling_follows_the_tempered_probabilities():
    scores = torch.tensor([0.0, 1, 2]).repeat(4000, 1)
    shares = _Sampler(2, range(4000))(None, scores).argmax(dim=1).bincount() / 4000
    np.testing.assert_allclose(shares, (scores[0] / 2).softmax(dim=0), atol=0.025)
