"""Runs a real `vllm serve` on a free loopback port."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import requests

START_SECONDS = 300


@contextmanager
def serve(folder, log, *options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--dtype", "float32", "--gpu-memory-utilization", "0.1", *options]
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_SECONDS
        while not _is_up(url):
            assert server.poll() is None, log.read_text()[-6000:]
            assert time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.3)
        yield url
    finally:
        engines = psutil.Process(server.pid).children(recursive=True) if server.poll() is None else []
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(10)
        for process in (server, *engines):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


def _is_up(url):
    try:
        return requests.get(f"{url}/health", timeout=5).ok
    except requests.RequestException:
        return False
