import socket
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest

from resources.errors import BadInput
from resources.home.layout import Home
from resources.tracking.writer_lease import WriterLease
from tests.helpers import TOY

HOLD = """
import socket, sys
socket.gethostname = lambda: sys.argv[2]
from resources.home.layout import Home
from resources.tracking.writer_lease import WriterLease
lease = WriterLease(Home.at(sys.argv[1]))
print(flush=True)
sys.stdin.read()
"""


@contextmanager
def in_use_until_killed(home, host):
    with subprocess.Popen(
        [sys.executable, "-c", HOLD, home, host], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        yield
        holder.kill()


@pytest.mark.slow
def test_no_command_writes_the_databases_while_another_machine_does(cli, toy_run, toy_home):
    def databases():
        return {path: path.read_bytes() for path in toy_home.rglob("*.db")}

    before, checkpoint = databases(), toy_run[1].path("ppo_policy")
    with in_use_until_killed(toy_home, "node-7"):
        for command in (["run", TOY], ["reindex", "--fresh"], ["gc", "--delete"], ["evaluate", checkpoint]):
            reply = cli(*command, "--home", toy_home)
            assert (reply.status, "Run this on node-7" in reply.err) == (2, True), command
        assert cli("status", TOY, "--home", toy_home).status == 0
    assert databases() == before
    assert cli("run", TOY, "--home", toy_home).status == 0
    assert not list(toy_home.glob("writers/*@*"))


def test_processes_of_one_machine_share_the_databases(tmp_path):
    with in_use_until_killed(tmp_path, socket.gethostname()):
        lease = WriterLease(Home(tmp_path))
        assert len(list(tmp_path.glob("writers/*@*"))) == 2
        lease.close()


def test_where_locks_do_not_cross_machines_a_lease_counts_until_it_is_deleted(tmp_path, monkeypatch):
    with in_use_until_killed(tmp_path, "node-7"):
        pass
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: [SimpleNamespace(mountpoint="/", opts="rw,localflock")])
    with pytest.raises(BadInput, match=r"delete .*@node-7"):
        WriterLease(Home(tmp_path))
