"""The `vllm_server` back end against transformers, through a real `vllm serve`."""

import json
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import pytest
from reference import MODES, NEW_TOKENS
from serving import serve
from tiny_models import CONTEXT

from resources.errors import BadInput
from resources.models.chat_model import Question
from resources.models.labeller import Connection
from resources.models.openai_chat import OpenAiChatModel
from resources.models.transformers_chat import TransformersChatModel
from resources.models.vllm_server import VllmServerLabeller

SERVED_CONTEXT = 400
SUITS = {
    "ALL": MODES,
    "LAST": [("last", "prompt"), ("last", "generated")],
    "MEAN": [("mean", "prompt"), ("mean", "both")],
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Starts each server once: one that generates, or one with a pooling type."""
    with ExitStack() as servers:

        @cache
        def start(model, kind):
            options = ["--max-model-len", str(SERVED_CONTEXT)]
            if kind != "generate":
                pooler = {"task": "token_embed" if kind == "ALL" else "embed", "pooling_type": kind}
                options += ["--runner", "pooling", "--convert", "embed", "--pooler-config", json.dumps(pooler)]
            return servers.enter_context(serve(model.folder, tmp_path_factory.mktemp("log") / "serve.log", *options))

        yield start


def labeller(model, pooling_url, generation_url=None, mode=("last", "prompt"), **changes):
    return VllmServerLabeller(model.config(*mode, connection=Connection(pooling_url, generation_url), **changes))


@pytest.mark.parametrize(("kind", "mode"), [(kind, mode) for kind in SUITS for mode in SUITS[kind]], ids=str)
def test_text_labels_match(text, url, kind, mode, agree):
    client, expected = labeller(text, url(text, kind), mode=mode), text.labels(*mode)
    agree(client.label(text.answered).vectors, expected)
    agree(client.label(text.answered[1:2]).vectors, expected[1:2])


@pytest.mark.parametrize(("kind", "pooling"), [("LAST", "last"), ("ALL", "last"), ("ALL", "mean")])
def test_image_labels_match(vision, url, kind, pooling, agree):
    client, expected = labeller(vision, url(vision, kind), mode=(pooling, "prompt")), vision.labels(pooling, "prompt")
    agree(client.label(vision.prompts).vectors, expected)
    agree(client.label(vision.prompts[1:2]).vectors, expected[1:2])


def test_greedy_tokens_match(model, url):
    client = labeller(model, url(model, "ALL"), url(model, "generate"), generate_tokens=NEW_TOKENS)
    assert client.generate(model.prompts) == [prompt.generation for prompt in model.answered]


def test_sampling_depends_on_the_seed_and_not_on_the_batch(model, url):
    urls, sampling = (url(model, "ALL"), url(model, "generate")), {"generate_tokens": NEW_TOKENS, "temperature": 1.0}
    client = labeller(model, *urls, **sampling)
    sampled = client.generate(model.prompts)
    assert [client.generate([prompt])[0] for prompt in model.prompts] == sampled
    assert not set(labeller(model, *urls, **sampling, generation_seed=1).generate(model.prompts)) & set(sampled)


@pytest.mark.parametrize("method", ["label", "generate"])
@pytest.mark.parametrize("context", [CONTEXT, SERVED_CONTEXT])
def test_a_prompt_longer_than_the_models_or_the_servers_context_is_refused(model, url, method, context):
    client = labeller(model, url(model, "ALL"), url(model, "generate"), generate_tokens=1)
    with pytest.raises(BadInput, match=f"at most {context}"):
        getattr(client, method)([replace(model.prompts[0], text=" wood" * context)])


@pytest.mark.parametrize(
    ("kind", "mode"), [(kind, mode) for kind in SUITS for mode in MODES if mode not in SUITS[kind]], ids=str
)
def test_a_server_that_pools_another_way_is_refused(text, url, kind, mode):
    with pytest.raises(BadInput, match=f"pools by {kind}.*--pooler-config"):
        labeller(text, url(text, kind), mode=mode)


def test_a_server_with_another_model_is_refused(text, vision, url):
    with pytest.raises(BadInput, match=f"serves {text.folder}"):
        labeller(vision, url(text, "ALL"))


def test_a_server_with_the_other_runner_is_refused(text, url):
    with pytest.raises(BadInput, match="--runner pooling"):
        labeller(text, url(text, "generate"))
    with pytest.raises(BadInput, match="--runner generate"):
        labeller(text, url(text, "ALL"), url(text, "ALL"), generate_tokens=1).generate(text.prompts)


def test_a_server_that_wraps_images_another_way_is_refused(vision, url, monkeypatch):
    client = labeller(vision, url(vision, "ALL"))
    processor = client._requests.format.processor
    monkeypatch.setattr(processor, "chat_template", processor.chat_template.replace("assistant", "system"))
    with pytest.raises(BadInput, match="other tokens"):
        client.label(vision.prompts)


def test_the_players_openai_back_end_replies_as_transformers_does_and_keeps_to_its_choices(text, tmp_path):
    questions, choices = [Question(prompt.text, 0, NEW_TOKENS) for prompt in text.prompts], ("left", "make_wood_sword")
    compact = json.dumps({"backend": "xgrammar", "disable_any_whitespace": True})
    options = ("--generation-config", "vllm", "--structured-outputs-config", compact)
    with serve(text.folder, tmp_path / "serve.log", *options) as address:
        config = text.config("last", "generated", connection=Connection(address))
        assert OpenAiChatModel(config).reply(questions) == TransformersChatModel(config).reply(questions)
        replies = OpenAiChatModel(config).reply([q._replace(max_tokens=64, choices=choices) for q in questions])
        weighed = [q._replace(max_tokens=64, choices=("A", "B"), wants_probabilities=True) for q in questions]
        for reply in OpenAiChatModel(config).reply(weighed):
            assert 0.5 <= reply.probabilities["AB".index(reply.text)] < 1
    assert {reply.text for reply in replies} <= set(choices)
