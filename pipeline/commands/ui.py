"""`craftline ui` runs Dagster's UI and daemon, and MLflow's UI, as child processes that no other account can reach.

While they run, it has Dagster reload an experiment that was edited, and marks the runs whose process has died.

`source` is the experiment's file, or the name of a *preset*, which comes with Craftline. The *home* is the folder that
holds the store of built artifacts, with Dagster's and MLflow's records. A *variant* is one combination of the values
that a sweep tries.
"""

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
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import requests

from assets.experiment.sweeps import variants_of
from assets.planner.run_state import PlannedRun
from assets.planner.sources import with_imports
from assets.planner.status import status_of
from assets.registry import GRAPH, place_of
from assets.settings import Experiment
from pipeline.experiments import PRESETS, load_experiment, run_called
from pipeline.web.guards import SECRET_VARIABLE, TOKEN_PARAMETER
from pipeline.web.listening import LOOPBACK_HOST, listen_locally
from resources.cluster.worker_pool import POOL_VARIABLE, WorkerPool, serve_pool
from resources.errors import CraftlineError, one_line
from resources.files import user_path, write_json
from resources.home.layout import Home
from resources.runtime.addresses import short_temporary_folder
from resources.runtime.guardian import guard
from resources.runtime.progress import say

if TYPE_CHECKING:  # MLflow is slow to import
    from resources.tracking.mlflow_tracker import Tracker

log = logging.getLogger(__name__)

_CODE_LOCATION = "pipeline.definitions"
_RUN_UI_SERVERS = ("-m", "pipeline.orchestration.ui_servers")
_HEALTH_ROUTES = {"dagster": "/server_info", "mlflow": "/health"}
_SECONDS_BETWEEN_POLLS = 0.5
_SECONDS_BETWEEN_FILE_READS = 2
_SECONDS_TO_RELOAD = 180
_SECONDS_TO_STOP = 20


def serve_ui(
    source: str,
    home: Home,
    overrides: Sequence[str],
    ports: tuple[int, int],
    on_ready: Callable[[dict[str, str]], None],
) -> None:
    """Serve the UIs until interrupted. `ports` are Dagster's and MLflow's, and `on_ready` gets each UI's link."""
    source = _lasting_name_of(source, home)
    dagster_port, mlflow_port = ports
    secret = secrets.token_urlsafe(24)
    client = _logged_in_client(secret)
    reloader = _Reloader(
        lambda: load_experiment(source, overrides, home=home.root),
        home,
        f"http://{LOOPBACK_HOST}:{dagster_port}",
        client,
    )
    home.require_writable()

    # These signals then stop the children as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        listeners = {"dagster": stack.enter_context(listen_locally(dagster_port))}
        if not home.tracking_uri.startswith(("http://", "https://")):  # a tracking server has its own UI
            listeners["mlflow"] = stack.enter_context(listen_locally(mlflow_port, "mlflow-port"))
        urls = {name: f"http://{LOOPBACK_HOST}:{listener.getsockname()[1]}" for name, listener in listeners.items()}
        pool = stack.enter_context(closing(WorkerPool()))
        pool_socket = serve_pool(pool)
        with suppress(CraftlineError):  # a run will say what is wrong with the experiment
            _warm_up_workers(pool, load_experiment(source, overrides, home=home.root), home)
        tracker = _open_tracker(stack, home)
        mark_dead_runs = _open_dagster(stack, home, tracker)

        temporary_folder = tempfile.TemporaryDirectory(
            prefix="craftline-", dir=short_temporary_folder(), ignore_cleanup_errors=True
        )
        private_folder = Path(stack.enter_context(temporary_folder))
        children = _Children(stack, home, _children_environment(source, home, overrides, mlflow_port, private_folder))

        workspace_file = _start_code_server_and_daemon(children, home, private_folder, pool_socket)
        for name, listener in listeners.items():
            arguments = [*_RUN_UI_SERVERS, name, str(workspace_file), str(listener.fileno())]
            children.start(name, arguments, {SECRET_VARIABLE: secret}, listener)
        children.wait_until(lambda: all(_answers(client, url + _HEALTH_ROUTES[name]) for name, url in urls.items()))
        links = {name: f"{url}/?{TOKEN_PARAMETER}={secret}" for name, url in urls.items()}
        if "mlflow" in links:
            links["mlflow"] += tracker.runs_page(reloader.variant_names)
        on_ready(links)

        while True:
            mark_dead_runs()
            reloader.reload_if_edited()
            children.require_running()
            time.sleep(_SECONDS_BETWEEN_POLLS)


def _logged_in_client(secret: str) -> requests.Session:
    client = requests.Session()
    client.trust_env = False  # a proxy can't reach loopback
    client.headers["Authorization"] = f"Bearer {secret}"
    return client


def _answers(client: requests.Session, url: str) -> bool:
    try:
        return client.get(url, timeout=2).ok
    except OSError:
        return False


def _warm_up_workers(pool: WorkerPool, experiment: Experiment, home: Home) -> None:
    """If the experiment lacks something, start its workers now, so that the first run doesn't wait for their imports.

    The hub is not asked for the model's size. If that leaves room for fewer workers, the run replaces these.
    """
    from pipeline.executors.local import Workers, warm_up, workers_for  # slow to import

    status = status_of(variants_of(experiment)[0], home)
    plan = status.plan
    to_build = [step for node, step in plan.steps.items() if status.states[node].state != "fresh"]
    environments = workers_for([PlannedRun(plan, model_bytes=0)], is_shared=True)
    warm_up(Workers(pool, environments), to_build, plan.experiment.execution)


def _open_tracker(stack: ExitStack, home: Home) -> "Tracker":
    """Create MLflow's database, which the children would race to do, and keep other machines from it."""
    from resources.tracking.mlflow_tracker import Tracker

    return stack.enter_context(closing(Tracker(home)))


def _open_dagster(stack: ExitStack, home: Home, tracker: "Tracker") -> Callable[[], None]:
    """Create Dagster's database, which the children would race to do, and keep other machines from it.

    Return a function that marks the runs whose process has died. It is also called once the children have stopped.
    """
    from pipeline.orchestration.corrections import LossWatcher
    from pipeline.orchestration.dagster_instance import close_abandoned_runs, open_instance

    instance = stack.enter_context(open_instance(home))
    losses = LossWatcher(instance, home)

    def mark_dead_runs() -> None:
        try:
            if close_abandoned_runs(instance):
                tracker.close_abandoned_runs()
            losses.catch_up()
        except Exception as error:  # noqa: BLE001 - a busy database or server is no reason to stop the UI
            log.warning("Runs that have died could not be marked (%s).", one_line(error))

    stack.callback(mark_dead_runs)
    return mark_dead_runs


def _lasting_name_of(source: str, home: Home) -> str:
    """Return what names the experiment from any working folder, and after later runs too."""
    if source in PRESETS:
        return source
    named_run = run_called(source, home)
    return named_run.name if named_run else str(user_path(source))


def _children_environment(
    source: str, home: Home, overrides: Sequence[str], mlflow_port: int, private_folder: Path
) -> dict[str, str]:
    from pipeline.orchestration.dagster_instance import prepare_dagster_home

    return {
        **os.environ,
        "CRAFTLINE_EXPERIMENT": source,
        "CRAFTLINE_OVERRIDES": json.dumps(list(overrides)),
        "CRAFTLINE_HOME": str(home.root),
        "CRAFTLINE_MLFLOW_PORT": str(mlflow_port),
        "CRAFTLINE_TMPDIR": tempfile.gettempdir(),
        "DAGSTER_HOME": str(prepare_dagster_home(home)),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        # Dagster drops the first entry of the path, which it takes for the working directory.
        "PYTHONPATH": os.pathsep.join([str(private_folder), *_users_python_path()]),
        "PYTHONSAFEPATH": "1",  # the working directory may have a `pipeline` or `ops` of its own
        "TMPDIR": str(private_folder),  # Dagster and multiprocessing put their sockets there
    }


def _users_python_path() -> list[str]:
    return [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]


class _Children:
    """`_Children` starts Python processes that each log to a file in the home, and stops them as `stack` closes."""

    def __init__(self, stack: ExitStack, home: Home, environment: Mapping[str, str]) -> None:
        self._stack = stack
        self._logs_folder = home.root / "logs"
        self._environment = environment
        self._processes: dict[str, subprocess.Popen[bytes]] = {}  # by name

    def start(
        self, name: str, arguments: Sequence[str], variables: Mapping[str, str], listener: socket.socket | None = None
    ) -> None:
        """Start Python with these arguments and extra environment variables. It inherits `listener`."""
        self._logs_folder.mkdir(exist_ok=True)
        with self._log_of(name).open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                env={**self._environment, **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[listener.fileno()] if listener else [],
                start_new_session=True,
            )
        self._processes[name] = process
        self._stack.callback(_stop_with_its_children, process)
        guard(process.pid, os.getpid(), _SECONDS_TO_STOP)

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Wait for the children to get somewhere, and raise if one stops first."""
        while not is_ready():
            self.require_running()
            time.sleep(_SECONDS_BETWEEN_POLLS)

    def require_running(self) -> None:
        """Raise if a child has stopped."""
        for name, process in self._processes.items():
            if process.poll() is not None:
                _require_supported_dagster()
                log_file = self._log_of(name)
                raise CraftlineError(f"{name} stopped with status {process.returncode}. See {log_file}.", file=log_file)

    def _log_of(self, name: str) -> Path:
        return self._logs_folder / f"{name}.log"


def _require_supported_dagster() -> None:
    """Repeat the check that the children make as they start, so that its error reaches the terminal and not only a log.

    This process doesn't make it earlier, since it takes seconds to import all that it checks.
    """
    from pipeline.orchestration import dagster_internals

    dagster_internals.require(dagster_internals.USED_BY_THE_WEB_SERVER)


def _stop_with_its_children(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_STOP)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # whatever it started and left behind


def _start_code_server_and_daemon(children: _Children, home: Home, private_folder: Path, pool_socket: str) -> Path:
    """Start Dagster's code server and daemon, whose runs share a pool of workers. Return Dagster's workspace file.

    Their sockets lie in folders that only the user can enter.
    """
    code_socket = private_folder / "code"
    workspace_file = private_folder / "workspace.yaml"
    location = {"grpc_server": {"socket": str(code_socket), "location_name": _CODE_LOCATION}}
    write_json(workspace_file, {"load_from": [location]})

    variables = {POOL_VARIABLE: pool_socket}
    options = ["--socket", str(code_socket), "--location-name", _CODE_LOCATION, "-m", _CODE_LOCATION]
    children.start("dagster-code", ["-m", "dagster", "code-server", "start", *options, "-d", str(home.root)], variables)
    children.start("dagster-daemon", [*_RUN_UI_SERVERS, "daemon", str(workspace_file), str(code_socket)], variables)
    children.wait_until(code_socket.exists)
    return workspace_file


class _VariantShape(NamedTuple):
    """A `_VariantShape` is what Dagster's definitions are built from. Runs and ticks read every other setting anew."""

    name: str
    assets: dict[str, tuple[Sequence[str | None], str]]  # the partitions of each, and where it is built
    cron: str | None
    timezone: str | None
    has_sensor: bool


def _shapes_of(experiment: Experiment, home: Home) -> list[_VariantShape]:
    shapes = []
    for variant in variants_of(experiment):
        variant = with_imports(variant, home)
        assets: dict[str, tuple[Sequence[str | None], str]] = {
            name: (kind.partitions(variant), place_of(name, variant.execution))
            for name, kind in GRAPH.items()
            if kind.is_used(variant) and kind.is_read(variant)
        }
        schedule = variant.schedule
        shapes.append(_VariantShape(variant.name, assets, schedule.cron, schedule.timezone, schedule.sensor))
    return shapes


class _Reloader:
    """A `_Reloader` has Dagster reload its definitions when an edit to the experiment's file changes their shape."""

    def __init__(
        self, read_experiment: Callable[[], Experiment], home: Home, dagster_url: str, client: requests.Session
    ) -> None:
        self._read_experiment = read_experiment
        self._home = home
        self._graphql_url = f"{dagster_url}/graphql"
        self._client = client
        self._loaded_shapes = _shapes_of(read_experiment(), home)
        self._next_read = 0.0
        self._last_problem = ""

    @property
    def variant_names(self) -> list[str]:
        """Dagster has loaded the experiments of these names. There is one unless the file has a sweep."""
        return [shape.name for shape in self._loaded_shapes]

    def reload_if_edited(self) -> None:
        """Read the file if it is time to, and reload if need be. A problem is warned of once, until it changes."""
        if time.monotonic() < self._next_read:
            return
        self._next_read = time.monotonic() + _SECONDS_BETWEEN_FILE_READS

        problem = ""
        try:
            shapes = _shapes_of(self._read_experiment(), self._home)
            if shapes != self._loaded_shapes and self._is_backfill_going():
                problem = "The experiment's graph has changed. Dagster will reload it once its backfill has ended."
            elif shapes != self._loaded_shapes:
                self._reload()
                self._loaded_shapes = shapes
                say("The experiment has changed, and Dagster has reloaded it.")
        except CraftlineError as error:
            problem = f"{error.message} New runs and ticks fail until that is mended."
        except OSError as error:
            problem = f"Dagster did not reload the experiment ({error}). Trying again."

        if problem and problem != self._last_problem:
            log.warning("%s", problem)
        self._last_problem = problem

    def _is_backfill_going(self) -> bool:
        """Say whether a backfill is under way, which Dagster would fail if its assets or partitions changed."""
        query = "{ partitionBackfillsOrError(status: REQUESTED) { ... on PartitionBackfills { results { id } } } }"
        reply = self._client.post(self._graphql_url, json={"query": query}, timeout=_SECONDS_TO_RELOAD)
        reply.raise_for_status()
        return bool(reply.json()["data"]["partitionBackfillsOrError"].get("results"))

    def _reload(self) -> None:
        query = {"query": "mutation { reloadWorkspace { __typename } }"}
        self._client.post(self._graphql_url, json=query, timeout=_SECONDS_TO_RELOAD).raise_for_status()
