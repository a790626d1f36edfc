"""Queue workers and the label server can be submitted by hand, as SLURM jobs that are left running.

`craftline worker --slurm` and `craftline serve --slurm` do so through this file. The *labeller* is the model that turns
prompts into hidden states. A *worker* runs it on the pieces of the dataset that wait in a Redis queue, and the *label
server* offers it over HTTP. The *home* is Craftline's data folder, which this command and the jobs share. A
`JobTracker` submits jobs and follows their states.
"""

import time

from assets.pinning import Pinned
from assets.settings import Experiment
from ops.execution.settings import SERVE, WORKER
from pipeline.executors.slurm import JobSpec, JobTracker, TrackedJob, connect_to_slurm, require_accepted
from resources.cluster.outage import Outage
from resources.errors import CraftlineError
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from resources.runtime.progress import say


def launch_workers(experiment: Experiment, home: Home, count: int) -> list[TrackedJob]:
    """Submit `count` workers for the experiment's queue, each as a job of its own."""
    tracker = _prepare_to_launch(WORKER, experiment, home)
    jobs = []
    for _ in range(count):
        jobs += tracker.launch(JobSpec(kind=WORKER, experiment=experiment))
    return jobs


def launch_server(experiment: Experiment, home: Home, host: str | None, port: int) -> tuple[str, str]:
    """Have a job serve the experiment's labeller, and return its URL and the job's id once it is ready.

    If the experiment has a live server with the same labeller, that one is used.
    """
    tracker = _prepare_to_launch(SERVE, experiment, home)
    with tracker.refreshed():
        servers = tracker.live_of_experiment(SERVE)
        if not servers:
            servers = tracker.launch(JobSpec(kind=SERVE, experiment=experiment, listen_on=(host, port)))

    job = servers[0]
    if job.spec.experiment.labeller != experiment.labeller:
        raise CraftlineError(f"{experiment.name} is served with another labeller. End that: scancel {job.state.id}")

    say(f"Waiting for {job}. Its log is {job.folder.log}")
    job.is_followed = True
    try:
        url = _wait_for_url(job, tracker, experiment, home)
    except KeyboardInterrupt:
        tracker.cancel_submitted_and_orphaned()
        raise
    return url, job.state.id


def _wait_for_url(job: TrackedJob, tracker: JobTracker, experiment: Experiment, home: Home) -> str:
    """Return the URL that a server's job writes to the home when it is ready. Raise if the job ends first."""
    settings = experiment.execution.slurm
    outage = Outage(settings.outage_seconds)
    while True:
        address = home.server(experiment.name).read()
        if address.get("job") == job.state.id:
            return address["url"]

        if not job.state.is_live:
            failure = job.folder.read_outcome().failures.get(SERVE)
            if failure:
                raise failure.as_error()
            raise CraftlineError(f"{job.describe_ending()}. Log: {job.folder.log}")

        time.sleep(settings.poll_seconds)
        with outage.tolerated(), tracker.refreshed():
            pass  # entering the block is what brings `job.state` up to date


def _prepare_to_launch(kind: str, experiment: Experiment, home: Home) -> JobTracker:
    """Check that sbatch would take this kind of job, pin the model's revision, and return a tracker to submit with."""
    home.require_writable()
    slurm = connect_to_slurm(experiment.execution.slurm)
    require_accepted(slurm, experiment.execution.slurm, home, [kind])

    # Reading the labeller resolves its model. That is done here, since compute nodes often can't reach the hub.
    models = ModelResolver(home.models, online=True)
    _ = Pinned(experiment, models).labeller
    home.models.update(models.learned)
    return JobTracker(slurm, home, experiment)
