"""The real SLURM and Redis that `tests/services.sh` starts, and a Redis of a test's own."""

import json
import os
import subprocess
from contextlib import contextmanager

from redis import Redis, RedisError

from benchmarks.ui import free_ports
from tests.helpers import ROOT, eventually


class Services:
    def __init__(self, folder):
        self.folder, facts = folder, json.loads((folder / "services.json").read_text())
        self.head = facts["head"]  # the login node's address, as the nodes of `accounted` reach it
        self.redis_url, self.redis_password = f"redis://{self.head}:{facts['redis_port']}/0", facts["redis_password"]
        self.login = {
            "host": "127.0.0.1",
            "port": facts["ssh_port"],
            "key_file": str(folder / "client_key"),
            "known_hosts": str(folder / "known_hosts"),
        }

    @contextmanager
    def node2_lost(self):
        as_root = ["sudo"] if os.getuid() else []
        script = [*as_root, ROOT / "tests" / "services.sh"]
        subprocess.run([*script, "lose", self.folder], check=True)
        try:
            yield
        finally:
            subprocess.run([*script, "revive", self.folder], check=True)


class OwnRedis:
    """It keeps nothing on disk, so it comes back empty."""

    def __init__(self, folder):
        self._folder, [self._port] = folder, free_ports(1)
        self.url = f"redis://127.0.0.1:{self._port}/0"
        self.client = Redis.from_url(self.url, decode_responses=True, protocol=2)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self._port), "--save", ""]
        self._process = subprocess.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        try:
            return self.client.ping()
        except RedisError:
            return False
