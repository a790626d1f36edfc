"""Tiny models of many families, from a name in the settings to labels, against a plain pass of each prompt alone."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from assets.pinning import Pinned
from ops.llm.labels.fitting import fit_to_model
from ops.llm.labels.labelling import load_labelling
from ops.llm.labels.settings import LabellerSettings
from pipeline import load_experiment
from resources.errors import BadInput
from resources.home.layout import Record
from resources.models import transformers_labeller
from resources.models.labeller import Prompt
from resources.models.revisions import ModelResolver
from resources.models.traits import Traits
from resources.models.transformers_labeller import Shortcuts

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PREFIX = "You are playing a survival game. Stay alive, and make tools before the night comes.\n\n"
SCENES = ["A cow is 2 up, and a zombie is 3 left of a tree.", "Night.", "A cow is 2 up.", "A cow is 3 up.", "Lava!"]
FRAMES = np.random.default_rng(0).integers(256, size=(3, 40, 50, 3), dtype=np.uint8)

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
GROUPED = SIZES | {"num_key_value_heads": 1, "head_dim": 8}
LINEAR = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")}
LINEAR |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
DECODERS = {
    "bloom": {"hidden_size": 16, "n_layer": 2, "n_head": 2},
    "gemma3_text": GROUPED | {"sliding_window": 6},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "opt": SIZES | {"ffn_dim": 32, "word_embed_proj_dim": 8},
    "qwen3_5_text": GROUPED | LINEAR,
    "qwen3_moe": GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "rwkv": {"hidden_size": 16, "num_hidden_layers": 2},
}
SEQUENCE_TO_SEQUENCE = {
    f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads")
}
TEXT_ENCODERS = {
    "albert": SIZES | {"embedding_size": 8},
    "bart": SEQUENCE_TO_SEQUENCE | {"d_model": 16, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_layers": 1},
    "bert": SIZES,
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32},
    "modernbert": SIZES | {"pad_token_id": 0},
    "roberta": SIZES,
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2},
}
PATCHES = SIZES | {"image_size": 32, "patch_size": 8}
TWO_TOWERS = {"vision_config": PATCHES, "text_config": SIZES | {"hidden_size": 24}}
VISION_ENCODERS = {
    "clip": (TWO_TOWERS, "first"),
    "convnext": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, "mean"),
    "dinov2": (PATCHES, "first"),
    "resnet": ({"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}, "mean"),
    "siglip": (TWO_TOWERS, "mean"),
    "swin": ({"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2}, "mean"),
    "vit": (PATCHES, "first"),
    "vit_mae": (PATCHES, "first"),
}


@pytest.fixture
def labelling(tmp_path):
    template = tmp_path / "rules.jinja"
    template.write_text(PREFIX + "{{ scene }}")

    def load(model, **settings):
        experiment = load_experiment(
            "demo", {"labeller": {"model": str(model), "template": template, "layer": -1} | settings}
        )
        pinned = Pinned(experiment, ModelResolver(Record(tmp_path / "models.json"), online=True))
        return load_labelling(pinned.labeller.for_saving(), pinned.locations, experiment.execution)

    return load


@pytest.fixture(scope="module")
def words():
    """With no chat template."""
    return transformers.AutoTokenizer.from_pretrained(MINILM)


def saved(folder, loader, kind, settings, processor):
    transformers.set_seed(0)
    model = loader.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
    with torch.no_grad():  # some start as the identity, which would hide a fault
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model


def prompts():
    return [Prompt(PREFIX + scene) for scene in SCENES]


@torch.no_grad()
def plain_states(body, words):
    return [body(torch.tensor([words(p.text)["input_ids"]]), output_hidden_states=True) for p in prompts()]


def assert_close(vectors, expected):
    np.testing.assert_allclose(vectors, np.stack(expected), rtol=1e-3, atol=1e-4)


def assert_has_a_twin(labelling, folder, asked, vectors, **settings):
    twins = [labelling(folder, random_weights=seed, **settings).vectors(asked) for seed in (0, 1, 0)]
    np.testing.assert_allclose(twins[0], twins[2], atol=1e-5)
    assert not any(np.allclose(twins[1], other, atol=1e-3) for other in (twins[0], vectors))


@pytest.mark.slow
@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder_gives_its_last_tokens_state(labelling, tmp_path, words, kind):
    settings = DECODERS[kind] | {"vocab_size": len(words)}
    folder = tmp_path / kind
    model = saved(folder, transformers.AutoModelForCausalLM, kind, settings, words)
    plain = plain_states(model.base_model, words)
    labeller = labelling(folder)
    assert (labeller.spec.pooling, labeller.spec.chat) == ("last", False)
    assert labeller.backend.shortcuts.batches
    vectors = labeller.vectors(prompts())
    assert_close(vectors, [output.last_hidden_state[0, -1] for output in plain])
    first = 0 if kind in ("mamba", "rwkv") else 1  # their lists leave out the embeddings
    means = [output.hidden_states[first][0].mean(dim=0) for output in plain]
    assert_close(labelling(folder, layer=1, pooling="mean").vectors(prompts()), means)
    assert_has_a_twin(labelling, folder, prompts(), vectors)

    written = labelling(folder, generate_tokens=3).generate(prompts())
    for prompt, (_, generation) in zip(prompts(), written, strict=True):
        tokens = torch.tensor([words(prompt.text)["input_ids"]])
        alone = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=3, do_sample=False)
        assert list(generation.tokens) == alone[0, tokens.shape[1] :].tolist()


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_prefix_cache_is_used_only_if_it_is_exact(labelling, save_tiny_model, monkeypatch, is_faulty):
    if is_faulty:  # it forgets the prefix, and raises nothing
        monkeypatch.setattr(transformers_labeller, "_continuing_from", lambda *_: nullcontext())
    assert labelling(save_tiny_model()).backend.shortcuts == Shortcuts(True, True, caches_prefix=not is_faulty)


@pytest.mark.slow
@pytest.mark.parametrize("kind", TEXT_ENCODERS)
def test_a_text_encoder_gives_the_mean_of_its_tokens(labelling, tmp_path, words, kind):
    settings = TEXT_ENCODERS[kind] | {"vocab_size": len(words)}
    folder = tmp_path / kind
    model = saved(folder, transformers.AutoModel, kind, settings, words)
    plain = plain_states(model.get_encoder() if model.config.is_encoder_decoder else model, words)
    vectors = labelling(folder).vectors(prompts())
    assert_close(vectors, [output.last_hidden_state[0].mean(dim=0) for output in plain])
    firsts = [torch.stack([output.hidden_states[1][0, 0], output.last_hidden_state[0, 0]]) for output in plain]
    assert_close([label.vectors for label in labelling(folder, layers=[1], pooling="first").label(prompts())], firsts)
    assert_has_a_twin(labelling, folder, prompts(), vectors)


@pytest.mark.parametrize("kind", VISION_ENCODERS)
def test_a_vision_encoder_gives_its_class_token_or_else_its_mean(labelling, tmp_path, kind):
    settings, pooling = VISION_ENCODERS[kind]
    folder = tmp_path / kind
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    model, expected = saved(folder, transformers.AutoModel, kind, settings, processor), []
    model.config.mask_ratio = 0.0  # or a masked autoencoder would hide most of the frame
    for frame in FRAMES:
        with torch.no_grad():
            [states] = getattr(model, "vision_model", model)(**processor(Image.fromarray(frame), return_tensors="pt"))[
                0
            ]
        expected.append(
            states.mean(dim=(1, 2)) if states.ndim == 3 else states.mean(0) if pooling == "mean" else states[0]
        )
    asked = [Prompt("unread", frame) for frame in FRAMES]
    vectors = labelling(folder, inputs="image").vectors(asked)
    assert_close(vectors, expected)
    assert_has_a_twin(labelling, folder, asked, vectors, inputs="image")


@pytest.mark.slow
def test_a_sentence_transformers_model_gives_that_librarys_vector(labelling, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Dense

    texts, model = [prompt.text for prompt in prompts()], SentenceTransformer(MINILM, device="cpu")
    assert_close(labelling(MINILM).vectors(prompts()), model.encode(texts))
    assert labelling(MINILM, layer=3).spec.pooling == "mean"
    with pytest.raises(BadInput, match="reads at most 256"):
        labelling(MINILM).vectors([Prompt("cow " * 300)])

    model.append(Dense(384, 5))
    model.prompts, model.default_prompt_name = {"query": "query: "}, "query"
    model.save(str(tmp_path / "dense"), create_model_card=False)
    vectors = labelling(tmp_path / "dense").vectors(prompts())
    assert_close(vectors, model.encode(texts))
    assert_has_a_twin(labelling, tmp_path / "dense", prompts(), vectors)

    def pinned():
        return [labelling(tmp_path / "dense", pooling=pooling).spec.model for pooling in ("auto", "mean")]

    before = pinned()
    Dense(384, 5).save(str(tmp_path / "dense" / "3_Dense"))
    assert [ours == theirs for ours, theirs in zip(pinned(), before, strict=True)] == [False, True]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"inputs": "image"}, "is a text encoder. Set it to text"),
        ({"generate_tokens": 4}, "is a text encoder, and can't write"),
        ({"chat": True}, "labeller.chat is true, but .* is a text encoder"),
        ({"backend": "vllm"}, "runs decoders"),
        ({"pooling": "sentence"}, "needs a sentence-transformers model"),
        ({"layer": 3}, "has 2 layers"),
    ],
)
def test_what_an_encoder_cannot_do_is_refused_with_its_cause(labelling, tmp_path, words, settings, cause):
    saved(tmp_path / "bert", transformers.AutoModel, "bert", SIZES | {"vocab_size": len(words)}, words)
    with pytest.raises(BadInput, match=cause):
        labelling(tmp_path / "bert", **settings)


def test_an_encoder_may_lack_only_weights_that_are_never_run(labelling, tmp_path, words):
    loader, settings = transformers.AutoModelForMaskedLM, SIZES | {"vocab_size": len(words)}
    model = saved(tmp_path / "unpooled", loader, "bert", settings, words)
    assert np.isfinite(labelling(tmp_path / "unpooled").vectors(prompts())).all()
    del model.bert.encoder.layer[1].output
    model.save_pretrained(tmp_path / "unpooled")
    with pytest.raises(BadInput, match=r"has no weights for encoder\.layer\.1\.output"):
        labelling(tmp_path / "unpooled")


def test_a_speech_model_is_refused_as_one(labelling, tmp_path, words):
    settings = TEXT_ENCODERS["bart"] | {"max_source_positions": 8}
    saved(tmp_path / "whisper", transformers.AutoModel, "whisper", settings, words)
    with pytest.raises(BadInput, match="reads input_features, and neither text nor images"):
        labelling(tmp_path / "whisper")


@pytest.mark.parametrize(("chat", "has_template"), [(False, True), (None, False)])
def test_a_decoder_needs_its_chat_template_to_read_images(chat, has_template):
    with pytest.raises(BadInput, match=r"labeller\.chat must be true with images"):
        fit_to_model(LabellerSettings(inputs="image", chat=chat), Traits("decoder", (8, 8), "last", has_template))
