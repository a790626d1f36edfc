import json

import jsonschema
import pytest
import torch
import transformers

from ops.execution.settings import ExecutionSettings
from ops.llm.chat.backends import CachedChatModel
from ops.llm.chat.settings import ChatSettings
from resources.models.chat_model import Question, object_schema

ITEMS = {"type": "array", "items": {"type": "string", "enum": ["2 wood", "wood_pickaxe"]}, "maxItems": 2}
SCHEMA = object_schema(needs=ITEMS, place={"type": "string", "enum": ["tree", "cow"]})


@pytest.fixture
def chat(save_tiny_model, tmp_path):
    settings = ChatSettings(model=str(save_tiny_model()))
    return CachedChatModel("writer", settings, {}, ExecutionSettings(), tmp_path / "replies", "Think. ")


@pytest.mark.slow
def test_a_model_with_random_weights_is_held_to_the_schema_and_a_free_reply_beside_it_is_not(chat):
    *held, free = chat.ask(
        [Question("Think. What?", seed, 64, schema=SCHEMA if seed < 6 else None) for seed in range(7)]
    )
    for reply in held:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert len({reply.text for reply in held}) > 1
    assert not free.text.startswith('{"needs"')


def test_probabilities_are_those_of_a_plain_forward_pass_and_are_kept(chat, tokenizer, tmp_path):
    texts = ("Think. Which?", "Think. Which of these two is better?")
    questions = [Question(text, 0, 16, ("A", "B"), wants_probabilities=True) for text in texts]
    model, replies = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model"), chat.ask(questions)
    for question, reply in zip(questions, replies, strict=True):
        turn = [{"role": "user", "content": question.text}]
        with torch.no_grad():
            logits = model(
                **tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
            ).logits
        expected = logits[0, -1, tokenizer.convert_tokens_to_ids(["A", "B"])].softmax(0)
        assert reply.probabilities == pytest.approx(expected.tolist(), abs=1e-4)
        assert chat.store.get(question) == reply
        assert chat.store.get(question._replace(wants_probabilities=False)) is None
