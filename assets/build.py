"""`ensure` reuses or builds one artifact. Every process that builds anything goes through it.

A *step* builds one partition of an asset. Its output in the store is an *artifact*, which is identified by a hash
called its *fingerprint*. The step's *op* is the module that does the work, and is given the step's settings, or
*recipe*, in a `Job`. The artifact's *manifest* records its files and what it was made from. To *publish* it is to move
its finished folder into the store.
"""

import importlib
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from assets.devices import using_devices
from assets.games import samples_behind
from assets.planner.plan import Step
from assets.registry import KINDS, POLICY_LOADERS, RECIPE_TYPES
from assets.spec import AssetKind
from ops.checks import ChecksFailed
from ops.envs.hosting import hosting_games
from ops.execution.settings import ExecutionSettings
from ops.job import Job
from resources.errors import CraftlineError
from resources.models.spending import capped_spending
from resources.runtime.memory import drop_compiled_code_if_many_maps, return_freed_memory
from resources.runtime.progress import forwarding_messages
from resources.store.artifact import Artifact
from resources.store.checkpoints import Checkpoints, ProgressWriter
from resources.store.manifest import (
    CheckResult,
    Manifest,
    Timings,
    content_digest,
    current_provenance,
    inputs_digest,
    list_files,
)
from resources.store.store import REBUILD, ArtifactStore


class InputMissing(CraftlineError):
    """The store lacks an artifact that a step reads."""


class Ensured(NamedTuple):
    """An `Ensured` is a step's artifact, and says whether it had to be built or was in the store already."""

    artifact: Artifact
    was_built: bool


def ensure(
    step: Step,
    store: ArtifactStore,
    execution: ExecutionSettings,
    *,
    inputs: Sequence[Artifact] | None = None,
    dagster_run_id: str | None = None,
    should_stop: Callable[[], bool] = lambda: False,
    is_watched: bool = False,
    backfill_id: str | None = None,
) -> Ensured:
    """Reuse the step's artifact if it was made from these very inputs, and otherwise build it.

    Inputs are looked up in the store by fingerprint, unless they are given. Once `should_stop` returns true, a long
    step saves its progress and raises `Stopped`. With `is_watched`, the run shows the step's progress, so the step
    prints none itself. Steps share a cap on tokens if they are of one Dagster run, or of one detached backfill.
    """
    if inputs is None:
        inputs = _find_inputs(step, store)

    stored = _find_built_from(inputs, step, store)
    if stored:
        return Ensured(stored, was_built=False)

    drop_compiled_code_if_many_maps()
    return_freed_memory()
    spending = capped_spending(execution.token_cap, store.spending, run=dagster_run_id or backfill_id)
    with using_devices(step, execution), spending:
        built = _build(step, inputs, store, execution, dagster_run_id, should_stop, is_watched)
    return Ensured(built, was_built=True)


def find_current(step: Step, store: ArtifactStore) -> Artifact | None:
    """Return the artifact that `ensure` would reuse, if there is one. Raise `InputMissing` if an input is missing."""
    return _find_built_from(_find_inputs(step, store), step, store)


def _find_inputs(step: Step, store: ArtifactStore) -> list[Artifact]:
    inputs = []
    for node, fingerprint in step.inputs:
        artifact = store.find(node.asset, fingerprint)
        if artifact is None:
            raise InputMissing(
                f"It needs {node.name}, which has not been built with these settings. "
                "Materialise that first, or run the whole experiment."
            )
        inputs.append(artifact)
    return inputs


def _find_built_from(inputs: Sequence[Artifact], step: Step, store: ArtifactStore) -> Artifact | None:
    """Return the step's stored artifact, unless it was built from inputs with other bytes than these."""
    stored = store.find(step.asset, step.fingerprint)
    if stored and stored.manifest.inputs == tuple(artifact.manifest.ref for artifact in inputs):
        return stored
    return None


def _build(
    step: Step,
    inputs: Sequence[Artifact],
    store: ArtifactStore,
    execution: ExecutionSettings,
    dagster_run_id: str | None,
    should_stop: Callable[[], bool],
    is_watched: bool,
) -> Artifact:
    """Call the step's op on an empty staging folder, check what it wrote, and publish the folder."""
    kind = KINDS[step.asset]
    input_refs = tuple(artifact.manifest.ref for artifact in inputs)

    progress_folder = store.checkpoint_folder(step.asset, step.fingerprint)
    # Progress made on other bytes of the same inputs must not be resumed.
    resumable_folder = progress_folder / inputs_digest(input_refs)
    game_samples = samples_behind(step, inputs, resumable_folder)
    checkpoints = Checkpoints(resumable_folder, execution.checkpoint_seconds, should_stop)
    progress_log = ProgressWriter(store.progress_log(step.asset, step.fingerprint), inputs_digest(input_refs))

    # A step in a SLURM job is not watched, and needs no notes, since the run follows the job's whole output.
    noting_messages = forwarding_messages(progress_log.note) if is_watched else nullcontext()
    with store.staging(step.asset, step.fingerprint) as output, noting_messages:
        job = Job(
            name=step.name,
            recipe=step.recipe,
            inputs=inputs,
            output=output,
            checkpoints=checkpoints,
            execution=execution,
            locations=step.locations,
            store=store,
            fingerprint=step.fingerprint,
            asset_order=list(KINDS),
            policy_loaders=POLICY_LOADERS,
            recipe_types=RECIPE_TYPES,
            peers=_published_peers(step, store),
            is_rebuild=(progress_folder / REBUILD).exists(),
            progress_log=progress_log,
            is_watched=is_watched,
        )
        with hosting_games():
            summary = importlib.import_module(kind.op).build(job)

        files = list_files(output)
        seconds = checkpoints.seconds_spent
        manifest = Manifest(
            asset=step.asset,
            partition=step.node.partition,
            fingerprint=step.fingerprint,
            digest=content_digest(files),
            code_version=kind.code_version,
            settings=step.settings,
            locations=dict(step.locations),
            inputs=input_refs,
            files=files,
            summary=summary,
            games=game_samples,
            provenance=current_provenance(dagster_run_id),
            timings=Timings(started=time.time() - seconds, seconds=seconds),
        )

        checks = _run_checks(kind, Artifact(output, manifest), job)
        if any(check.problem for check in checks):
            shutil.rmtree(progress_folder, ignore_errors=True)  # the saved progress may hold the fault
            raise ChecksFailed(checks)
        published = store.publish(Artifact(output, manifest.model_copy(update={"checks": checks})))

    shutil.rmtree(progress_folder, ignore_errors=True)
    return published


def _published_peers(step: Step, store: ArtifactStore) -> list[Artifact]:
    """Return the other shards that the step must agree with, as far as they have been built."""
    peers = [store.find(step.asset, fingerprint) for fingerprint in step.peers]
    return [peer for peer in peers if peer]


def _run_checks(kind: AssetKind, artifact: Artifact, job: Job[Any]) -> tuple[CheckResult, ...]:
    return tuple(
        CheckResult(name=check.name, problem=check.find_problem(artifact, job)) for check in kind.load_checks()
    )
