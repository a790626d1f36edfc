import dataclasses
import functools
import json
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from resources.errors import BadInput, CraftlineError
from resources.models.labeller import LabellerConfig, Prompt
from resources.models.prompt_format import PromptFormat
from resources.models.transformers_labeller import TransformersLabeller
from tests.helpers import MODEL

PREFIX = "You are playing a survival game. Stay alive and make tools.\n\n"
TEXTS = [
    PREFIX + "A cow is 2 up, and a zombie is 3 left of a tree that stands by the water.",
    PREFIX + "Night.",
    "A prompt that lacks the prefix.",
    PREFIX + "\n\nLeading newlines merge with the prefix's last token.",
    PREFIX + "Health 3, food 1.",
    PREFIX,
]
CONFIG = LabellerConfig(MODEL, None, 30, "last", True, "float32", 576, PREFIX, "cpu", 3)


@functools.cache
def plain_hidden_states(name, chat):
    """Every layer's states, from whole prompts, one at a time."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    states = []
    for text in TEXTS:
        turn = [{"role": "user", "content": text}]
        encoded = tokenizer.apply_chat_template(turn, add_generation_prompt=True) if chat else tokenizer(text)
        with torch.no_grad():
            states.append(model(torch.tensor([encoded["input_ids"]]), output_hidden_states=True).hidden_states)
    return states


def assert_matches_plain_forward(config):
    vectors = TransformersLabeller(config).label([Prompt(text) for text in TEXTS]).vectors
    for vector, layers in zip(vectors, plain_hidden_states(config.model, config.chat), strict=True):
        states = layers[config.layer][0].numpy()
        expected = states[-1] if config.pooling == "last" else states.mean(axis=0)
        assert np.linalg.norm(vector - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["last", "mean"])
@pytest.mark.parametrize("layer", [0, 7, 30])
def test_labels_match_a_plain_forward_pass_of_the_real_model(layer, pooling):
    assert_matches_plain_forward(dataclasses.replace(CONFIG, layer=layer, pooling=pooling))


@pytest.mark.slow
@pytest.mark.parametrize("layer", [2, 3])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gpt2", {}), ("qwen3", {"num_key_value_heads": 1}), ("mistral", {"num_key_value_heads": 1, "sliding_window": 6})],
)
def test_other_architectures_match_too(save_tiny_model, kind, settings, layer):
    model = str(save_tiny_model(kind, **settings))
    assert_matches_plain_forward(dataclasses.replace(CONFIG, model=model, layer=layer, width=16, chat=False))


def test_the_prefix_is_read_once_and_later_layers_never_run(save_tiny_model):
    config = dataclasses.replace(CONFIG, model=str(save_tiny_model()), layer=1, width=16, fixed_prefix=PREFIX * 20)
    labeller, tokens_by_layer = TransformersLabeller(config), {}
    for number, layer in enumerate(labeller.model.layers):
        layer.register_forward_hook(lambda _, args, out, n=number: tokens_by_layer.update({n: args[0].shape[1]}))
    labeller.label([Prompt(PREFIX * 20 + "Night.")])
    assert list(tokens_by_layer) == [0]
    assert tokens_by_layer[0] < 12


def test_a_prompt_past_the_context_is_refused_not_cut(save_tiny_model):
    model = str(save_tiny_model(max_position_embeddings=64))
    labeller = TransformersLabeller(dataclasses.replace(CONFIG, model=model, layer=1, width=16))
    with pytest.raises(BadInput, match="at most 64"):
        labeller.label([Prompt("word " * 64)])


def drop_a_weight(folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    del weights["model.layers.0.mlp.up_proj.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("kind", "harm", "words"),
    [
        ("llama", drop_a_weight, "would be left random"),
        ("llama", lambda folder: (folder / "model.safetensors").write_bytes(b"cut off"), "can't be loaded"),
        ("llama", lambda folder: (folder / "chat_template.jinja").unlink(), "no chat template"),
        ("gpt2", lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        ("bert", lambda folder: None, "is a text encoder"),
    ],
)
def test_a_model_that_would_give_wrong_labels_is_refused(save_tiny_model, kind, harm, words):
    folder = save_tiny_model(kind)
    harm(folder)
    with pytest.raises(BadInput, match=words):
        TransformersLabeller(dataclasses.replace(CONFIG, model=str(folder), layer=1, width=16))


@pytest.mark.parametrize(
    ("section", "length_key"),
    [
        ("player", "player.history"),
        ("skills.writer", "skills.templates"),
        ("preferences.model", "preferences.model.moments"),
    ],
)
def test_a_chat_models_errors_name_its_own_section(save_tiny_model, section, length_key):
    folder = save_tiny_model()
    config = dataclasses.replace(CONFIG, model=str(folder), section=section)
    with pytest.raises(BadInput, match=f"^{length_key}: a prompt has") as too_long:
        PromptFormat(config).require_fit(10**9)
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(BadInput, match=f"^{section}.model: .* Choose a chat model") as no_template:
        PromptFormat(config)
    assert (too_long.value.field, no_template.value.field) == (length_key, f"{section}.model")


def test_a_chat_template_that_states_the_date_gets_a_fixed_one(save_tiny_model):
    folder, vectors = save_tiny_model(), []
    for year in ("{{ strftime_now('%Y') }}", "2025"):
        (folder / "chat_template.jinja").write_text(year + "{{ messages[0].content }}")
        labeller = TransformersLabeller(dataclasses.replace(CONFIG, model=str(folder), layer=2, width=16))
        vectors.append(labeller.label([Prompt("Night.")]).vectors)
    np.testing.assert_array_equal(*vectors)


def test_a_models_own_code_runs_only_when_asked(save_tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    folder, marker = save_tiny_model(), tmp_path / "it ran"
    (folder / "own.py").write_text(f"open({str(marker)!r}, 'w').close()")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(settings | {"model_type": "own", "auto_map": {"AutoConfig": "own.C"}})
    )
    config = dataclasses.replace(CONFIG, model=str(folder), layer=1, width=16)

    with pytest.raises(BadInput, match=r"execution\.trust_remote_code"):
        TransformersLabeller(config)
    assert not marker.exists()
    with pytest.raises(BadInput, match="can't be loaded"):  # it ran, and defines no model
        TransformersLabeller(dataclasses.replace(config, trust_remote_code=True))
    assert marker.exists()


def test_a_text_model_is_refused_for_images(save_tiny_model):
    with pytest.raises(BadInput, match="can't read images"):
        TransformersLabeller(dataclasses.replace(CONFIG, model=str(save_tiny_model()), reads_images=True))


def test_running_out_of_memory_halves_the_batch_and_gives_the_same_labels(save_tiny_model):
    labeller = TransformersLabeller(
        dataclasses.replace(CONFIG, model=str(save_tiny_model()), layer=2, width=16, batch_size=8)
    )
    prompts, sizes = [Prompt(f"{PREFIX}Step {step}.") for step in range(9)], []
    expected = labeller.label(prompts).vectors

    def needs_memory(_, args):
        sizes.append(len(args[0]))
        if len(args[0]) > fits:
            torch.empty(1 << 60, dtype=torch.uint8)

    labeller.model.layers[1].register_forward_pre_hook(needs_memory)
    fits = 2
    np.testing.assert_allclose(labeller.label(prompts).vectors, expected, atol=1e-6)
    assert sizes == [8, 4, 2, 2, 2, 2, 1]
    fits = 0
    with pytest.raises(CraftlineError, match="single prompt"):
        labeller.label(prompts)
