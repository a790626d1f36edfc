"""`craftline doctor` tries each thing that an experiment needs from this machine and its cluster.

Each check returns a sentence about what it found. It raises `_Skipped` or `_Warning` for those results, and any other
error if it fails.

The *home* is the folder that holds the store of built artifacts, with Dagster's and MLflow's records. The *labeller* is
the model that reads a prompt about the game and gives a vector, its *label*. Here the *player* is a language model that
chooses actions. A *plan* lists an experiment's *steps*, each of which builds one partition of an asset, and a
*preflight* tries out what they will load. The *further* studies are those other than the main one.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from assets.experiment.sweeps import variants_of
from assets.planner.gpu_memory import StageMemory, estimate_gpu_memory, gpu_memory_text, largest_of_each_stage
from assets.planner.needs import Durations, estimate_needs
from assets.planner.plan import Plan, Step, make_plan
from assets.planner.selection import Selection
from assets.planner.sources import with_imports
from assets.planner.status import status_of
from assets.preflight import Preflight, step_to_try_labeller
from assets.registry import GRAPH, place_of
from assets.settings import Experiment
from ops.execution.settings import WORKER
from ops.llm.player.settings import PLAYER
from pipeline.executors.queue import open_queue
from pipeline.executors.slurm import connect_to_slurm, require_accepted
from resources.errors import CraftlineError, one_line
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from resources.runtime.addresses import without_passwords
from resources.runtime.gpu_sizes import smallest_gpu_bytes

_Check = Callable[[Experiment, Home], str]


@dataclass(frozen=True)
class Finding:
    """A `Finding` is the result of one check. Its fields are keys of `--json`."""

    name: str
    result: Literal["ok", "warning", "failed", "skipped"]
    detail: str  # for a failure or a warning, with the fix
    field: str | None = None  # the setting to change


class _Skipped(Exception):
    """The check does not apply to this experiment."""


class _Warning(Exception):
    """A run would start, but may not work as well as it could."""

    def __init__(self, detail: str, field: str | None = None) -> None:
        super().__init__(detail)
        self.field = field


def run_checks(experiment: Experiment, home: Home) -> list[Finding]:
    """Run every check that the experiment calls for. One that fails doesn't stop the others."""
    checks: dict[str, _Check] = {"store": _check_store, "mlflow": _check_mlflow, "devices": _check_devices}
    if experiment.study == "main":
        checks["model"] = _check_labeller
    if experiment.uses_language_model:
        checks["player"] = _check_player
    if _assets_of_further_studies(experiment):
        checks["study"] = _check_further_studies
    checks["memory"] = _check_gpu_memory  # once those checks have downloaded the models
    checks.update(redis=_check_redis, ssh=_check_ssh, slurm=_check_slurm)
    return [_run_check(name, check, experiment, home) for name, check in checks.items()]


def _run_check(name: str, check: _Check, experiment: Experiment, home: Home) -> Finding:
    try:
        return Finding(name, "ok", check(experiment, home))
    except _Skipped as reason:
        return Finding(name, "skipped", str(reason))
    except _Warning as reason:
        return Finding(name, "warning", str(reason), reason.field)
    except CraftlineError as error:
        return Finding(name, "failed", without_passwords(error.message), error.field)
    except Exception as error:  # noqa: BLE001 - a broken library must not hide the other findings
        cause = without_passwords(one_line(error))
        return Finding(name, "failed", f"{cause}. If a library is broken, install Craftline again.")


def _check_store(experiment: Experiment, home: Home) -> str:
    home.require_writable()
    free_bytes = shutil.disk_usage(home.root).free
    needs = estimate_needs(status_of(experiment, home), Durations(home.store))
    needed_bytes = needs.disk_bytes + needs.label_cache_bytes
    if needed_bytes > free_bytes:
        raise CraftlineError(
            f"{home.root} has {free_bytes / 1e9:,.1f} GB free, and the run needs about {needed_bytes / 1e9:,.1f} GB. "
            "Free some, or choose another --home.",
            field="home",
        )
    return f"{home.root} can be written and locked, and has {free_bytes / 1e9:,.0f} GB free."


def _check_mlflow(experiment: Experiment, home: Home) -> str:
    from resources.tracking.mlflow_tracker import Tracker

    Tracker(home).close()
    return "The server answers." if os.environ.get("MLFLOW_TRACKING_URI") else "It uses SQLite in the home."


def _check_devices(experiment: Experiment, home: Home) -> str:
    if experiment.execution.executor == "slurm":
        raise _Skipped("Jobs use their nodes' devices. To check one, srun this with --set execution.executor=local.")

    import jax

    from resources.jax_runtime import prepare_jax
    from resources.runtime.devices import torch_device

    setting = experiment.execution.device
    torch_uses = torch_device(setting).type
    prepare_jax(setting)
    jax_uses = "cpu" if setting == "cpu" else jax.default_backend()

    if torch_uses == "cuda" and jax_uses == "cpu":
        raise _Warning("torch has a GPU and JAX has none, so PPO is slow. Install Craftline's `cuda` extra.")
    if torch_uses == "cpu" and setting == "auto" and shutil.which("nvidia-smi"):
        raise _Warning("There is an NVIDIA driver, but torch finds no GPU. Check nvidia-smi and torch's CUDA build.")
    return f"torch uses {torch_uses}, and JAX uses {jax_uses}."


def _check_gpu_memory(experiment: Experiment, home: Home) -> str:
    if experiment.execution.device == "cpu":
        raise _Skipped("execution.device is cpu, so no GPU's memory is used.")

    estimates: list[StageMemory] = []
    for variant in variants_of(experiment):
        variant = with_imports(variant, home)
        estimates += estimate_gpu_memory(variant, [name for name, kind in GRAPH.items() if kind.is_used(variant)])
    stages = largest_of_each_stage(estimates)
    detail = gpu_memory_text(stages)

    gpu_bytes = None if experiment.execution.executor == "slurm" else smallest_gpu_bytes()
    if gpu_bytes is None:
        return detail
    detail += f" The GPU here has {gpu_bytes / 1e9:,.1f} GB."
    largest = max(stages, key=lambda stage: stage.gpu_bytes)
    if largest.gpu_bytes > gpu_bytes:
        advice = f"That may be too little for {largest.stage}. Change {largest.setting}, or use a larger GPU."
        raise _Warning(f"{detail} {advice}", largest.setting)
    return detail


def _check_labeller(experiment: Experiment, home: Home) -> str:
    if not experiment.dataset.labelled:
        raise _Skipped("dataset.labelled is off.")

    plan = _make_plan(experiment, home, Selection(["hidden_states"]))
    step = step_to_try_labeller(list(plan.steps.values()))
    if step is None:  # imported labels are kept, so only a policy that plays with live ones can need the model
        plan = _make_plan(experiment, home, selection=None)
        step = step_to_try_labeller(list(plan.steps.values()))
    if step is None:
        raise _Skipped("Every label is imported, and no arm reads live ones.")

    labeller = dict(step.recipe)["labeller"]
    model_name = step.locations.get(labeller.name, labeller.name)
    if labeller.revision:
        model_name += f" at {labeller.revision[:12]}"
    return _try_steps(plan, [step], home, model_name, "labels the game's first scene")


def _check_player(experiment: Experiment, home: Home) -> str:
    plan = _make_plan(experiment, home, Selection(["evaluation"], f"{PLAYER}/0"))
    return _try_steps(plan, list(plan.steps.values()), home, experiment.player.model, "answers the game's first scene")


def _check_further_studies(experiment: Experiment, home: Home) -> str:
    assets = _assets_of_further_studies(experiment)
    plan = _make_plan(experiment, home, Selection(assets))
    studies = " and ".join(dict.fromkeys(GRAPH[asset].study_name for asset in assets))
    return _try_steps(plan, list(plan.steps.values()), home, f"What the {studies} study needs", "loads")


def _assets_of_further_studies(experiment: Experiment) -> list[str]:
    """Return the used assets that are not the main study's. It can use some too: skills as its player, or a reward."""
    return [name for name, kind in GRAPH.items() if kind.study_name != "main" and kind.is_used(experiment)]


def _make_plan(experiment: Experiment, home: Home, selection: Selection | None) -> Plan:
    return make_plan(with_imports(experiment, home), ModelResolver(home.models, online=True), selection=selection)


def _try_steps(plan: Plan, steps: list[Step], home: Home, subject: str, predicate: str) -> str:
    """Run these steps' preflight, unless they are for jobs, and return the sentence of `subject` and `predicate`."""
    if plan.experiment.execution.executor == "slurm":
        return f"{subject} can be planned. Only jobs load it."
    preflight = Preflight.of(plan, steps, home.store)
    preflight()
    return f"{subject} {predicate}."


def _check_redis(experiment: Experiment, home: Home) -> str:
    if not experiment.execution.queue.enabled:
        raise _Skipped("execution.queue.enabled is false.")

    with closing(open_queue(experiment, home)) as queue:
        snapshot = queue.snapshot()
    if snapshot.dead:
        raise _Warning(
            f"The queue has {len(snapshot.dead)} dead letters. `craftline queue` shows them, and can --retry."
        )
    server = experiment.execution.queue.url or "A private server"
    return f"{server} answers, with {snapshot.waiting + snapshot.running} jobs."


def _check_ssh(experiment: Experiment, home: Home) -> str:
    settings = experiment.execution.slurm
    if experiment.execution.executor != "slurm" or not settings.host:
        raise _Skipped("No login node is used.")
    connect_to_slurm(settings).shell.run(["true"])
    return f"{settings.host} accepts the key."


def _check_slurm(experiment: Experiment, home: Home) -> str:
    execution = experiment.execution
    experiment = with_imports(experiment, home)
    if execution.executor != "slurm":
        raise _Skipped("execution.executor is local.")

    job_kinds = [
        name for name, kind in GRAPH.items() if kind.is_used(experiment) and place_of(name, execution) == "slurm"
    ]
    if execution.queue.enabled:
        job_kinds.append(WORKER)
    job_kinds.extend(execution.slurm.jobs)

    slurm = connect_to_slurm(execution.slurm)
    require_accepted(slurm, execution.slurm, home, job_kinds)
    slurm.states()  # which raises if squeue doesn't work

    detail = f"{slurm.version()} sees the home and Python, and accepts each kind of job."
    if not slurm.has_accounting():
        detail += " There is no sacct, so jobs' use of memory is not reported."
    return detail
