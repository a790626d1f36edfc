"""The `vllm` back end against transformers."""

import gc
import importlib
import json
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from reference import MODES, NEW_TOKENS
from tiny_models import CONTEXT

from resources.errors import BadInput
from resources.models.chat_model import Question, object_schema
from resources.models.transformers_chat import TransformersChatModel
from resources.models.vllm_labeller import VllmLabeller


@pytest.fixture(scope="module", autouse=True)
def _quick_forks():
    """Each forked engine would otherwise spend seconds importing the worker and collecting inherited objects."""
    if not torch.cuda.device_count():
        importlib.import_module("cpu_shim.worker")
        gc.freeze()


def started(config):
    return closing(VllmLabeller(config))


@pytest.mark.parametrize("mode", MODES, ids="-".join)
def test_labels_match_in_a_batch_and_alone_from_a_warm_cache(model, mode, agree):
    expected = model.labels(*mode)
    with started(model.config(*mode)) as labeller:
        agree(labeller.label(model.answered).vectors, expected)
        for index, prompt in enumerate(model.answered):
            agree(labeller.label([prompt]).vectors, expected[[index]])


@pytest.mark.parametrize(("layer", "pooling"), [(0, "mean"), (2, "last")])
def test_an_inner_layer_matches(model, layer, pooling, agree):
    with started(model.config(pooling, layer=layer)) as labeller:
        agree(labeller.label(model.prompts).vectors, model.labels(pooling, "prompt", layer))


def test_a_lone_engine_has_the_whole_share_and_two_have_half_each(text):
    def shares():
        engines = labeller._engines.values()
        return [engine.llm_engine.vllm_config.cache_config.gpu_memory_utilization for engine in engines]

    with started(text.config("mean", "generated")) as labeller:
        labeller.generate(text.prompts[:1])
        assert shares() == [0.2]
        labeller.label(text.answered[:1])
        labeller.generate(text.prompts[:1])
        assert shares() == [0.1, 0.1]


def test_greedy_tokens_match_and_are_pooled_by_a_second_engine(model, agree):
    with started(model.config("mean", "generated")) as labeller:
        assert labeller.generate(model.prompts) == [prompt.generation for prompt in model.answered]
        agree(labeller.label(model.answered).vectors, model.labels("mean", "generated"))


def test_sampling_depends_on_the_seed_and_not_on_the_batch(model):
    config = model.config("mean", "generated", temperature=1.0)
    with started(config) as labeller:
        sampled = labeller.generate(model.prompts)
        assert [labeller.generate([prompt])[0] for prompt in model.prompts] == sampled
    with started(replace(config, generation_seed=1)) as labeller:
        assert not set(labeller.generate(model.prompts)) & set(sampled)


@pytest.mark.parametrize("mode", [("last", "prompt"), ("mean", "generated")], ids="-".join)
def test_the_shared_prefix_is_read_from_the_cache(text, mode, monkeypatch):
    import vllm

    outputs, encode = [], vllm.LLM.encode

    def spy(*args, **kwargs):
        encoded = encode(*args, **kwargs)
        outputs.extend(encoded)
        return encoded

    monkeypatch.setattr(vllm.LLM, "encode", spy)
    with started(text.config(*mode)) as labeller:
        for prompt in text.answered[:2]:
            labeller.label([prompt])
    first, second = outputs
    assert first.num_cached_tokens == 0
    assert second.num_cached_tokens >= 64


def test_a_vision_model_reads_text_alone(vision_without_images, agree):
    model = vision_without_images
    with started(model.config()) as labeller:
        agree(labeller.label(model.prompts).vectors, model.labels("last", "prompt"))


def test_bfloat16_matches(text, agree):
    with started(text.config(dtype="bfloat16")) as labeller:
        agree(labeller.label(text.prompts).vectors, text.labels("last", "prompt"))


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_two_spawned_tensor_parallel_workers_match(text, agree, monkeypatch):
    monkeypatch.delenv("VLLM_WORKER_MULTIPROC_METHOD", raising=False)
    with started(text.config(tensor_parallel=2)) as labeller:
        agree(labeller.label(text.prompts).vectors, text.labels("last", "prompt"))


@pytest.mark.parametrize("method", ["label", "generate"])
def test_a_prompt_longer_than_the_context_is_refused(model, method):
    prompt = replace(model.answered[0], text=" wood" * (CONTEXT - NEW_TOKENS))
    with started(model.config("mean", "both")) as labeller, pytest.raises(BadInput, match=f"at most {CONTEXT}"):
        getattr(labeller, method)([prompt])


def test_replies_match_and_keep_to_their_choices(text):
    config, choices = text.config("last", "generated", width=0), ("left", "make_wood_sword")
    questions = [Question(prompt.text, 0, NEW_TOKENS) for prompt in text.prompts]
    with started(config) as chat_model:
        assert chat_model.reply(questions) == TransformersChatModel(config).reply(questions)
        replies = chat_model.reply([q._replace(max_tokens=24, choices=choices) for q in questions])
        assert {reply.text for reply in replies} <= set(choices)
        weighed = [q._replace(choices=("A", "B"), wants_probabilities=True) for q in questions]
        for ours, theirs in zip(chat_model.reply(weighed), TransformersChatModel(config).reply(weighed), strict=True):
            assert ours.probabilities == pytest.approx(theirs.probabilities, abs=1e-3)
        schema = object_schema(goal={"type": "string", "enum": list(choices)})
        for reply in chat_model.reply([q._replace(max_tokens=64, schema=schema) for q in questions]):
            assert json.loads(reply.text)["goal"] in choices
