"""Checks on a finished artifact, read back from disk. One that fails keeps it from being published."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ops.data.imports.settings import ImportRecipe
from ops.data.settings import RETURNS, AdoptedRecipe
from ops.evaluation.settings import EPISODES
from ops.job import Job
from ops.llm.labels.settings import GENERATIONS, STATS, layer_suffix, vectors_file
from ops.llm.labels.stored_labels import StoredLabels
from ops.llm.text.schedule import labelled_steps
from ops.llm.text.settings import FRAMES, PROMPTS
from resources.errors import CraftlineError
from resources.store.arrays import StoredArray
from resources.store.artifact import Artifact
from resources.store.manifest import CheckResult
from resources.store.tables import read_table
from resources.store.tensors import WEIGHTS, read_tensors
from resources.store.trajectories import Trajectories

FindProblem = Callable[[Artifact, Job[Any]], str | None]


class Check(NamedTuple):
    name: str
    description: str
    find_problem: FindProblem


class ChecksFailed(CraftlineError):
    def __init__(self, results: Sequence[CheckResult]) -> None:
        problems = [f"{result.name}: {result.problem}" for result in results if result.problem]
        super().__init__(f"A check failed, so nothing was published. {' '.join(problems)}")
        self.results = results


def _mismatch(**found_and_expected: tuple[object, object]) -> str | None:
    for name, (found, expected) in found_and_expected.items():
        if found != expected:
            return f"Found {found} for {name.replace('_', ' ')}, instead of {expected}."
    return None


def _not_finite(name: str, *arrays: np.ndarray) -> str | None:
    return None if all(np.isfinite(array).all() for array in arrays) else f"There is a NaN or an infinity in {name}."


def _stored_not_finite(**arrays: StoredArray) -> str | None:
    problems = (_not_finite(name, block) for name, array in arrays.items() for block in array.blocks())
    return next(filter(None, problems), None)


def _trajectory_rows(artifact: Artifact, job: Job[Any]) -> str | None:
    shard = Trajectories(artifact)
    match job.recipe:
        case ImportRecipe():
            expected = job.recipe.steps
        case AdoptedRecipe():
            expected = Trajectories(job.one("imported")).steps
        case _:
            expected = job.recipe.dataset.steps_per_shard
    return _mismatch(
        steps=(shard.steps, expected),
        actions=(len(shard.actions), shard.steps),
        rewards=(len(shard.rewards), shard.steps),
        log_probs=(len(shard.log_probs), shard.steps),
        observation_bits=(len(shard.bits), shard.steps + len(shard)),
        observation_values=(len(shard.values), shard.steps + len(shard)),
    )


def _trajectory_values(artifact: Artifact, _: Job[Any]) -> str | None:
    shard = Trajectories(artifact)
    by_policy = any(ref.asset.endswith("_policy") for ref in artifact.manifest.inputs)
    known = {"log_probs": shard.log_probs} if by_policy else {}  # other players may have none
    return _stored_not_finite(observations=shard.values, rewards=shard.rewards, **known)


def _rows_at_steps(artifact: Artifact, job: Job[Any], table: str, every: int) -> str | None:
    expected = np.column_stack(labelled_steps(Trajectories(job.one("trajectories")).lengths, every))
    found = read_table(artifact, table).select("episode", "step").to_numpy()
    if np.array_equal(found, expected):
        return None
    return _mismatch(rows=(len(found), len(expected))) or "The rows are not in the order of the steps."


def _return_values(artifact: Artifact, _: Job[Any]) -> str | None:
    return _not_finite("the returns", read_table(artifact, RETURNS).to_numpy())


def _prompt_rows(artifact: Artifact, job: Job[Any]) -> str | None:
    problem = _rows_at_steps(artifact, job, PROMPTS, job.recipe.labeller.every)
    if problem or not job.recipe.labeller.reads_images:
        return problem
    return _mismatch(frames=(len(StoredArray(artifact, FRAMES)), len(read_table(artifact, PROMPTS))))


def _generation_rows(artifact: Artifact, job: Job[Any]) -> str | None:
    return _mismatch(rows=(len(read_table(artifact, GENERATIONS)), len(read_table(job.one("prompts"), PROMPTS))))


def _in_each_layer(find_problem: Callable[[StoredArray, Job[Any]], str | None]) -> FindProblem:
    def find(artifact: Artifact, job: Job[Any]) -> str | None:
        spec = job.recipe.labeller
        names = [vectors_file(layer_suffix(spec.layer, layer)) for layer in spec.layers or (spec.layer,)]
        return next(filter(None, (find_problem(StoredArray(artifact, name), job) for name in names)), None)

    return find


def _label_rows(artifact: Artifact, job: Job[Any]) -> str | None:
    is_present = StoredLabels(artifact).is_present
    shape = (int(is_present.sum()), job.recipe.labeller.width)
    in_layers = _in_each_layer(lambda vectors, _: _mismatch(shape=(vectors.shape, shape)))
    return _mismatch(rows=(len(is_present), len(read_table(job.one("prompts"), PROMPTS)))) or in_layers(artifact, job)


@_in_each_layer
def _zero_labels(vectors: StoredArray, _: Job[Any]) -> str | None:
    count = sum(int((~block.any(axis=1)).sum()) for block in vectors.blocks())
    return f"{count} labels are all zeros. A labeller must raise an error when it fails." if count else None


@_in_each_layer
def _alike_labels(vectors: StoredArray, _: Job[Any]) -> str | None:
    first = vectors[:1]
    tolerance = 1e-5 * np.abs(first).max()  # equal inputs differ this much from batch to batch
    if len(vectors) == 1 or not all((np.abs(block - first) <= tolerance).all() for block in vectors.blocks()):
        return None
    return "Every step got the same label. Check that labeller.template shows what changes in the scene."


def _stats_rows(artifact: Artifact, job: Job[Any]) -> str | None:
    stats = read_tensors(artifact, STATS)
    return _mismatch(
        labels=(int(stats["count"]), sum(len(StoredArray(shard, vectors_file())) for shard in job.inputs)),
        shape=(stats["mean"].shape, (job.recipe.labeller.width,)),
    )


def _evaluated_worlds(artifact: Artifact, job: Job[Any]) -> str | None:
    worlds = read_table(artifact, EPISODES)["world"]
    episodes = job.recipe.evaluation.episodes
    return _mismatch(episodes=(len(worlds), episodes), distinct_worlds=(worlds.n_unique(), episodes))


def _lines_up(description: str, find_problem: FindProblem) -> Check:
    return Check("rows_line_up", description, find_problem)


def _finite(find_problem: FindProblem) -> Check:
    return Check("values_are_finite", "No value is NaN or infinite.", find_problem)


def _tensors(artifact: Artifact, file: str) -> str | None:
    return _not_finite(file, *read_tensors(artifact, file).values())


SHARD = (
    _lines_up("Each episode has T actions and T + 1 observations, and no step is lost.", _trajectory_rows),
    _finite(_trajectory_values),
)
LABEL = (
    _lines_up("There is a label of the model's width for each prompt.", _label_rows),
    _finite(_in_each_layer(lambda vectors, _: _stored_not_finite(labels=vectors))),
    Check("no_label_is_zero", "No label is all zeros.", _zero_labels),
    Check("labels_differ", "The labels are not all alike.", _alike_labels),
)
STATISTIC = (
    _lines_up("The statistics cover every label.", _stats_rows),
    _finite(lambda artifact, _: _tensors(artifact, STATS)),
)

RETURN = (
    _lines_up("There is a row for each step, in order.", lambda a, job: _rows_at_steps(a, job, RETURNS, 1)),
    _finite(_return_values),
)
PROMPT = (_lines_up("There is a prompt for each labelled step, in order.", _prompt_rows),)
GENERATION = (_lines_up("There is a generation for each prompt.", _generation_rows),)
POLICY = (_finite(lambda artifact, _: _tensors(artifact, WEIGHTS)),)
POLICY_IF_TRAINED = (_finite(lambda artifact, _: _tensors(artifact, WEIGHTS) if WEIGHTS in artifact else None),)
EVALUATION = (
    _lines_up("Each world was played once.", _evaluated_worlds),
    _finite(lambda artifact, _: _not_finite("the returns", read_table(artifact, EPISODES)["return"].to_numpy())),
)
