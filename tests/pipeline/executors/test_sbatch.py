import pytest

from assets.planner.plan import make_plan
from pipeline import BadInput, load_experiment
from pipeline.executors.job_requests import asks_for_a_gpu, sbatch_options
from resources.cluster.time_limits import seconds_in
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from tests.helpers import TOY

CLUSTER = """\
extends: {toy}
execution:
  executor: slurm
  queue: {{enabled: true}}
  slurm:
    partition: cpu
    account: 1234
    time_limit: 4:00:00
    jobs:
      hidden_states: {{partition: gpu, qos: low, gpus: "a100:2", memory: 64gb, time_limit: 3m}}
"""


@pytest.fixture
def experiment(tmp_path):
    path = tmp_path / "cluster.yaml"
    path.write_text(CLUSTER.format(toy=TOY))
    return load_experiment(path)


def test_an_assets_own_requests_lie_over_the_shared_ones(experiment):
    shared = " ".join(sbatch_options(experiment.execution.slurm, "prompts"))
    labels = " ".join(sbatch_options(experiment.execution.slurm, "hidden_states"))
    assert shared == "--partition=cpu --account=1234 --time=240 --signal=USR1@120"
    assert labels == "--partition=gpu --account=1234 --qos=low --gres=gpu:a100:2 --mem=64G --time=3 --signal=USR1@90"


@pytest.mark.parametrize(
    ("gpus", "option", "expected"),
    [
        (1, "--gres=scratch:100", ["--gres=gpu:1,scratch:100"]),
        (1, "--gres=gpu:a100:2", ["--gres=gpu:a100:2"]),
        (0, "--gres=scratch:100", ["--gres=scratch:100"]),
        ("a100:0", "--exclusive", []),
    ],
)
def test_a_job_has_one_gres_option_since_sbatch_heeds_only_the_last(gpus, option, expected):
    settings = load_experiment(TOY, {"execution.slurm": {"gpus": gpus, "options": [option]}}).execution.slurm
    assert [option for option in sbatch_options(settings, "prompts") if option.startswith("--gres")] == expected


def test_a_gpu_is_asked_for_in_any_of_sbatchs_ways_but_not_by_a_count_of_zero():
    asking = ["--gres=gpu", "--gres=tmp:1G,gpu:a100:10", "--gres=shard:1", "--gpus=a100:1", "--gpus-per-node=2"]
    asking += ["--gpus-per-task=1", "--tres-per-task=cpu=4,gres/gpu=1", "--gres=gres/gpu:1"]
    others = ["--gres=gpu:0", "--gpus=0", "--gpus-per-node=a100:0", "--gres=gpufs:1", "--partition=gpu"]
    assert [option for option in asking + others if asks_for_a_gpu([option])] == asking


def test_moving_to_a_cluster_changes_no_fingerprint(experiment, tmp_path):
    plans = [
        make_plan(e, ModelResolver(Home(tmp_path).models, online=False)) for e in (experiment, load_experiment(TOY))
    ]
    there, here = ([step.fingerprint for step in plan.steps.values()] for plan in plans)
    assert there == here


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [("90", 5400), ("1:30", 90), ("2:00:01", 7201), ("1-2", 93_600), ("1-0:30", 88_200), ("4h", 14_400), ("nh", None)],
)
def test_time_limits_read_as_sbatch_reads_them(limit, seconds):
    assert seconds_in(limit) == seconds


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("execution.slurm.memory", "64"),
        ("execution.slurm.time_limit", "soon"),
        ("execution.slurm.host", "-oProxyCommand=x"),
        ("execution.slurm.jobs.hiden_states", "{gpus: 1}"),
        ("execution.slurm.local_assets", "[retruns]"),
        ("execution.queue.url", "localhost:6379"),
        ("schedule.cron", "'0 0 31 2 *'"),
        ("schedule.timezone", "Europe/Lodnon"),
    ],
)
def test_a_bad_setting_is_refused_by_name(key, value):
    with pytest.raises(BadInput) as caught:
        load_experiment(TOY, [f"{key}={value}"])
    assert caught.value.field == key


@pytest.mark.parametrize("url", ["redis://:hunter2@host", "redis://me:hunter2@host/0", "redis://h?password=hunter2"])
def test_a_password_in_the_url_is_refused_without_being_repeated(url):
    with pytest.raises(BadInput, match="CRAFTLINE_REDIS_PASSWORD") as caught:
        load_experiment(TOY, {"execution.queue.url": url})
    assert "hunter2" not in str(caught.value)
