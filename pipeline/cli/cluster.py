"""Commands for a cluster."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import click

from assets.planner.selection import Selection, partition_ranges
from assets.settings import Experiment
from ops.display.text import table
from pipeline.cli import options
from pipeline.cli.options import Call, command
from pipeline.cli.output import Output, foresight, show_run
from pipeline.commands.run import dry_run, materialize
from pipeline.experiments import load_experiment
from resources.errors import BadInput, CraftlineError
from resources.runtime.processes import listen_for_warnings
from resources.runtime.progress import duration, say


@command()
@options.experiment
@click.option("--assets", "--asset", multiple=True, metavar="A,B", help="Only these, and what they need. Repeatable.")
@click.option("--partitions", metavar="RANGE", help="Only these, as in 0-9,12 or real/0-2 or real.")
@click.option("--max-jobs", type=options.COUNT, help="Short for --set execution.slurm.max_jobs=N.")
@click.option("--per-job", type=options.COUNT, help="Short for --set execution.slurm.partitions_per_job=N.")
@options.workers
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
    short = {"max_jobs": max_jobs, "partitions_per_job": per_job}
    experiment = call.experiment(source, *(f"execution.slurm.{k}={v}" for k, v in short.items() if v))
    chosen = [name.strip() for names in assets for name in names.split(",")]
    if is_dry:
        _show_jobs(call.output, experiment, call.named_home, Selection(chosen, partitions), is_detached)
        return 0
    if is_detached:
        _detach(call, source, experiment, Selection(chosen, partitions))
        return 0
    if experiment.execution.executor == "local" and not experiment.execution.queue.enabled:
        say("execution.executor is local, so this runs on this machine. Set it to slurm to submit jobs.")
    return show_run(call.output, lambda: materialize(experiment, call.named_home, assets=chosen, partitions=partitions))


def _show_jobs(
    output: Output, experiment: Experiment, home: Path | None, selection: Selection, is_detached: bool
) -> None:
    from pipeline.commands.backfill import forecast, without_a_command

    result, needs = dry_run(experiment, home, selection=selection)
    document, text = foresight(result, needs)
    work = forecast(result.assets, without_a_command(experiment.execution) if is_detached else experiment.execution)
    rows = [(w.asset, partition_ranges(w.partitions), w.place, str(w.jobs or "-"), " ".join(w.sbatch)) for w in work]
    text += "\n\n" + table(("asset", "partitions", "where", "jobs", "sbatch"), rows) if rows else ""
    output.result(document | {"work": [w._asdict() for w in work]}, text)


def _detach(call: Call, source: str, experiment: Experiment, selection: Selection) -> None:
    from pipeline.commands.backfill import detach

    arrays = detach(experiment, call.home, selection)
    rows = [
        (own.asset, partition_ranges(list(dict.fromkeys(own.partitions))), own.job, str(own.tasks)) for own in arrays
    ]
    text = table(("asset", "partitions", "job", "tasks"), rows) if rows else "Every step is built, or has a job."
    advice = (
        f"Follow it with `craftline status {source}`. `craftline run {source}` waits, and tells Dagster and MLflow."
    )
    call.output.result({"jobs": [own._asdict() for own in arrays]}, f"{text}\n\n{advice}")


@command()
@options.experiment
def cancel(call: Call, source: str) -> None:
    """Cancel the experiment's SLURM jobs. What they have built or saved is kept."""
    from pipeline.commands.backfill import cancel as cancel_jobs

    ids = cancel_jobs(call.experiment(source), call.home)
    call.output.result({"cancelled": ids}, f"Cancelled the jobs {', '.join(ids)}." if ids else "It has no jobs.")


@command()
@options.experiment
@click.option("--slurm", "jobs", type=options.COUNT, metavar="N", help="Submit N workers as SLURM jobs, and return.")
def worker(call: Call, source: str, jobs: int | None) -> None:
    """Label shards from the experiment's queue, until it has been idle for a while."""
    from pipeline.commands.launch import launch_workers
    from pipeline.executors.queue import Worker

    experiment = _with_queue(source, call.overrides)
    if jobs:
        launched = launch_workers(experiment, call.home, jobs)
        rows = [(job.state.id, str(job.folder.log)) for job in launched]
        call.output.result({"jobs": [{"id": id_, "log": log} for id_, log in rows]}, table(("job", "log"), rows))
        return
    own = Worker(experiment, call.home, listen_for_warnings())
    own.run()
    counts = {"built": own.built, "failed": own.failed}
    call.output.result(counts, "{built} built, {failed} failed.".format(**counts))


@command()
@options.experiment
@click.option("--retry", is_flag=True, help="Put the dead letters back on the queue.")
def queue(call: Call, source: str, retry: bool) -> None:
    """Show the labelling queue: its depth, workers, rate, time left and dead letters."""
    from pipeline.executors.executor import Failure, PendingSteps
    from pipeline.executors.queue import open_queue

    experiment = _with_queue(source, call.overrides)
    place = call.home
    place.require_writable()
    with closing(open_queue(experiment, place)) as opened:
        retried = opened.retry_dead() if retry else 0
        now = opened.snapshot()
    name_of = PendingSteps(place).name_of
    workers = [{"worker": name, "step": ticket and name_of(ticket)} for name, ticket in now.workers.items()]
    failures = {name_of(ticket): Failure.read(error) for ticket, error in now.dead.items()}
    dead = [{"step": step, "error": failure.message, "log": failure.log} for step, failure in failures.items()]
    rate = now.jobs_per_second and 60 * now.jobs_per_second
    pace = f" {rate:.3g} jobs a minute, {duration(now.seconds_left or 0)} left." if rate else ""
    parts = [
        f"Put {retried} back. The next run, or any worker, takes them." if retry else "",
        f"{now.waiting} waiting, {now.running} running, {len(dead)} dead, {len(workers)} workers.{pace}",
        table(("worker", "step"), [(w["worker"] or "", w["step"] or "idle") for w in workers]) if workers else "",
        table(("dead letter", "error"), [(s, f.as_error().message) for s, f in failures.items()]) if dead else "",
    ]
    document = {
        "depth": now.waiting + now.running,
        "waiting": now.waiting,
        "running": now.running,
        "workers": workers,
        "jobs_per_minute": rate,
        "seconds_left": now.seconds_left,
        "dead": dead,
        "retried": retried,
    }
    call.output.result(document, "\n\n".join(filter(None, parts)))


@command()
@click.argument("source", metavar="[EXPERIMENT]", default="smoke")
def doctor(call: Call, source: str) -> int:
    """Check the devices, store, model, Redis, SSH and SLURM that EXPERIMENT needs. The default is smoke."""
    from pipeline.commands.doctor import examine

    findings = examine(call.experiment(source), call.home)
    document = {"checks": [asdict(finding) for finding in findings]}
    text = table(("check", "result", "detail"), [(f.name, f.result, f.detail) for f in findings])
    if not (failed := [finding for finding in findings if finding.result == "failed"]):
        call.output.result(document, text)
        return 0
    if not call.output.as_json:
        call.output.result(None, text)
    names = ", ".join(finding.name for finding in failed)
    return call.output.failure(CraftlineError(f"Checks failed: {names}.", field=failed[0].field), document)


def _with_queue(source: str, overrides: tuple[str, ...]) -> Experiment:
    experiment = load_experiment(source, overrides)
    if not experiment.execution.queue.enabled:
        raise BadInput(
            f"{source} labels without a queue. Set execution.queue.enabled to true.", field="execution.queue.enabled"
        )
    return experiment
