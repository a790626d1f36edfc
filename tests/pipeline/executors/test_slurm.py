"""The SLURM executor's bookkeeping, with a stand-in for the cluster."""

import json

from assets.planner.plan import make_plan
from pipeline import load_experiment
from pipeline.executors import slurm
from pipeline.executors.executor import Failure, StepResult, step_id_of
from pipeline.executors.slurm import JobFolder, JobOutcome, JobSpec, SlurmExecutor
from resources.cluster.launcher import JobState
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from tests.helpers import TOY


class JobsEndAtOnce:
    def __init__(self):
        self.requests = []

    def room_for_tasks(self, options, wanted, least):
        return wanted

    def submit(self, request):
        self.requests.append(request)
        return [JobState(str(len(self.requests)), "PENDING", is_live=True)]

    def states(self):
        return {}


def test_a_failed_link_of_a_chain_takes_the_later_links_of_its_job_with_it(tmp_path, monkeypatch):
    cluster = JobsEndAtOnce()
    monkeypatch.setattr(slurm, "connect_to_slurm", lambda _: cluster)
    home = Home(tmp_path)
    experiment = load_experiment(
        "skills-demo", ["execution.executor=slurm", "skills.modules=classic/make_wood_pickaxe"]
    )
    skills = list(make_plan(experiment, ModelResolver(home.models, online=False), "skill").steps.values())
    executor = SlurmExecutor(experiment, home, "run")
    for skill in skills:
        executor.add(skill)
    executor.poll(())
    [request] = cluster.requests
    JobFolder(request.folder).write_outcome(JobOutcome(failures={step_id_of(skills[0]): Failure(message="It broke.")}))

    [result] = executor.poll(())
    assert len(skills) == 3
    assert isinstance(result, StepResult)
    assert (result.step, result.error.message) == (skills[0], "It broke.")
    assert len(cluster.requests) == 1


def test_a_jobs_spec_keeps_the_keys_that_homes_hold(tmp_path):
    spec = JobSpec(kind="prompts", experiment=load_experiment(TOY), step_ids=("a", "b", "c"), array_size=2)
    folder = JobFolder.create(Home(tmp_path), spec)
    stored = json.loads((folder.path / "task.json").read_text())
    assert list(stored) == ["kind", "experiment", "owner", "tickets", "shares", "listen_on"]
    assert folder.for_task(0, spec).share_of(folder.read_spec()) == ("a", "c")
