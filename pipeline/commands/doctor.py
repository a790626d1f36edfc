"""Trying each thing that an experiment needs from this machine and its cluster."""

import os
import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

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


@dataclass(frozen=True)
class Finding:
    name: str
    result: Literal["ok", "warning", "failed", "skipped"]
    detail: str  # for a failure or a warning, with the fix
    field: str | None = None


class _Skipped(Exception):
    pass


class _Warning(Exception):
    pass


def examine(experiment: Experiment, home: Home) -> list[Finding]:
    is_used = {
        _model: experiment.study == "main",
        _player: experiment.uses_language_model,
        _study: _further_assets(experiment),
    }
    checks = (_store, _mlflow, _devices, *filter(is_used.get, is_used), _redis, _ssh, _slurm)
    return [_run(check, experiment, home) for check in checks]


def _run(check: Callable[[Experiment, Home], str], experiment: Experiment, home: Home) -> Finding:
    name = check.__name__.lstrip("_")
    try:
        return Finding(name, "ok", check(experiment, home))
    except _Skipped as reason:
        return Finding(name, "skipped", str(reason))
    except _Warning as reason:
        return Finding(name, "warning", str(reason))
    except CraftlineError as error:
        return Finding(name, "failed", without_passwords(error.message), error.field)
    except Exception as error:  # noqa: BLE001 - a broken library must not hide the other findings
        cause = without_passwords(one_line(error))
        return Finding(name, "failed", f"{cause}. If a library is broken, install Craftline again.")


def _store(experiment: Experiment, home: Home) -> str:
    home.require_writable()
    free = shutil.disk_usage(home.root).free
    needs = estimate_needs(status_of(experiment, home), Durations(home.store))
    if (needed := needs.disk_bytes + needs.label_cache_bytes) > free:
        raise CraftlineError(
            f"{home.root} has {free / 1e9:,.1f} GB free, and the run needs about {needed / 1e9:,.1f} GB. "
            "Free some, or choose another --home.",
            field="home",
        )
    return f"{home.root} can be written and locked, and has {free / 1e9:,.0f} GB free."


def _mlflow(_: Experiment, home: Home) -> str:
    from resources.tracking.mlflow_tracker import Tracker

    Tracker(home).close()
    return "The server answers." if os.environ.get("MLFLOW_TRACKING_URI") else "It uses SQLite in the home."


def _devices(experiment: Experiment, _: Home) -> str:
    if experiment.execution.executor == "slurm":
        raise _Skipped("Jobs use their nodes' devices. To check one, srun this with --set execution.executor=local.")
    import jax

    from resources.jax_runtime import prepare_jax
    from resources.runtime.devices import torch_device

    for_torch = torch_device(choice := experiment.execution.device).type
    prepare_jax(choice)
    for_jax = "cpu" if choice == "cpu" else jax.default_backend()
    if for_torch == "cuda" and for_jax == "cpu":
        raise _Warning("torch has a GPU and JAX has none, so PPO is slow. Install Craftline's `cuda` extra.")
    if for_torch == "cpu" and choice == "auto" and shutil.which("nvidia-smi"):
        raise _Warning("There is an NVIDIA driver, but torch finds no GPU. Check nvidia-smi and torch's CUDA build.")
    return f"torch uses {for_torch}, and JAX uses {for_jax}."


def _further_assets(experiment: Experiment) -> list[str]:
    """The main study can use some too: skills as its player, or a learned reward."""
    return [name for name, kind in GRAPH.items() if kind.group != "main" and kind.is_used(experiment)]


def _study(experiment: Experiment, home: Home) -> str:
    plan = _plan(experiment, home, Selection(assets := _further_assets(experiment)))
    studies = " and ".join(dict.fromkeys(GRAPH[asset].group for asset in assets))
    return _try(plan, list(plan.steps.values()), home, f"What the {studies} study needs", "loads")


def _player(experiment: Experiment, home: Home) -> str:
    plan = _plan(experiment, home, Selection(["evaluation"], f"{PLAYER}/0"))
    return _try(plan, list(plan.steps.values()), home, experiment.player.model, "answers the game's first scene")


def _model(experiment: Experiment, home: Home) -> str:
    if not experiment.dataset.labelled:
        raise _Skipped("dataset.labelled is off.")
    for selection in (Selection(["hidden_states"]), None):  # where imported labels are kept, only play needs it
        plan = _plan(experiment, home, selection)
        if step := step_to_try_labeller(list(plan.steps.values())):
            break
    else:
        raise _Skipped("Every label is imported, and no arm reads live ones.")
    spec = dict(step.recipe)["labeller"]
    name = step.locations.get(spec.name, spec.name) + (f" at {spec.revision[:12]}" if spec.revision else "")
    return _try(plan, [step], home, name, "labels the game's first scene")


def _plan(experiment: Experiment, home: Home, selection: Selection | None) -> Plan:
    return make_plan(with_imports(experiment, home), ModelResolver(home.models, online=True), selection=selection)


def _try(plan: Plan, steps: list[Step], home: Home, subject: str, success: str) -> str:
    if plan.experiment.execution.executor == "slurm":
        return f"{subject} can be planned. Only jobs load it."
    Preflight.of(plan, steps, home.store)()
    return f"{subject} {success}."


def _redis(experiment: Experiment, home: Home) -> str:
    if not experiment.execution.queue.enabled:
        raise _Skipped("execution.queue.enabled is false.")
    with closing(open_queue(experiment, home)) as queue:
        now = queue.snapshot()
    if now.dead:
        raise _Warning(f"The queue has {len(now.dead)} dead letters. `craftline queue` shows them, and can --retry.")
    return f"{experiment.execution.queue.url or 'A private server'} answers, with {now.waiting + now.running} jobs."


def _ssh(experiment: Experiment, _: Home) -> str:
    settings = experiment.execution.slurm
    if experiment.execution.executor != "slurm" or not settings.host:
        raise _Skipped("No login node is used.")
    connect_to_slurm(settings).shell.run(["true"])
    return f"{settings.host} accepts the key."


def _slurm(experiment: Experiment, home: Home) -> str:
    execution = experiment.execution
    experiment = with_imports(experiment, home)
    if execution.executor != "slurm":
        raise _Skipped("execution.executor is local.")
    kinds = [name for name, kind in GRAPH.items() if kind.is_used(experiment) and place_of(name, execution) == "slurm"]
    slurm = connect_to_slurm(execution.slurm)
    require_accepted(slurm, execution.slurm, home, [*kinds, *[WORKER] * execution.queue.enabled, *execution.slurm.jobs])
    slurm.states()
    accounts = "" if slurm.has_accounting() else " There is no sacct, so jobs' use of memory is not reported."
    return f"{slurm.version()} sees the home and Python, and accepts each kind of job.{accounts}"
