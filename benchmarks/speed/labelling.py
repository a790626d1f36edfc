"""Labels a second from the model's last layer, for distinct scenes after a long fixed prefix."""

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

PREFIX_TOKENS, QUICK_PREFIX_TOKENS = 1000, 50
QUICK_PROMPTS = 2  # in a round, which is otherwise half a batch
EVERY = 5
LENGTH_QUANTILES = (0, 0.5, 0.25, 0.75, 0.1, 0.9)


def fixed_prefix(workload: Workload) -> str:
    """The `full` template's rules, repeated to length. What the tokens say doesn't change the work."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.experiment().labeller.model)
    rules = read_template("full").partition("{%")[0]
    count = QUICK_PREFIX_TOKENS if workload.is_quick else PREFIX_TOKENS
    return tokenizer.decode(tokenizer(rules * 10)["input_ids"][:count]).rstrip() + "\n\n"


def prompt_rounds(workload: Workload, form: str) -> Iterator[list[str]]:
    """Each round has distinct prompts of about one length, as both sides would batch a whole shard's."""
    prefix = fixed_prefix(workload)
    count = QUICK_PROMPTS if workload.is_quick else workload.experiment().execution.label_batch_size // 2
    texts = sorted({getattr(scene, form) for scene in describe(*first_block(workload))[::EVERY]})
    texts.sort(key=len)
    starts = [int(share * (len(texts) - count)) for share in LENGTH_QUANTILES]
    return ([prefix + text for text in texts[start : start + count]] for start in itertools.cycle(starts))


@torch.no_grad()
def baseline(form: str, workload: Workload) -> Rounds:
    name, dtype = workload.experiment().labeller.model, workload.experiment().labeller.dtype
    device = torch_device("auto")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    for texts in prompt_rounds(workload, form):
        chats = [[{"role": "user", "content": text}] for text in texts]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        last_tokens = inputs.pop("attention_mask").sum(dim=1) - 1  # without a mask, attention takes its fastest path
        states = model(**inputs.to(device), output_hidden_states=True, use_cache=False).hidden_states[-1]
        yield len(states[range(len(texts)), last_tokens].cpu())


def craftline(form: str, workload: Workload, dtype: str | None = None) -> Rounds:
    template = workload.folder / "long.jinja"
    template.write_text(f"{fixed_prefix(workload)}{{{{ scene.{form} }}}}")
    plan = workload.plan(
        f"labeller.template={template}", f"labeller.dtype={dtype or workload.experiment().labeller.dtype}"
    )
    step = plan.steps[AssetPartition("hidden_states", "0")]
    labelling = load_labelling(step.recipe.labeller, step.locations, plan.experiment.execution)
    for texts in prompt_rounds(workload, form):
        yield len(labelling.label([Prompt(text) for text in texts]))


brief_baseline = functools.partial(baseline, "brief")
brief_craftline = functools.partial(craftline, "brief")
full_baseline = functools.partial(baseline, "text")
full_craftline = functools.partial(craftline, "text")
brief_in_bfloat16 = functools.partial(craftline, "brief", dtype="bfloat16")
