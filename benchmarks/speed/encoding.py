"""Labels a second from all-MiniLM-L6-v2, against sentence-transformers' own `encode` on the same prompts."""

from assets.planner.plan import AssetPartition
from benchmarks.speed.race import Rounds
from benchmarks.speed.workload import Workload
from ops.llm.labels.labelling import load_labelling
from ops.llm.labels.stored_prompts import part_size
from ops.llm.text.settings import PROMPTS
from resources.models.labeller import Prompt
from resources.store.tables import read_table

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
COUNT, QUICK_COUNT = 512, 8  # in a round


def prompts(workload: Workload) -> list[str]:
    """A shard's distinct ones, in its order."""
    texts = read_table(workload.artifact("prompts", "0"), PROMPTS)["prompt"].unique(maintain_order=True)
    return texts.head(QUICK_COUNT if workload.is_quick else COUNT).to_list()


def baseline(workload: Workload) -> Rounds:
    from sentence_transformers import SentenceTransformer

    model, texts = SentenceTransformer(MODEL), prompts(workload)
    while True:
        yield len(model.encode(texts))


def craftline(workload: Workload) -> Rounds:
    plan, texts = workload.plan(f"labeller.model={MODEL}", "awr.arms=[real]"), prompts(workload)
    step = plan.steps[AssetPartition("hidden_states", "0")]
    labelling = load_labelling(step.recipe.labeller, step.locations, plan.experiment.execution)
    part = part_size(labelling, plan.experiment.execution)  # as a shard is labelled
    while True:
        yield sum(len(labelling.label(list(map(Prompt, texts[n : n + part])))) for n in range(0, len(texts), part))
