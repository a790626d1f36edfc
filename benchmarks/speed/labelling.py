"""These benchmarks measure labels a second from a model's last layer, for distinct scenes after a long prefix.

A scene's `form` is the attribute of `Scene` that goes into the prompt: `brief`, or `text` for the full description.
"""

import functools
import itertools
from collections.abc import Iterator

import torch
import transformers

from assets.planner.plan import AssetPartition
from benchmarks.speed.race import Rounds
from benchmarks.speed.text import first_block
from benchmarks.speed.workload import Workload
from ops.envs.craftax.scenes import describe
from ops.llm.labels.labelling import load_labelling
from ops.llm.text.template import read_template
from resources.models.labeller import Prompt
from resources.runtime.devices import torch_device

_PREFIX_TOKENS = 1000
_QUICK_PREFIX_TOKENS = 50
_QUICK_PROMPTS_PER_ROUND = 2  # a round is otherwise half a batch
_STEPS_BETWEEN_SCENES = 5
_LENGTH_QUANTILES = (0, 0.5, 0.25, 0.75, 0.1, 0.9)  # of the scenes in each round in turn


def _fixed_prefix(workload: Workload) -> str:
    """Return the rules from the template `full`, repeated to length. What the tokens say doesn't change the work."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.experiment().labeller.model)
    rules = read_template("full").partition("{%")[0]
    token_count = _QUICK_PREFIX_TOKENS if workload.is_quick else _PREFIX_TOKENS
    tokens = tokenizer(rules * 10)["input_ids"][:token_count]
    return tokenizer.decode(tokens).rstrip() + "\n\n"


def _prompts_by_round(workload: Workload, form: str) -> Iterator[list[str]]:
    """Yield each round's prompts. They are distinct and of about one length, as both sides would batch a shard's."""
    prefix = _fixed_prefix(workload)
    count = _QUICK_PROMPTS_PER_ROUND if workload.is_quick else workload.experiment().execution.label_batch_size // 2

    observations, layout = first_block(workload)
    scenes = describe(observations, layout)[::_STEPS_BETWEEN_SCENES]
    texts = sorted({getattr(scene, form) for scene in scenes}, key=lambda text: (len(text), text))

    for quantile in itertools.cycle(_LENGTH_QUANTILES):
        start = int(quantile * (len(texts) - count))
        yield [prefix + text for text in texts[start : start + count]]


@torch.no_grad()
def baseline(form: str, workload: Workload) -> Rounds:
    """Pass whole prompts through the whole model in one batch, and take the state at each one's last token."""
    labeller = workload.experiment().labeller
    device = torch_device("auto")
    tokenizer = transformers.AutoTokenizer.from_pretrained(labeller.model, padding_side="right")
    model = transformers.AutoModelForCausalLM.from_pretrained(labeller.model, dtype=labeller.dtype).to(device)

    for texts in _prompts_by_round(workload, form):
        chats = [[{"role": "user", "content": text}] for text in texts]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        last_tokens = inputs.pop("attention_mask").sum(dim=1) - 1  # without a mask, attention takes its fastest path
        states = model(**inputs.to(device), output_hidden_states=True, use_cache=False).hidden_states[-1]
        labels = states[range(len(texts)), last_tokens].cpu()
        yield len(labels)


def craftline(form: str, workload: Workload, dtype: str | None = None) -> Rounds:
    """Label the same prompts with Craftline's labeller, whose template has the prefix as its fixed text."""
    template = workload.folder / "long.jinja"
    template.write_text(_fixed_prefix(workload) + "{{ scene." + form + " }}")

    dtype = dtype or workload.experiment().labeller.dtype
    plan = workload.plan(f"labeller.template={template}", f"labeller.dtype={dtype}")
    step = plan.steps[AssetPartition("hidden_states", "0")]
    labelling = load_labelling(step.recipe.labeller, step.locations, plan.experiment.execution)

    for texts in _prompts_by_round(workload, form):
        yield len(labelling.label([Prompt(text) for text in texts]))


brief_baseline = functools.partial(baseline, "brief")
brief_craftline = functools.partial(craftline, "brief")
full_baseline = functools.partial(baseline, "text")
full_craftline = functools.partial(craftline, "text")
brief_in_bfloat16 = functools.partial(craftline, "brief", dtype="bfloat16")
