"""Checks read a finished artifact back from disk, and one that fails keeps it from being published.

Each asset names one of the tuples at the end of this file, as in `checks="ops.checks:POLICY"`.

An *artifact* is the folder that one partition of an asset builds, and to *publish* it is to put it in the store. The
*job* that built it holds its inputs and its *recipe*, which is its settings. A *shard* is one piece of the dataset. A
*labeller* is a model that reads a *prompt* about a step, and gives a vector, the *label*. A *generation* is text that
it writes. A *world* is one numbered start of the game.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ops.data.imports.settings import ImportRecipe
from ops.data.settings import RETURNS, AdoptedRecipe
from ops.evaluation.settings import EPISODES, TRIALS
from ops.job import Job
from ops.llm.labels.settings import GENERATIONS, STATS, WRITINGS, layer_suffix, vectors_file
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
"""It takes an artifact and the job that built it, and returns what is wrong in a sentence, or None."""


class Check(NamedTuple):
    """A `Check` is one named test of an artifact. Its description says what holds when it passes."""

    name: str
    description: str
    find_problem: FindProblem


class ChecksFailed(CraftlineError):
    """An artifact failed a check, and so was not published. `results` also holds the checks that passed."""

    def __init__(self, results: Sequence[CheckResult]) -> None:
        problems = [f"{result.name}: {result.problem}" for result in results if result.problem]
        super().__init__(f"A check failed, so nothing was published. {' '.join(problems)}")
        self.results = results


def _first_mismatch(**actual_and_expected: tuple[object, object]) -> str | None:
    """Describe the first pair whose two values differ, calling it by its keyword."""
    for name, (actual, expected) in actual_and_expected.items():
        if actual != expected:
            return f"Found {actual} for {name.replace('_', ' ')}, instead of {expected}."
    return None


def _find_non_finite(name: str, arrays: Iterable[np.ndarray]) -> str | None:
    """Say so if any of the arrays has a NaN or an infinity. `name` is what the message calls them."""
    for array in arrays:
        if not np.isfinite(array).all():
            return f"There is a NaN or an infinity in {name}."
    return None


def _check_one_row_per_step(artifact: Artifact, job: Job[Any], table: str, every: int) -> str | None:
    """Check that a table has a row for steps 0, `every`, 2 * `every`… of each input episode, in order."""
    episode_lengths = Trajectories(job.one("trajectories")).lengths
    expected = np.column_stack(labelled_steps(episode_lengths, every))
    actual = read_table(artifact, table).select("episode", "step").to_numpy()

    if np.array_equal(actual, expected):
        return None
    if len(actual) == len(expected):
        return "The rows are not in the order of the steps."
    return _first_mismatch(rows=(len(actual), len(expected)))


def _prompt_count(job: Job[Any]) -> int:
    return len(read_table(job.one("prompts"), PROMPTS))


def _check_trajectory_rows(artifact: Artifact, job: Job[Any]) -> str | None:
    shard = Trajectories(artifact)
    match job.recipe:
        case ImportRecipe():
            expected_steps = job.recipe.steps
        case AdoptedRecipe():
            expected_steps = Trajectories(job.one("imported")).steps
        case _:
            expected_steps = job.recipe.dataset.steps_per_shard

    observation_count = shard.steps + len(shard)  # each episode has one more than it has steps
    return _first_mismatch(
        steps=(shard.steps, expected_steps),
        actions=(len(shard.actions), shard.steps),
        rewards=(len(shard.rewards), shard.steps),
        log_probs=(len(shard.log_probs), shard.steps),
        observation_bits=(len(shard.bits), observation_count),
        observation_values=(len(shard.values), observation_count),
    )


def _check_trajectories_finite(artifact: Artifact, _: Job[Any]) -> str | None:
    shard = Trajectories(artifact)
    arrays = {"observations": shard.values, "rewards": shard.rewards}
    was_played_by_policy = any(ref.asset.endswith("_policy") for ref in artifact.manifest.inputs)
    if was_played_by_policy:  # other players may have no log-probabilities
        arrays["log_probs"] = shard.log_probs

    for name, array in arrays.items():
        problem = _find_non_finite(name, array.blocks())
        if problem:
            return problem
    return None


def _check_return_rows(artifact: Artifact, job: Job[Any]) -> str | None:
    return _check_one_row_per_step(artifact, job, RETURNS, every=1)


def _check_returns_finite(artifact: Artifact, _: Job[Any]) -> str | None:
    return _find_non_finite("the returns", [read_table(artifact, RETURNS).to_numpy()])


def _check_prompt_rows(artifact: Artifact, job: Job[Any]) -> str | None:
    problem = _check_one_row_per_step(artifact, job, PROMPTS, job.recipe.labeller.every)
    if problem:
        return problem
    if job.recipe.labeller.reads_images:
        return _first_mismatch(frames=(len(StoredArray(artifact, FRAMES)), len(read_table(artifact, PROMPTS))))
    return None


def _check_generation_rows(artifact: Artifact, job: Job[Any]) -> str | None:
    return _first_mismatch(rows=(len(read_table(artifact, GENERATIONS)), _prompt_count(job)))


def _check_writing_rows(artifact: Artifact, job: Job[Any]) -> str | None:
    return _first_mismatch(rows=(len(read_table(artifact, WRITINGS)), _prompt_count(job)))


def _vectors_by_layer(artifact: Artifact, job: Job[Any]) -> Iterator[StoredArray]:
    """Yield the (labels, width) vectors of each layer that the labeller saves."""
    labeller = job.recipe.labeller
    for layer in labeller.layers or (labeller.layer,):
        yield StoredArray(artifact, vectors_file(layer_suffix(labeller.layer, layer)))


def _check_label_rows(artifact: Artifact, job: Job[Any]) -> str | None:
    is_present = StoredLabels(artifact).is_present
    problem = _first_mismatch(rows=(len(is_present), _prompt_count(job)))
    if problem:
        return problem

    expected_shape = (int(is_present.sum()), job.recipe.labeller.width)
    for vectors in _vectors_by_layer(artifact, job):
        problem = _first_mismatch(shape=(vectors.shape, expected_shape))
        if problem:
            return problem
    return None


def _check_labels_finite(artifact: Artifact, job: Job[Any]) -> str | None:
    for vectors in _vectors_by_layer(artifact, job):
        problem = _find_non_finite("labels", vectors.blocks())
        if problem:
            return problem
    return None


def _check_no_label_is_zero(artifact: Artifact, job: Job[Any]) -> str | None:
    for vectors in _vectors_by_layer(artifact, job):
        zero_count = sum(np.count_nonzero(~block.any(axis=1)) for block in vectors.blocks())
        if zero_count:
            return f"{zero_count} labels are all zeros. A labeller must raise an error when it fails."
    return None


def _check_labels_differ(artifact: Artifact, job: Job[Any]) -> str | None:
    for vectors in _vectors_by_layer(artifact, job):
        first = vectors[:1]
        tolerance = 1e-5 * np.abs(first).max()  # equal inputs differ this much from batch to batch
        if len(vectors) > 1 and all((np.abs(block - first) <= tolerance).all() for block in vectors.blocks()):
            return "Every step got the same label. Check that labeller.template shows what changes in the scene."
    return None


def _check_stats_cover_labels(artifact: Artifact, job: Job[Any]) -> str | None:
    stats = read_tensors(artifact, STATS)
    label_count = sum(len(StoredArray(shard, vectors_file())) for shard in job.inputs)
    return _first_mismatch(
        labels=(int(stats["count"]), label_count),
        shape=(stats["mean"].shape, (job.recipe.labeller.width,)),
    )


def _check_stats_finite(artifact: Artifact, _: Job[Any]) -> str | None:
    return _find_non_finite(STATS, read_tensors(artifact, STATS).values())


def _check_weights_finite(artifact: Artifact, _: Job[Any]) -> str | None:
    return _find_non_finite(WEIGHTS, read_tensors(artifact, WEIGHTS).values())


def _check_weights_finite_if_present(artifact: Artifact, job: Job[Any]) -> str | None:
    if WEIGHTS not in artifact:
        return None
    return _check_weights_finite(artifact, job)


def _check_each_world_played_once(artifact: Artifact, job: Job[Any]) -> str | None:
    worlds = read_table(artifact, EPISODES)["world"]
    expected = job.recipe.evaluation.episodes
    return _first_mismatch(episodes=(len(worlds), expected), distinct_worlds=(worlds.n_unique(), expected))


def _check_evaluation_finite(artifact: Artifact, _: Job[Any]) -> str | None:
    return _find_non_finite("the returns", [read_table(artifact, EPISODES)["return"].to_numpy()])


def _check_each_prompt_tried_once(artifact: Artifact, job: Job[Any]) -> str | None:
    trials = read_table(artifact, TRIALS).select("asked", "world")
    prompt_count = len(job.recipe.steering.behaviours) + 1  # one of them asks for nothing
    expected = prompt_count * job.recipe.evaluation.episodes
    return _first_mismatch(trials=(len(trials), expected), distinct_trials=(trials.n_unique(), expected))


def _rows_line_up(description: str, find_problem: FindProblem) -> Check:
    return Check("rows_line_up", description, find_problem)


def _values_are_finite(find_problem: FindProblem) -> Check:
    return Check("values_are_finite", "No value is NaN or infinite.", find_problem)


SHARD = (
    _rows_line_up("Each episode has T actions and T + 1 observations, and no step is lost.", _check_trajectory_rows),
    _values_are_finite(_check_trajectories_finite),
)
RETURN = (
    _rows_line_up("There is a row for each step, in order.", _check_return_rows),
    _values_are_finite(_check_returns_finite),
)
PROMPT = (_rows_line_up("There is a prompt for each labelled step, in order.", _check_prompt_rows),)
GENERATION = (_rows_line_up("There is a generation for each prompt.", _check_generation_rows),)
WRITING = (_rows_line_up("There is a text for each prompt.", _check_writing_rows),)
LABEL = (
    _rows_line_up("There is a label of the model's width for each prompt.", _check_label_rows),
    _values_are_finite(_check_labels_finite),
    Check("no_label_is_zero", "No label is all zeros.", _check_no_label_is_zero),
    Check("labels_differ", "The labels are not all alike.", _check_labels_differ),
)
STATISTIC = (
    _rows_line_up("The statistics cover every label.", _check_stats_cover_labels),
    _values_are_finite(_check_stats_finite),
)
POLICY = (_values_are_finite(_check_weights_finite),)
POLICY_IF_TRAINED = (_values_are_finite(_check_weights_finite_if_present),)
EVALUATION = (
    _rows_line_up("Each world was played once.", _check_each_world_played_once),
    _values_are_finite(_check_evaluation_finite),
)
TRIAL = (_rows_line_up("Each world was played once under each prompt.", _check_each_prompt_tried_once),)
