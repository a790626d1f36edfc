"""Starting the server: listen first, so that `/health` can say that the model is loading."""

import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from assets.pinning import Pinned
from assets.settings import Experiment
from ops.envs.loading import load_environment
from ops.llm.labels.labelling import load_labelling
from pipeline.web.label_server.addresses import published
from pipeline.web.label_server.app import LabelService
from pipeline.web.label_server.batcher import Batcher
from pipeline.web.label_server.requests import RequestReader
from pipeline.web.listening import listen, web_server
from resources.errors import BadInput
from resources.home.layout import Home
from resources.models.json_client import read_token
from resources.models.revisions import ModelResolver
from resources.runtime.progress import say
from resources.store.label_cache import LabelCache


def serve_labeller(
    experiment: Experiment,
    home: Home,
    host: str,
    port: int,
    on_listening: Callable[[str], None],
    *,
    needs_token: bool = True,
    own_token: str | None = None,
) -> None:
    """Runs until interrupted. Once ready, it publishes its address in the home, with `own_token` if it has one."""
    if experiment.labeller.backend == "http":
        raise BadInput(
            "labeller.backend is http, which is this server's client. Choose another.", field="labeller.backend"
        )
    token = own_token or read_token()
    execution = experiment.execution
    with listen(host, port, loopback_only=needs_token and not token) as listener:
        home.require_writable()
        pinned = Pinned(experiment, ModelResolver(home.models, online=True))
        spec = pinned.labeller.for_using()
        batcher = Batcher(execution.label_batch_size, execution.server_queue)
        name = experiment.labeller.name if spec.is_built_in else spec.backend.partition("@")[0]
        service = LabelService(spec, name, batcher, token)
        server = web_server(service.app())
        # The model stays on the main thread, where Ctrl-C arrives and where vLLM expects to start.
        web = threading.Thread(target=server.run, args=([listener],), daemon=True)
        web.start()
        port = listener.getsockname()[1]
        on_listening(_url(host, port))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with suppress(KeyboardInterrupt):
                env = load_environment(pinned.described_env, pinned.locations, execution.device)
                cache = LabelCache(home.store.label_cache, execution.label_cache_bytes)
                labelling = load_labelling(spec, pinned.locations, execution, cache)
                labelling.try_out()
                service.reader = RequestReader(env, spec, labelling.template)
                reachable = _url(socket.gethostname() if host in ("0.0.0.0", "::") else host, port)
                with published(home, experiment.name, reachable, own_token):
                    say(f"{name} is ready.")
                    batcher.run(labelling.label, keep_going=web.is_alive)
        finally:
            server.should_exit = True
            web.join(timeout=5)


def _url(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"
