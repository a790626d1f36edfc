"""An experiment file with its home, the commands that run beside a test, and ways to hold and watch their work."""

import json
import os
import subprocess
import time
from collections import Counter
from contextlib import contextmanager

import dagster as dg

from pipeline.orchestration.dagster_instance import open_instance
from resources.home.layout import Home
from resources.store.artifact import Artifact
from tests.helpers import CRAFTLINE, TOY, build, eventually

AWKWARD = "a %j $(touch oops) 'b"


class Study:
    def __init__(self, folder):
        self.folder = folder / AWKWARD
        self.folder.mkdir()
        self.file, self.home = self.folder / "study.yaml", self.folder / "home"
        self._settings, self._commands = {}, []
        self.edit({"extends": str(TOY)})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for command in self._commands:
            command.process.kill()
            command.process.wait()

    def edit(self, settings):
        for key, value in settings.items():
            *sections, last = key.split(".")
            place = self._settings
            for section in sections:
                place = place.setdefault(section, {})
            place[last] = value
        draft = self.file.with_suffix(".draft")
        draft.write_text(json.dumps(self._settings))
        draft.replace(self.file)

    def build(self, *overrides, until):
        return build(self.home, *overrides, until=until, source=self.file)

    def arguments(self, command, *more):
        return [command, self.file, "--home", self.home, "--json", *more]

    def start(self, command, *more, **environment):
        log = self.folder / f"{command}-{len(self._commands)}.log"
        self._commands.append(Command(self.arguments(command, *more), log, environment))
        return self._commands[-1]

    def stored(self, asset):
        """By partition."""
        artifacts = [Artifact.open(path) for path in self.home.glob(f"store/{asset}/[!.]*")]
        return {artifact.manifest.partition: artifact for artifact in artifacts}

    def materialisations(self, asset):
        with open_instance(Home(self.home)) as instance:
            records = instance.fetch_materializations(dg.AssetKey(["study", asset]), limit=10_000).records
        return [record.asset_materialization for record in records]


class Command:
    def __init__(self, arguments, log, environment):
        self.log, self._output = log, log.with_suffix(".json")
        with log.open("w") as errors, self._output.open("w") as output:
            self.process = subprocess.Popen(
                [CRAFTLINE, *arguments], stdout=output, stderr=errors, env=os.environ | environment
            )

    def says(self, text):
        eventually(lambda: text in self.log.read_text() or self.process.poll() is not None)
        assert text in self.log.read_text()

    def result(self, status=0):
        assert self.process.wait(timeout=900) == status, self.log.read_text()
        return json.loads(self._output.read_text() or "null")


class Gate:
    """The toy labeller notes each batch here, and waits while the gate is closed."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def close(self, seconds_a_batch=""):
        (self.folder / "closed").write_text(str(seconds_a_batch))

    def open(self):
        (self.folder / "closed").unlink(missing_ok=True)

    @contextmanager
    def broken(self):
        (self.folder / "broken").touch()
        try:
            yield
        finally:
            (self.folder / "broken").unlink()

    def visitors(self, at_least):
        """The ids of the SLURM jobs, or else the processes, that have come."""
        eventually(lambda: len(list(self.folder.glob("*.seen"))) >= at_least)
        return sorted(int(path.stem) for path in self.folder.glob("*.seen"))

    def prompts(self):
        return Counter(line for path in self.folder.glob("*.seen") for line in path.read_text().splitlines())


class Cluster:
    def __init__(self, services, name):
        self.name, self.configuration = name, services.folder / name / "slurm.conf"

    def run(self, *command):
        environment = os.environ | {"SLURM_CONF": str(self.configuration)}
        return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True).stdout

    def administer(self, *arguments):
        """Run scontrol as root, and fail if it does."""
        as_root = ["sudo"] if os.getuid() else []
        subprocess.run([*as_root, "env", f"SLURM_CONF={self.configuration}", "scontrol", *arguments], check=True)

    @contextmanager
    def changed(self, what, change, undo):
        self.administer("update", what, *change.split())
        try:
            yield
        finally:
            self.administer("update", what, *undo.split())

    def live(self):
        """The ids of jobs, and of each task of an array."""
        return sorted(self.run("squeue", "--noheader", "--array", "--format=%i").split())

    def task_of(self, number):
        """The id of the running task that has this number of its own."""
        return dict(map(str.split, self.run("squeue", "--noheader", "--format=%A %i").splitlines()))[str(number)]

    def wait(self, seconds=240):
        eventually(lambda: time.sleep(0.5) or not self.live(), seconds)
