"""Commands for a cluster."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import click

from assets.planner.selection import Selection, partition_ranges
from assets.settings import Experiment
from ops.display.text import table
from pipeline.cli import options
from pipeline.cli.output import Output
from pipeline.cli.runs import foresight, show_run
from pipeline.commands import run as running
from pipeline.experiments import load_experiment
from resources.errors import BadInput, CraftlineError
from resources.home.layout import Home
from resources.runtime.processes import listen_for_warnings
from resources.runtime.progress import duration, say

_COUNT = click.IntRange(min=1)


@click.command()
@options.experiment
@click.option("--assets", "--asset", multiple=True, metavar="A,B", help="Only these, and what they need. Repeatable.")
@click.option("--partitions", metavar="RANGE", help="Only these, as in 0-9,12 or real/0-2 or real.")
@click.option("--max-jobs", type=_COUNT, help="Short for --set execution.slurm.max_jobs=N.")
@click.option("--per-job", type=_COUNT, help="Short for --set execution.slurm.partitions_per_job=N.")
@click.option("--dry-run", is_flag=True, help="List the jobs, and submit nothing.")
@options.home
@options.overrides
@options.as_json
@click.pass_obj
def backfill(
    output: Output,
    source: str,
    assets: tuple[str, ...],
    partitions: str | None,
    max_jobs: int | None,
    per_job: int | None,
    dry_run: bool,
    home: Path | None,
    overrides: tuple[str, ...],
) -> int:
    """Build a choice of what is missing, as SLURM jobs if `execution.executor` is slurm."""
    short = {"max_jobs": max_jobs, "partitions_per_job": per_job}
    experiment = load_experiment(source, [*overrides, *(f"execution.slurm.{k}={v}" for k, v in short.items() if v)])
    chosen = [name.strip() for names in assets for name in names.split(",")]
    if dry_run:
        _show_jobs(output, experiment, home, Selection(chosen, partitions))
        return 0
    if experiment.execution.executor == "local" and not experiment.execution.queue.enabled:
        say("execution.executor is local, so this runs on this machine. Set it to slurm to submit jobs.")
    return show_run(output, lambda: running.materialize(experiment, home, assets=chosen, partitions=partitions))


def _show_jobs(output: Output, experiment: Experiment, home: Path | None, selection: Selection) -> None:
    from pipeline.executors.forecast import forecast

    result, needs = running.dry_run(experiment, home, selection=selection)
    document, text = foresight(result, needs)
    work = forecast(result.assets, experiment.execution)
    rows = [(w.asset, partition_ranges(w.partitions), w.place, str(w.jobs or "-"), " ".join(w.sbatch)) for w in work]
    text += "\n\n" + table(("asset", "partitions", "where", "jobs", "sbatch"), rows) if rows else ""
    output.result(document | {"work": [w._asdict() for w in work]}, text)


@click.command()
@options.experiment
@click.option("--slurm", "jobs", type=_COUNT, metavar="N", help="Submit N workers as SLURM jobs, and return.")
@options.home
@options.overrides
@options.as_json
@click.pass_obj
def worker(output: Output, source: str, jobs: int | None, home: Path | None, overrides: tuple[str, ...]) -> None:
    """Label shards from the experiment's queue, until it has been idle for a while."""
    from pipeline.commands.launch import launch_workers
    from pipeline.executors.worker import Worker

    experiment = _with_queue(source, overrides)
    if jobs:
        launched = launch_workers(experiment, Home.at(home), jobs)
        rows = [(job.state.id, str(job.folder.log)) for job in launched]
        output.result({"jobs": [{"id": id_, "log": log} for id_, log in rows]}, table(("job", "log"), rows))
        return
    labourer = Worker(experiment, Home.at(home), listen_for_warnings())
    labourer.run()
    counts = {"built": labourer.built, "failed": labourer.failed}
    output.result(counts, "{built} built, {failed} failed.".format(**counts))


@click.command()
@options.experiment
@click.option("--retry", is_flag=True, help="Put the dead letters back on the queue.")
@options.home
@options.overrides
@options.as_json
@click.pass_obj
def queue(output: Output, source: str, retry: bool, home: Path | None, overrides: tuple[str, ...]) -> None:
    """Show the labelling queue: its depth, workers, rate, time left and dead letters."""
    from pipeline.executors.failures import Failure
    from pipeline.executors.pending_steps import PendingSteps
    from pipeline.executors.queueing import open_queue

    experiment = _with_queue(source, overrides)
    place = Home.at(home)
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
    output.result(document, "\n\n".join(filter(None, parts)))


@click.command()
@click.argument("source", metavar="[EXPERIMENT]", default="smoke")
@options.home
@options.overrides
@options.as_json
@click.pass_obj
def doctor(output: Output, source: str, home: Path | None, overrides: tuple[str, ...]) -> int:
    """Check the devices, store, model, Redis, SSH and SLURM that EXPERIMENT needs. The default is smoke."""
    from pipeline.commands.doctor import examine

    findings = examine(load_experiment(source, overrides), Home.at(home))
    document = {"checks": [asdict(finding) for finding in findings]}
    text = table(("check", "result", "detail"), [(f.name, f.result, f.detail) for f in findings])
    if not (failed := [finding for finding in findings if finding.result == "failed"]):
        output.result(document, text)
        return 0
    if not output.as_json:
        output.result(None, text)
    names = ", ".join(finding.name for finding in failed)
    return output.failure(CraftlineError(f"Checks failed: {names}.", field=failed[0].field), document)


def _with_queue(source: str, overrides: tuple[str, ...]) -> Experiment:
    experiment = load_experiment(source, overrides)
    if not experiment.execution.queue.enabled:
        raise BadInput(
            f"{source} labels without a queue. Set execution.queue.enabled to true.", field="execution.queue.enabled"
        )
    return experiment


COMMANDS = (backfill, worker, queue, doctor)
