"""Dagster's UI and daemon, and MLflow's UI, as child processes that no other account can reach."""

import json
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

import requests

from pipeline.experiments import PRESETS, load_experiment
from pipeline.orchestration.reloading import Reloader
from pipeline.web.guards import PARAMETER, SECRET_VARIABLE
from pipeline.web.listening import HOST, listen_locally
from resources.errors import CraftlineError
from resources.files import user_path, write_json
from resources.home.layout import Home

SECONDS_TO_STOP = 20
LOCATION = "pipeline.definitions"
# The command `dagster-daemon`, which need not be on the PATH.
_DAEMON = "from importlib import metadata; metadata.entry_points(group='console_scripts')['dagster-daemon'].load()()"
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
        children = _Children(stack, home, _environment(stack, source, home, overrides, ports[1]))
        workspace = _start_dagster(stack, children)
        for name, listener in listeners.items():
            arguments = ["-m", "pipeline.web.ui_servers", name, str(listener.fileno()), workspace]
            children.start(name, arguments, {SECRET_VARIABLE: secret}, listener)
        children.wait_until(lambda: all(_answers(client, url + _HEALTH[name]) for name, url in addresses.items()))
        on_ready({name: f"{url}/?{PARAMETER}={secret}" for name, url in addresses.items()})
        children.wait_until(reloader.reload_if_edited)  # which never says that it is done


def _environment(
    stack: ExitStack, source: str, home: Home, overrides: Sequence[str], mlflow_port: int
) -> dict[str, str]:
    from resources.tracking.dagster_instance import open_instance, prepare_dagster_home
    from resources.tracking.mlflow_tracker import Tracker

    # These create the databases, which the children would race to do, and keep other machines from them.
    stack.enter_context(closing(Tracker(home)))
    stack.enter_context(open_instance(home))
    return os.environ | {
        "CRAFTLINE_EXPERIMENT": source if source in PRESETS else str(user_path(source)),
        "CRAFTLINE_OVERRIDES": json.dumps(list(overrides)),
        "CRAFTLINE_HOME": str(home.root),
        "CRAFTLINE_MLFLOW_PORT": str(mlflow_port),
        "DAGSTER_HOME": str(prepare_dagster_home(home)),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PYTHONSAFEPATH": "1",  # the working directory may have a `pipeline` or `ops` of its own
    }


class _Children:
    def __init__(self, stack: ExitStack, home: Home, environment: Mapping[str, str]) -> None:
        self.home, self._stack, self._environment = home, stack, environment
        self._running: dict[Path, subprocess.Popen[bytes]] = {}

    def start(
        self, name: str, arguments: Sequence[str], variables: Mapping[str, str], listener: socket.socket | None = None
    ) -> None:
        log = self.home.root / "logs" / f"{name}.log"
        log.parent.mkdir(exist_ok=True)
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                env={**self._environment, **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[listener.fileno()] if listener else [],
                start_new_session=True,
            )
        self._running[log] = self._stack.enter_context(_stopped_afterwards(process))

    def wait_until(self, condition: Callable[[], bool | None]) -> None:
        while not condition():
            for log, process in self._running.items():
                if process.poll() is not None:
                    raise CraftlineError(f"{log.stem} stopped with status {process.returncode}. See {log}.", file=log)
            time.sleep(0.5)


def _start_dagster(stack: ExitStack, children: _Children) -> str:
    """Its code server, whose sockets lie in a folder that only the user can enter, and its daemon.

    Returns the workspace file that leads there.
    """
    private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="craftline-", ignore_cleanup_errors=True)))
    code, workspace = private / "code", private / "workspace.yaml"
    write_json(workspace, {"load_from": [{"grpc_server": {"socket": str(code), "location_name": LOCATION}}]})
    options = ["--socket", str(code), "--location-name", LOCATION, "-m", LOCATION, "-d", str(children.home.root)]
    folders = {"TMPDIR": str(private), "CRAFTLINE_TMPDIR": tempfile.gettempdir()}
    children.start("dagster-code", ["-m", "dagster", "code-server", "start", *options], folders)
    children.wait_until(code.exists)
    children.start("dagster-daemon", ["-c", _DAEMON, "run", "--workspace", str(workspace)], {})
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
