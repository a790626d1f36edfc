"""The slow, obvious twin: one prompt at a time through transformers, sharing no code with the back ends."""

from dataclasses import replace

import numpy as np
import torch
import transformers
from PIL import Image
from tiny_models import LAYERS, WIDTH

from resources.models.labeller import Generation, LabellerConfig, Prompt

PREFIX = "You play a survival game. Gather wood, stone and iron, and sleep when it is safe. " * 4
ENDINGS = ["A cow is near.", "It is night, and two zombies come from the north. You have no sword.", "Lava!", "Lava!"]
IMAGE_SIZES = [(130, 110), (64, 96), (130, 110), (130, 110)]  # the last two prompts differ only in their pixels
NEW_TOKENS, ENDS_AFTER = 40, 5  # 40 is more than a block of the prefix cache
MODES = [("last", "prompt"), ("mean", "prompt"), ("last", "generated"), ("mean", "generated"), ("mean", "both")]
cosines = {}  # the lowest in each test, for the summary


class Reference:
    def __init__(self, folder, *, vision, images):
        self.folder, self.vision, self.images = folder, vision, images
        loader = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
        self.model = loader.from_pretrained(folder, dtype=torch.float32).eval()
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.tokenizer = self.processor.tokenizer if vision else self.processor
        random = np.random.default_rng(0)
        self.prompts = [
            Prompt(PREFIX + ending, random.integers(0, 256, (*size, 3), np.uint8) if images else None)
            for ending, size in zip(ENDINGS, IMAGE_SIZES, strict=True)
        ]
        # Random weights never write the end token, so a token that they do write is declared to be one.
        settings = self.model.generation_config
        settings.eos_token_id = [self.tokenizer.eos_token_id]
        settings.eos_token_id.append(self.greedy(self.prompts[0]).tokens[ENDS_AFTER - 1])
        settings.save_pretrained(folder)
        self.answered = [replace(prompt, generation=self.greedy(prompt)) for prompt in self.prompts]

    def config(self, pooling="last", pool_over="prompt", **changes):
        config = LabellerConfig(
            model=str(self.folder),
            revision=None,
            layer=LAYERS,
            pooling=pooling,
            chat=True,
            dtype="float32",
            width=WIDTH,
            fixed_prefix=PREFIX,
            device="cpu",
            batch_size=3,
            reads_images=self.images,
            generate_tokens=0 if pool_over == "prompt" else NEW_TOKENS,
            pool_over=pool_over,
            gpu_memory_share=0.2,
        )
        return replace(config, **changes)

    def greedy(self, prompt):
        tokens = []
        while len(tokens) < NEW_TOKENS and not set(tokens) & set(self.model.generation_config.eos_token_id):
            tokens.append(int(self._forward(prompt, tokens).logits[0, -1].argmax()))
        return Generation(self.tokenizer.decode(tokens, skip_special_tokens=True), tuple(tokens))

    def labels(self, pooling, pool_over, layer=LAYERS, prompts=None):
        vectors = []
        for prompt in prompts or self.answered:
            generated = prompt.generation.tokens
            states = self._forward(prompt, generated).hidden_states[layer][0].numpy()
            part = {"prompt": states[: -len(generated)], "generated": states[-len(generated) :], "both": states}
            vectors.append(part[pool_over][-1] if pooling == "last" else part[pool_over].mean(axis=0))
        return np.stack(vectors)

    @torch.no_grad()
    def _forward(self, prompt, generated):
        content = [{"type": "text", "text": prompt.text}] if self.vision else prompt.text
        if prompt.image is not None:
            content.append({"type": "image", "image": Image.fromarray(prompt.image)})
        inputs = self.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        more = torch.tensor([generated], dtype=torch.long)
        for key, tail in {"input_ids": more, "attention_mask": more * 0 + 1, "mm_token_type_ids": more * 0}.items():
            if key in inputs:
                inputs[key] = torch.cat([inputs[key], tail], dim=1)
        return self.model(**inputs, output_hidden_states=True, logits_to_keep=1, use_cache=False)


def lowest_cosine(found, expected):
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    return ((found * expected).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)).min()


def assert_agree(found, expected, name):
    assert (found.shape, found.dtype) == (expected.shape, np.float32)
    cosine = lowest_cosine(found, expected)
    assert cosine >= 0.999
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), np.linalg.norm(expected, axis=1), rtol=0.01)
    cosines[name] = min(cosine, cosines.get(name, np.inf))
