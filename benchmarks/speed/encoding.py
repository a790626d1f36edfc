"""The benchmark `encoder-labels` measures labels a second from all-MiniLM-L6-v2, against sentence-transformers.

`encoder-limit` measures how many the model's matrix products alone would allow.
"""

import math

from assets.planner.plan import AssetPartition
from benchmarks.speed.race import Rounds
from benchmarks.speed.workload import Workload
from ops.llm.labels.labelling import load_labelling
from ops.llm.labels.stored_prompts import part_size
from ops.llm.text.settings import PROMPTS
from resources.models.labeller import Prompt
from resources.store.tables import read_table

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_PROMPTS_PER_ROUND = 512
_QUICK_PROMPTS_PER_ROUND = 8
_TOKENS_AT_ONCE = 1024


def _prompt_texts(workload: Workload) -> list[str]:
    """Return the first distinct prompts of a shard, in the shard's order."""
    texts = read_table(workload.artifact("prompts", "0"), PROMPTS)["prompt"].unique(maintain_order=True)
    count = _QUICK_PROMPTS_PER_ROUND if workload.is_quick else _PROMPTS_PER_ROUND
    return texts.head(count).to_list()


def baseline(workload: Workload) -> Rounds:
    """Label the prompts with sentence-transformers' own `encode`."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(_MODEL)
    texts = _prompt_texts(workload)
    while True:
        yield len(model.encode(texts))


def craftline(workload: Workload) -> Rounds:
    """Label the prompts in parts, as a shard is labelled."""
    plan = workload.plan(f"labeller.model={_MODEL}", "awr.arms=[real]")
    texts = _prompt_texts(workload)
    step = plan.steps[AssetPartition("hidden_states", "0")]
    labelling = load_labelling(step.recipe.labeller, step.locations, plan.experiment.execution)
    prompts_per_part = part_size(labelling, plan.experiment.execution)

    while True:
        labels = 0
        for start in range(0, len(texts), prompts_per_part):
            part = [Prompt(text) for text in texts[start : start + prompts_per_part]]
            labels += len(labelling.label(part))
        yield labels


def limit(workload: Workload) -> Rounds:
    """Put as many tokens as the prompts have through the model's linear layers, with oneDNN, and do nothing else."""
    import torch
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(_MODEL, device="cpu").requires_grad_(False)
    texts = _prompt_texts(workload)
    token_count = sum(len(tokens) for tokens in model.tokenizer(texts)["input_ids"])
    layers = [layer for layer in model[0].auto_model.encoder.modules() if isinstance(layer, torch.nn.Linear)]
    inputs_by_layer = {layer: torch.ones(_TOKENS_AT_ONCE, layer.in_features).to_mkldnn() for layer in layers}
    batch_count = math.ceil(token_count / _TOKENS_AT_ONCE)
    tokens_per_prompt = token_count / len(texts)
    prompts_per_round = batch_count * _TOKENS_AT_ONCE / tokens_per_prompt

    while True:
        for _ in range(batch_count):
            for layer, inputs in inputs_by_layer.items():
                layer(inputs)
        yield prompts_per_round
