"""Dagster's UI and daemon, and MLflow's UI, as child processes that no other account can reach."""

import json
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import requests

from assets.experiment.sweeps import variants_of
from assets.planner.sources import with_imports
from assets.registry import GRAPH, place_of
from assets.settings import Experiment
from pipeline.experiments import PRESETS, load_experiment
from pipeline.web.guards import PARAMETER, SECRET_VARIABLE
from pipeline.web.listening import HOST, listen_locally
from resources.cluster.worker_pool import POOL_VARIABLE, WorkerPool, share
from resources.errors import CraftlineError, one_line
from resources.files import user_path, write_json
from resources.home.layout import Home
from resources.runtime.addresses import short_temporary_folder
from resources.runtime.guardian import guard
from resources.runtime.progress import say

# Keeping a running UI's definitions in step with the experiment file.


log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOOKS, SECONDS_TO_RELOAD = 2, 180


def shape_of(experiment: Experiment, home: Home) -> Any:
    """What the definitions are built from. Every other setting is read again by each run and tick."""
    return [_shape(with_imports(variant, home)) for variant in variants_of(experiment)]


def _shape(experiment: Experiment) -> Any:
    schedule, execution = experiment.schedule, experiment.execution
    assets = {
        name: (kind.partitions(experiment), place_of(name, execution))
        for name, kind in GRAPH.items()
        if kind.is_used(experiment) and kind.is_read(experiment)
    }
    return experiment.name, assets, schedule.cron, schedule.timezone, schedule.sensor


class Reloader:
    def __init__(
        self, read_experiment: Callable[[], Experiment], home: Home, dagster_url: str, client: requests.Session
    ) -> None:
        self._read_experiment = read_experiment
        self._home = home
        self._url, self._client = f"{dagster_url}/graphql", client
        self._loaded = shape_of(read_experiment(), home)
        self._next_look, self._last_problem = 0.0, ""

    def reload_if_edited(self) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
        problem = ""
        try:
            if (shape := shape_of(self._read_experiment(), self._home)) != self._loaded:
                self._reload()
                self._loaded = shape
                say("The experiment has changed, and Dagster has reloaded it.")
        except CraftlineError as error:
            problem = f"{error.message} Runs and ticks fail until that is mended."
        except OSError as error:
            problem = f"Dagster did not reload the experiment ({error}). Trying again."
        if problem and problem != self._last_problem:
            log.warning("%s", problem)
        self._last_problem = problem

    def _reload(self) -> None:
        query = {"query": "mutation { reloadWorkspace { __typename } }"}
        self._client.post(self._url, json=query, timeout=SECONDS_TO_RELOAD).raise_for_status()


log = logging.getLogger(__name__)

SECONDS_TO_STOP = 20
LOCATION = "pipeline.definitions"
_SERVERS = ("-m", "pipeline.orchestration.ui_servers")
_HEALTH = {"dagster": "/server_info", "mlflow": "/health"}


def serve_ui(
    source: str,
    home: Home,
    overrides: Sequence[str],
    ports: tuple[int, int],
    on_ready: Callable[[dict[str, str]], None],
) -> None:
    """Runs until interrupted. `ports` are Dagster's and MLflow's; `on_ready` gets each UI's link."""
    secret, client = secrets.token_urlsafe(24), requests.Session()
    client.trust_env = False  # a proxy can't reach loopback
    client.headers["Authorization"] = f"Bearer {secret}"
    reloader = Reloader(lambda: load_experiment(source, overrides), home, f"http://{HOST}:{ports[0]}", client)
    home.require_writable()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        listeners = {"dagster": stack.enter_context(listen_locally(ports[0]))}
        if not home.tracking_uri.startswith(("http://", "https://")):  # a tracking server has its own UI
            listeners["mlflow"] = stack.enter_context(listen_locally(ports[1], "mlflow-port"))
        addresses = {name: f"http://{HOST}:{own.getsockname()[1]}" for name, own in listeners.items()}
        close_abandoned_runs = _open_views(stack, home)
        sockets = tempfile.TemporaryDirectory(
            prefix="craftline-", dir=short_temporary_folder(), ignore_cleanup_errors=True
        )
        private = Path(stack.enter_context(sockets))
        children = _Children(stack, home, _environment(source, home, overrides, ports[1], private))
        workspace = _start_dagster(stack, children, private)
        for name, listener in listeners.items():
            arguments = [*_SERVERS, name, workspace, str(listener.fileno())]
            children.start(name, arguments, {SECRET_VARIABLE: secret}, listener)
        children.wait_until(lambda: all(_answers(client, url + _HEALTH[name]) for name, url in addresses.items()))
        on_ready({name: f"{url}/?{PARAMETER}={secret}" for name, url in addresses.items()})

        def keep_up() -> None:
            close_abandoned_runs()
            reloader.reload_if_edited()

        children.wait_until(keep_up)  # which never says that it is done


def _open_views(stack: ExitStack, home: Home) -> Callable[[], None]:
    """This creates the databases, which the children would race to do, and keeps other machines from them.

    Returns a way to mark the runs whose process has died. That is also done once the children have stopped.
    """
    from pipeline.orchestration.dagster_instance import close_abandoned_runs, open_instance
    from resources.tracking.mlflow_tracker import Tracker

    tracker, instance = stack.enter_context(closing(Tracker(home))), stack.enter_context(open_instance(home))

    def close_in_both() -> None:
        try:
            if close_abandoned_runs(instance):
                tracker.close_abandoned_runs()
        except Exception as error:  # noqa: BLE001 - a busy database or server is no reason to stop the UI
            log.warning("Runs that have died could not be marked (%s).", one_line(error))

    stack.callback(close_in_both)
    return close_in_both


def _environment(source: str, home: Home, overrides: Sequence[str], mlflow_port: int, private: Path) -> dict[str, str]:
    from pipeline.orchestration.dagster_instance import prepare_dagster_home

    return os.environ | {
        "CRAFTLINE_EXPERIMENT": source if source in PRESETS else str(user_path(source)),
        "CRAFTLINE_OVERRIDES": json.dumps(list(overrides)),
        "CRAFTLINE_HOME": str(home.root),
        "CRAFTLINE_MLFLOW_PORT": str(mlflow_port),
        "CRAFTLINE_TMPDIR": tempfile.gettempdir(),
        "DAGSTER_HOME": str(prepare_dagster_home(home)),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PYTHONSAFEPATH": "1",  # the working directory may have a `pipeline` or `ops` of its own
        "TMPDIR": str(private),  # Dagster and multiprocessing put their sockets there
    }


class _Children:
    def __init__(self, stack: ExitStack, home: Home, environment: Mapping[str, str]) -> None:
        self.home, self._stack, self._environment = home, stack, environment
        self._running: dict[Path, subprocess.Popen[bytes]] = {}

    def start(
        self, name: str, arguments: Sequence[str], variables: Mapping[str, str], listener: socket.socket | None = None
    ) -> None:
        path = self.home.root / "logs" / f"{name}.log"
        path.parent.mkdir(exist_ok=True)
        with path.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                env={**self._environment, **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[listener.fileno()] if listener else [],
                start_new_session=True,
            )
        self._running[path] = self._stack.enter_context(_stopped_afterwards(process))
        guard(process.pid, os.getpid(), SECONDS_TO_STOP)

    def wait_until(self, condition: Callable[[], bool | None]) -> None:
        while not condition():
            for path, process in self._running.items():
                if process.poll() is not None:
                    raise CraftlineError(
                        f"{path.stem} stopped with status {process.returncode}. See {path}.", file=path
                    )
            time.sleep(0.5)


def _start_dagster(stack: ExitStack, children: _Children, private: Path) -> str:
    """Its code server, its daemon and the runs' workers, whose sockets lie in folders that only the user can enter.

    Returns the workspace file that leads there.
    """
    code, workspace = private / "code", private / "workspace.yaml"
    write_json(workspace, {"load_from": [{"grpc_server": {"socket": str(code), "location_name": LOCATION}}]})
    options = ["--socket", str(code), "--location-name", LOCATION, "-m", LOCATION, "-d", str(children.home.root)]
    pool = share(stack.enter_context(closing(WorkerPool())))
    children.start("dagster-code", ["-m", "dagster", "code-server", "start", *options], {POOL_VARIABLE: pool})
    children.start("dagster-daemon", [*_SERVERS, "daemon", str(workspace), str(code)], {POOL_VARIABLE: pool})
    children.wait_until(code.exists)
    return str(workspace)


def _answers(client: requests.Session, url: str) -> bool:
    with suppress(OSError):
        return client.get(url, timeout=2).ok
    return False


@contextmanager
def _stopped_afterwards(process: subprocess.Popen[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_STOP)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # whatever it started and left behind
