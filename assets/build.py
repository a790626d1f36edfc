"""The one path from "this artifact is missing" to "published", whoever runs it."""

import importlib
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from assets.games import samples_behind
from assets.planner.plan import Step
from assets.registry import KINDS, POLICY_LOADERS
from ops.checks import ChecksFailed
from ops.envs.hosting import hosting_games
from ops.execution.settings import ExecutionSettings
from ops.job import Job
from resources.errors import CraftlineError
from resources.runtime.memory import release_if_crowded, return_freed_memory
from resources.runtime.progress import overhearing
from resources.store.artifact import Artifact
from resources.store.checkpoints import Checkpoints, ProgressWriter
from resources.store.manifest import (
    CheckResult,
    Manifest,
    Timings,
    content_digest,
    inputs_digest,
    list_files,
    provenance,
)
from resources.store.store import REBUILD, ArtifactStore


class InputMissing(CraftlineError):
    pass


class Ensured(NamedTuple):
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
) -> Ensured:
    """Reuse the step's artifact if it was made from these very inputs, and otherwise build it.

    Inputs are looked up in the store by fingerprint, unless they are given. Once `should_stop` says so, a long
    step saves its progress and raises `Stopped`. One that `is_watched` prints no progress of its own.
    """
    inputs = _find_inputs(step, store) if inputs is None else inputs
    if present := _made_from(inputs, step, store):
        return Ensured(present, was_built=False)
    release_if_crowded()
    return_freed_memory()
    return Ensured(_build(step, inputs, store, execution, dagster_run_id, should_stop, is_watched), was_built=True)


def find_current(step: Step, store: ArtifactStore) -> Artifact | None:
    """The artifact that `ensure` would reuse. Raises if an input is missing."""
    return _made_from(_find_inputs(step, store), step, store)


def _made_from(inputs: Sequence[Artifact], step: Step, store: ArtifactStore) -> Artifact | None:
    present = store.find(step.asset, step.fingerprint)
    return present if present and present.manifest.inputs == tuple(found.manifest.ref for found in inputs) else None


def _build(
    step: Step,
    inputs: Sequence[Artifact],
    store: ArtifactStore,
    execution: ExecutionSettings,
    dagster_run_id: str | None,
    should_stop: Callable[[], bool],
    is_watched: bool,
) -> Artifact:
    kind, started = KINDS[step.asset], time.time()
    refs = tuple(artifact.manifest.ref for artifact in inputs)
    progress = store.checkpoint_folder(step.asset, step.fingerprint)
    # Progress made on other bytes of the same inputs must not be resumed.
    saves = progress / inputs_digest(refs)
    games = samples_behind(step, inputs, saves)
    checkpoints = Checkpoints(saves, execution.checkpoint_seconds, should_stop)
    log = ProgressWriter(store.progress_log(step.asset, step.fingerprint), inputs_digest(refs))
    # A job's own output is followed whole.
    with store.staging(step.asset, step.fingerprint) as output, overhearing(log.note) if is_watched else nullcontext():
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
            peers=[peer for fingerprint in step.peers if (peer := store.find(step.asset, fingerprint))],
            is_rebuild=(progress / REBUILD).exists(),
            progress_log=log,
            is_watched=is_watched,
        )
        with hosting_games():
            summary = importlib.import_module(kind.op).build(job)
        files = list_files(output)
        manifest = Manifest(
            asset=step.asset,
            partition=step.node.partition,
            fingerprint=step.fingerprint,
            digest=content_digest(files),
            code_version=kind.code_version,
            settings=step.settings,
            locations=dict(step.locations),
            inputs=refs,
            files=files,
            summary=summary,
            games=games,
            provenance=provenance(dagster_run_id),
            timings=Timings(started=started, seconds=time.time() - started),
        )
        unchecked = Artifact(output, manifest)
        checks = tuple(CheckResult(name=c.name, problem=c.find_problem(unchecked, job)) for c in kind.load_checks())
        if any(check.problem for check in checks):
            shutil.rmtree(progress, ignore_errors=True)  # it may hold the fault
            raise ChecksFailed(checks)
        published = store.publish(Artifact(output, manifest.model_copy(update={"checks": checks})))
    shutil.rmtree(progress, ignore_errors=True)
    return published


def _find_inputs(step: Step, store: ArtifactStore) -> list[Artifact]:
    inputs = []
    for node, fingerprint in step.inputs:
        if (artifact := store.find(node.asset, fingerprint)) is None:
            raise InputMissing(
                f"It needs {node.name}, which has not been built with these settings. "
                "Materialise that first, or run the whole experiment."
            )
        inputs.append(artifact)
    return inputs
