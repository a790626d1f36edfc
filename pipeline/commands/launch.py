"""SLURM jobs that are started by hand and left running: workers, and the label server."""

import time

from assets.pinning import Pinned
from assets.settings import Experiment
from ops.execution.settings import SERVE, WORKER
from pipeline.executors.slurm import JobTracker, Task, TrackedJob, connect_to_slurm, require_accepted
from resources.cluster.outage import Outage
from resources.errors import CraftlineError
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from resources.runtime.progress import say


def launch_workers(experiment: Experiment, home: Home, count: int) -> list[TrackedJob]:
    tracker = _tracker_for(WORKER, experiment, home)
    return [tracker.launch(Task(kind=WORKER, experiment=experiment))[0] for _ in range(count)]


def launch_server(experiment: Experiment, home: Home, host: str | None, port: int) -> tuple[str, str]:
    """Returns its address and its job's id, once it is ready. A live job with the same labeller is reused."""
    tracker = _tracker_for(SERVE, experiment, home)
    settings = experiment.execution.slurm
    with tracker.refreshed():
        job = next(iter(tracker.live(SERVE)), None)
        job = job or tracker.launch(Task(kind=SERVE, experiment=experiment, listen_on=(host, port)))[0]
    if job.task.experiment.labeller != experiment.labeller:
        raise CraftlineError(f"{experiment.name} is served with another labeller. End that: scancel {job.state.id}")
    say(f"Waiting for {job}. Its log is {job.folder.log}")
    outage, job.is_followed = Outage(settings.outage_seconds), True
    try:
        while (address := home.server(experiment.name).read()).get("job") != job.state.id:
            if not job.state.is_live:
                failure = job.folder.read_outcome().failures.get(SERVE)
                raise failure.as_error() if failure else CraftlineError(f"{job.ending()}. Log: {job.folder.log}")
            time.sleep(settings.poll_seconds)
            with outage.tolerated(), tracker.refreshed():
                pass
    except KeyboardInterrupt:
        tracker.cancel_own()
        raise
    return address["url"], job.state.id


def _tracker_for(kind: str, experiment: Experiment, home: Home) -> JobTracker:
    home.require_writable()
    slurm = connect_to_slurm(experiment.execution.slurm)
    require_accepted(slurm, experiment.execution.slurm, home, [kind])
    # Resolved here, since compute nodes often can't reach the hub.
    _ = Pinned(experiment, models := ModelResolver(home.models, online=True)).labeller
    home.models.update(models.learned)
    return JobTracker(slurm, home, experiment)
