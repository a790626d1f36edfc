"""The commands for a cluster are `backfill`, `cancel`, `worker`, `queue` and `doctor`.

Each imports what it needs as it runs, so that the command line starts quickly.

A *step* builds one partition of an asset. Those that run a model over the dataset, to *label* it, can go on a Redis
queue for *workers* to take. A *dead letter* is a step that failed on every try there. Each command's `Call` holds
`--set`, where to print, and the *home*: the folder with the store of built artifacts.
"""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from assets.planner.selection import Selection, partition_ranges
from assets.settings import Experiment
from ops.display.text import table
from pipeline.cli import options
from pipeline.cli.options import Call, command
from pipeline.cli.output import Output, dry_run_output, show_run
from pipeline.commands.run import dry_run, materialize
from resources.errors import BadInput, CraftlineError
from resources.runtime.processes import catch_stop_signals
from resources.runtime.progress import format_duration, say

if TYPE_CHECKING:
    from resources.cluster.queue import Snapshot


@command()
@options.experiment_argument
@click.option("--assets", "--asset", multiple=True, metavar="A,B", help="Only these, and what they need. Repeatable.")
@click.option("--partitions", metavar="RANGE", help="Only these, as in 0-9,12 or real/0-2 or real.")
@click.option("--max-jobs", type=options.COUNT, help="Short for --set execution.slurm.max_jobs=N.")
@click.option("--per-job", type=options.COUNT, help="Short for --set execution.slurm.partitions_per_job=N.")
@options.workers_option
@click.option("--detach", "is_detached", is_flag=True, help="Submit all the jobs at once, and return.")
@click.option("--dry-run", "is_dry", is_flag=True, help="List the jobs, and submit nothing.")
def backfill(
    call: Call,
    source: str,
    assets: tuple[str, ...],
    partitions: str | None,
    max_jobs: int | None,
    per_job: int | None,
    is_detached: bool,
    is_dry: bool,
) -> int:
    """Build a choice of what is missing, as SLURM jobs if `execution.executor` is slurm."""
    overrides = []
    if max_jobs:
        overrides.append(f"execution.slurm.max_jobs={max_jobs}")
    if per_job:
        overrides.append(f"execution.slurm.partitions_per_job={per_job}")
    experiment = call.load_experiment(source, *overrides)
    chosen = [name.strip() for names in assets for name in names.split(",")]

    if is_dry:
        _show_forecast(call.output, experiment, call.named_home, Selection(chosen, partitions), is_detached)
        return 0
    if is_detached:
        _detach(call, source, experiment, Selection(chosen, partitions))
        return 0

    if experiment.execution.executor == "local" and not experiment.execution.queue.enabled:
        say("execution.executor is local, so this runs on this machine. Set it to slurm to submit jobs.")
    return show_run(call.output, materialize(experiment, call.named_home, assets=chosen, partitions=partitions))


def _show_forecast(
    output: Output, experiment: Experiment, home: Path | None, selection: Selection, is_detached: bool
) -> None:
    """Print a dry run, followed by a table of the jobs that the backfill would submit."""
    from pipeline.commands.backfill import forecast

    result, needs = dry_run(experiment, home, selection=selection)
    document, text = dry_run_output(result, needs)
    forecasts = forecast(experiment, result, is_detached)

    if forecasts:
        rows = [
            (row.asset, partition_ranges(row.partitions), row.place, str(row.jobs or "-"), " ".join(row.sbatch))
            for row in forecasts
        ]
        text += "\n\n" + table(("asset", "partitions", "where", "jobs", "sbatch"), rows)
    output.result({**document, "work": [row._asdict() for row in forecasts]}, text)


def _detach(call: Call, source: str, experiment: Experiment, selection: Selection) -> None:
    from pipeline.commands.backfill import detach

    arrays = detach(experiment, call.home, selection)
    rows = []
    for array in arrays:
        distinct_partitions = list(dict.fromkeys(array.partitions))
        rows.append((array.asset, partition_ranges(distinct_partitions), array.job, str(array.tasks)))

    text = table(("asset", "partitions", "job", "tasks"), rows) if rows else "Every step is built, or has a job."
    advice = (
        f"Follow it with `craftline status {source}`. `craftline run {source}` waits, and tells Dagster and MLflow."
    )
    call.output.result({"jobs": [array._asdict() for array in arrays]}, f"{text}\n\n{advice}")


@command()
@options.experiment_argument
def cancel(call: Call, source: str) -> None:
    """Cancel the experiment's SLURM jobs. What they have built or saved is kept."""
    from pipeline.commands.backfill import cancel_jobs

    job_ids = cancel_jobs(call.load_experiment(source), call.home)
    text = f"Cancelled the jobs {', '.join(job_ids)}." if job_ids else "It has no jobs."
    call.output.result({"cancelled": job_ids}, text)


@command()
@options.experiment_argument
@click.option("--slurm", "jobs", type=options.COUNT, metavar="N", help="Submit N workers as SLURM jobs, and return.")
def worker(call: Call, source: str, jobs: int | None) -> None:
    """Label shards from the experiment's queue, until it has been idle for a while."""
    from pipeline.commands.launch import launch_workers
    from pipeline.executors.queue import Worker

    experiment = _experiment_with_queue(call, source)
    if jobs:
        rows = [(job.state.id, str(job.folder.log)) for job in launch_workers(experiment, call.home, jobs)]
        document = {"jobs": [{"id": job_id, "log": log} for job_id, log in rows]}
        call.output.result(document, table(("job", "log"), rows))
        return

    this_worker = Worker(experiment, call.home, catch_stop_signals())
    this_worker.run()
    counts = {"built": this_worker.built, "failed": this_worker.failed}
    call.output.result(counts, f"{this_worker.built} built, {this_worker.failed} failed.")


@command()
@options.experiment_argument
@click.option("--retry", is_flag=True, help="Put the dead letters back on the queue.")
def queue(call: Call, source: str, retry: bool) -> None:
    """Show the labelling queue: its depth, workers, rate, time left and dead letters."""
    from pipeline.executors.queue import open_queue

    experiment = _experiment_with_queue(call, source)
    call.home.require_writable()
    with closing(open_queue(experiment, call.home)) as labelling_queue:
        retried = labelling_queue.retry_dead() if retry else None
        snapshot = labelling_queue.snapshot()
    _show_queue(call, snapshot, retried)


def _show_queue(call: Call, snapshot: "Snapshot", retried: int | None) -> None:
    """Print the queue's state. `retried` is how many dead letters were put back, if that was asked for."""
    from pipeline.executors.executor import Failure, PendingSteps

    name_of = PendingSteps(call.home).name_of
    step_by_worker = {name: name_of(step_id) if step_id else step_id for name, step_id in snapshot.workers.items()}
    failure_by_step = {name_of(step_id): Failure.from_json(error) for step_id, error in snapshot.dead.items()}
    jobs_per_minute = None if snapshot.jobs_per_second is None else 60 * snapshot.jobs_per_second

    counts = (
        f"{snapshot.waiting} waiting, {snapshot.running} running, {len(failure_by_step)} dead, "
        f"{len(step_by_worker)} workers."
    )
    if jobs_per_minute:
        counts += f" {jobs_per_minute:.3g} jobs a minute, {format_duration(snapshot.seconds_left or 0)} left."

    paragraphs = []
    if retried is not None:
        paragraphs.append(f"Put {retried} back. The next run, or any worker, takes them.")
    paragraphs.append(counts)
    if step_by_worker:
        rows = [(name, step or "idle") for name, step in step_by_worker.items()]
        paragraphs.append(table(("worker", "step"), rows))
    if failure_by_step:
        rows = [(step, failure.as_error().message) for step, failure in failure_by_step.items()]
        paragraphs.append(table(("dead letter", "error"), rows))

    document = {
        "depth": snapshot.waiting + snapshot.running,
        "waiting": snapshot.waiting,
        "running": snapshot.running,
        "workers": [{"worker": name, "step": step} for name, step in step_by_worker.items()],
        "jobs_per_minute": jobs_per_minute,
        "seconds_left": snapshot.seconds_left,
        "dead": [
            {"step": step, "error": failure.message, "log": failure.log} for step, failure in failure_by_step.items()
        ],
        "retried": retried or 0,
    }
    call.output.result(document, "\n\n".join(paragraphs))


def _experiment_with_queue(call: Call, source: str) -> Experiment:
    """Load the experiment, and raise `BadInput` if it has no queue."""
    experiment = call.load_experiment(source)
    if not experiment.execution.queue.enabled:
        raise BadInput(
            f"{source} labels without a queue. Set execution.queue.enabled to true.", field="execution.queue.enabled"
        )
    return experiment


@command()
@click.argument("source", metavar="[EXPERIMENT]", default="smoke")
def doctor(call: Call, source: str) -> int:
    """Check the devices, store, model, Redis, SSH and SLURM that EXPERIMENT needs. The default is smoke."""
    from pipeline.commands.doctor import run_checks

    findings = run_checks(call.load_experiment(source), call.home)
    document = {"checks": [asdict(finding) for finding in findings]}
    rows = [(finding.name, finding.result, finding.detail) for finding in findings]
    text = table(("check", "result", "detail"), rows)

    failed = [finding for finding in findings if finding.result == "failed"]
    if not failed:
        call.output.result(document, text)
        return 0

    if not call.output.as_json:  # as JSON, the findings go out in the one document, with the error
        call.output.result(None, text)
    names = ", ".join(finding.name for finding in failed)
    return call.output.failure(CraftlineError(f"Checks failed: {names}.", field=failed[0].field), document)
