"""Dagster's UI and daemon, and MLflow's UI, as child processes on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from pipeline.experiments import PRESETS, load_experiment
from pipeline.listening import HOST, listen_locally
from pipeline.reloading import Reloader
from resources.errors import CraftlineError
from resources.files import user_path
from resources.home import Home

SECONDS_TO_STOP = 20


@dataclass(frozen=True)
class Server:
    name: str
    port: int
    option: str
    module: str
    arguments: list[str]


def serve_ui(
    source: str,
    home: Home,
    overrides: Sequence[str],
    ports: tuple[int, int],
    on_ready: Callable[[dict[str, str]], None],
) -> None:
    """Runs until interrupted. `ports` are Dagster's and MLflow's; `on_ready` gets each UI's address."""
    reloader = Reloader(lambda: load_experiment(source, overrides), home, f"http://{HOST}:{ports[0]}")
    home.require_writable()
    servers = _servers(home, *ports)
    for server in servers:
        listen_locally(server.port, server.option).close()

    from resources.dagster_instance import prepare_dagster_home
    from resources.tracking import Tracker

    Tracker(home)  # creates the database, which the server and a first run would race to do
    environment = os.environ | {
        "CRAFTLINE_EXPERIMENT": source if source in PRESETS else str(user_path(source)),
        "CRAFTLINE_OVERRIDES": json.dumps(list(overrides)),
        "CRAFTLINE_HOME": str(home.root),
        "CRAFTLINE_MLFLOW_PORT": str(ports[1]),
        "DAGSTER_HOME": str(prepare_dagster_home(home)),
        "MLFLOW_BACKEND_STORE_URI": home.tracking_uri,  # not an argument, since it may hold a password
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PYTHONSAFEPATH": "1",  # the working directory may have a `pipeline` or `ops` of its own
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        watchers = [stack.enter_context(_running(server, home, environment)) for server in servers]
        is_ready = False
        while True:
            for require_alive in watchers:
                require_alive()
            if not is_ready and all(_answers(server.port) for server in servers):
                is_ready = True
                on_ready({server.name: f"http://{HOST}:{server.port}" for server in servers})
            if is_ready:
                reloader.reload_if_edited()
            time.sleep(0.5)


def _servers(home: Home, dagster_port: int, mlflow_port: int) -> list[Server]:
    servers = [
        Server(
            "dagster",
            dagster_port,
            "port",
            "pipeline.guarded_dagster",
            ["dev", "-m", "pipeline.definitions", "-d", str(home.root)],
        )
    ]
    if not home.tracking_uri.startswith(("http://", "https://")):  # a tracking server has its own UI
        servers.append(
            Server("mlflow", mlflow_port, "mlflow-port", "mlflow", ["server", "--workers=1", "--no-serve-artifacts"])
        )
    return servers


def _answers(port: int) -> bool:
    with suppress(OSError), socket.create_connection((HOST, port), timeout=1):
        return True
    return False


@contextmanager
def _running(server: Server, home: Home, environment: dict[str, str]) -> Iterator[Callable[[], None]]:
    log = home.root / "logs" / f"{server.name}.log"
    log.parent.mkdir(exist_ok=True)
    command = [sys.executable, "-m", server.module, *server.arguments, f"--host={HOST}", f"--port={server.port}"]
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )

    def require_alive() -> None:
        if process.poll() is not None:
            raise CraftlineError(f"{server.name} stopped with status {process.returncode}. See {log}.", file=log)

    try:
        yield require_alive
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_STOP)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # whatever it started and left behind
