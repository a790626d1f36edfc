"""After any crash, the same command finishes, with an undisturbed run's data and one MLflow run for each checkpoint."""

import errno
import itertools
import os
import random
import shutil
import socket
import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from mlflow import MlflowClient

from assets.registry import POLICY_LOADERS
from pipeline import load_experiment, materialize
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.store import verify
from tests.helpers import CRAFTLINE, ONE_POLICY, TOY, build, eventually
from tests.needs import AS_ROOT

SETTINGS = (*ONE_POLICY, "dataset.shards=1", "execution.checkpoint_seconds=0")
KILLS = int(os.environ.get("KILLS", "1"))
MOST_DELAY = 1.0  # seconds


def command(home):
    return [CRAFTLINE, "run", TOY, "--home", home, *(f"--set={setting}" for setting in SETTINGS)]


def digests(home):
    return {folder.name: Artifact.open(folder).manifest.digest for folder in Home.at(home).store.folders()}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    materialize(load_experiment(TOY, SETTINGS), home := tmp_path_factory.mktemp("undisturbed"))
    return home


def assert_whole(home, undisturbed):
    store, client = Home.at(home).store, MlflowClient(Home.at(home).tracking_uri, Home.at(home).tracking_uri)
    assert verify(store).damaged == []
    assert digests(home) == digests(undisturbed)
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert {run.info.status for run in runs} == {"FINISHED"}
    runs = [run for run in runs if "craftline.report" not in run.data.tags]
    checkpoints = Counter(folder.name for folder in store.folders() if folder.parent.name in POLICY_LOADERS)
    assert Counter(run.data.tags["craftline.fingerprint"] for run in runs) == checkpoints
    assert Counter(version.tags["fingerprint"] for version in client.search_model_versions()) == checkpoints


@pytest.mark.slow
@pytest.mark.parametrize("asset", ["ppo_policy", "trajectories"])
def test_a_failure_at_each_write_flush_and_rename_of_a_publish(tmp_path, monkeypatch, undisturbed, asset):
    """A write fails halfway. With `dies`, nothing cleans up afterwards either, as after a kill."""
    settings, left = (*SETTINGS, "execution.checkpoint_seconds=99", "ppo.snapshots=4"), [-1]

    def failing(operation):
        def perhaps(target, *given):
            left[0] -= 1
            if left[0] == -1:
                if operation is write_bytes:
                    operation(target, given[0][: len(given[0]) // 2])
                raise OSError(errno.ENOSPC, "No space left on device")
            return operation(target, *given)

        return perhaps

    write_bytes, failures = Path.write_bytes, 0
    for owner, name in ((Path, "write_bytes"), (Path, "rename"), (Path, "replace"), (os, "fsync")):
        monkeypatch.setattr(owner, name, failing(getattr(owner, name)))
    expected = list(build(tmp_path, *settings, until=asset).values())[-1]
    for failures in itertools.count():
        shutil.rmtree(expected.path)
        left[0] = failures
        with monkeypatch.context() as dies, suppress(OSError):
            if failures % 2:
                dies.setattr(shutil, "rmtree", lambda *_, **__: None)
            build(tmp_path, *settings, until=asset)
        has_failed, left[0] = left[0] < 0, -1
        assert verify(Home.at(tmp_path).store).damaged == []
        assert list(build(tmp_path, *settings, until=asset).values())[-1].manifest.digest == expected.manifest.digest
        if not has_failed:
            break
    print(f"{asset}: {failures} failures")
    assert failures > len(expected.manifest.files)
    materialize(load_experiment(TOY, SETTINGS), tmp_path)
    assert_whole(tmp_path, undisturbed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(KILLS))
def test_a_run_killed_at_a_seeded_moment(tmp_path, undisturbed, seed):
    """A moment is a number of published artifacts and a delay, so that it falls inside the run on any machine."""
    seeded, store, total = random.Random(seed), Home.at(tmp_path).store, len(digests(undisturbed))
    published, delay = seeded.randrange(total), seeded.random() * MOST_DELAY
    with subprocess.Popen(command(tmp_path)) as process:
        eventually(lambda: len(store.folders()) >= published or process.poll() is not None, seconds=900)
        deadline = time.monotonic() + delay * (1 if published else 20)  # start-up is long
        eventually(lambda: time.monotonic() > deadline or len(store.folders()) == total)
        process.kill()
    assert process.returncode == -9
    print(f"killed with {len(digests(tmp_path))} of {len(digests(undisturbed))} artifacts published")
    materialize(load_experiment(TOY, SETTINGS), tmp_path)
    assert_whole(tmp_path, undisturbed)


@pytest.mark.slow
def test_two_runs_at_once_in_one_home(tmp_path, undisturbed):
    with subprocess.Popen(command(tmp_path)) as first, subprocess.Popen(command(tmp_path)) as second:
        assert (first.wait(), second.wait()) == (0, 0)
    assert_whole(tmp_path, undisturbed)


@pytest.fixture
def disk(tmp_path):
    """A real file system in memory, and a way to mount it again with other options."""
    (folder := tmp_path / "disk").mkdir()
    subprocess.run([*AS_ROOT, "mount", "-t", "tmpfs", "tmpfs", folder], check=True)
    yield folder, lambda options: subprocess.run([*AS_ROOT, "mount", "-o", f"remount,{options}", folder], check=True)
    subprocess.run([*AS_ROOT, "umount", "--lazy", folder], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "statuses"), [("ro", {2}), ("size=300k", {1, 2}), ("size=1800k", {1, 2})])
@pytest.mark.needs("root")
def test_a_read_only_home_and_a_disk_that_fills(disk, undisturbed, options, statuses):
    home, remount = disk
    remount(options)
    failed = subprocess.run(command(home), capture_output=True, text=True)
    assert failed.returncode in statuses, failed.stderr
    assert "Traceback" not in failed.stderr, failed.stderr
    assert ("Read-only" if options == "ro" else "disk is full") in failed.stderr
    remount("rw,size=100m")
    materialize(load_experiment(TOY, SETTINGS), home)
    assert_whole(home, undisturbed)


@pytest.mark.slow
def test_with_mlflow_down_a_run_is_refused_and_the_same_command_works_later(cli, tmp_path, monkeypatch, undisturbed):
    with socket.socket() as unused, monkeypatch.context() as down:
        unused.bind(("127.0.0.1", 0))
        down.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{unused.getsockname()[1]}")
        assert cli(*command(tmp_path)[1:]).status == 2
    with monkeypatch.context() as failing:
        failing.setattr(MlflowClient, "create_model_version", lambda *_, **__: 1 / 0)
        assert cli(*command(tmp_path)[1:]).status == 0
    assert cli(*command(tmp_path)[1:]).status == 0
    assert_whole(tmp_path, undisturbed)
