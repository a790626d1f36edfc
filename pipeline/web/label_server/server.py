"""Starting the server: listen first, so that `/health` can say that the model is loading."""

import asyncio
import hmac
import json
import logging
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from assets.pinning import Pinned
from assets.settings import Experiment
from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.llm.labels.labelling import Label, load_labelling
from ops.llm.labels.settings import LabellerSpec
from ops.llm.text.prompting import prompt_texts
from ops.llm.text.template import Template
from pipeline.web.label_server.addresses import published
from pipeline.web.listening import listen, web_server
from resources.errors import BadInput, CraftlineError, one_line
from resources.files import sha256_of_json
from resources.home.layout import Home
from resources.models.http_labeller import MAX_IMAGE_SIDE, WirePrompt
from resources.models.json_client import read_token
from resources.models.labeller import Prompt
from resources.models.revisions import ModelResolver
from resources.runtime.progress import say
from resources.store.label_cache import LabelCache

# From a request's JSON to prompts. Whatever is wrong with it is `BadInput`.


@dataclass(frozen=True)
class RequestReader:
    env: Environment
    spec: LabellerSpec
    template: Template

    def from_observation(self, body: dict[str, Any]) -> Prompt:
        """`obs` is the frame if the labeller reads images, and otherwise the symbolic observation."""
        if self.spec.history:
            raise BadInput("This labeller reads earlier steps too. Send whole prompts to /get_hidden_states.")
        frame = _frame(_numbers(body, "obs")) if self.spec.reads_images else None
        observation = np.zeros(0)  # unread, if the labeller is shown only the frame
        if self.spec.inputs != "image":
            key = "symbolic_obs" if self.spec.reads_images else "obs"
            size = self.env.spec.observation_size
            if (observation := _numbers(body, key)).shape != (size,):
                raise BadInput(f"{key} has shape {observation.shape}, but must be a flat list of {size} numbers.")
        return Prompt(prompt_texts(self.env, self.template, self.spec, observation[None])[0], frame)

    def from_prompt(self, entry: Any) -> Prompt:
        try:
            prompt = WirePrompt.model_validate(entry).prompt()
        except ValidationError as error:
            [first, *_] = error.errors()
            raise BadInput(f"{'.'.join(map(str, ('prompts', *first['loc'])))}: {first['msg']}.") from None
        if (prompt.image is not None) != self.spec.reads_images:
            raise BadInput(f"Each prompt must {'' if self.spec.reads_images else 'not '}have an image.")
        if prompt.generation and not 0 < len(prompt.generation.tokens) <= self.spec.generate_tokens:
            raise BadInput(f"This labeller takes generations of at most {self.spec.generate_tokens} tokens.")
        return prompt


def _numbers(body: dict[str, Any], key: str) -> np.ndarray:
    if key not in body:
        raise BadInput(f'The request has no "{key}".')
    try:
        array = np.array(body[key])
    except ValueError:
        raise BadInput(f"{key} has rows of different lengths.") from None
    if array.dtype.kind not in "fiu" or not (np.abs(array) < 1e30).all():
        raise BadInput(f"{key} must hold only finite numbers.")
    return array.astype(np.float32)


def _frame(array: np.ndarray) -> np.ndarray:
    if array.ndim != 3 or array.shape[2] != 3 or not all(8 <= side <= MAX_IMAGE_SIDE for side in array.shape[:2]):
        raise BadInput(f"obs has shape {array.shape}, but must be H × W × 3, with sides of 8 to {MAX_IMAGE_SIDE}.")
    if array.min() < 0 or array.max() > 255.5:
        raise BadInput("obs must hold values from 0 to 1, or from 0 to 255.")
    return np.round(array * 255 if array.max() <= 1.001 else array).clip(0, 255).astype(np.uint8)


# Merging concurrent requests into batches for one model.


LINGER_SECONDS = 0.003  # requests that were sent together arrive about this far apart


class QueueFull(Exception):
    pass


class _Request(NamedTuple):
    prompts: Sequence[Prompt]
    reply: Future[list[Label]]


class Batcher:
    """`submit` from any thread. One thread calls `run`, and only it touches the model."""

    def __init__(self, batch_size: int, capacity: int) -> None:
        self._batch_size, self.capacity = batch_size, capacity
        self._waiting: deque[_Request] = deque()
        self._arrival = threading.Condition()

    def submit(self, prompts: Sequence[Prompt]) -> Future[list[Label]]:
        request = _Request(prompts, Future())
        with self._arrival:
            if self._prompts_waiting() + len(prompts) > self.capacity:
                raise QueueFull
            self._waiting.append(request)
            self._arrival.notify()
        return request.reply

    def run(self, label: Callable[[Sequence[Prompt]], list[Label]], keep_going: Callable[[], bool]) -> None:
        while keep_going():
            if batch := self._take():
                self._answer(label, batch)

    def _prompts_waiting(self) -> int:
        return sum(len(request.prompts) for request in self._waiting)

    def _take(self) -> list[_Request]:
        with self._arrival:
            if not self._arrival.wait_for(lambda: self._waiting, timeout=0.2):
                return []
            deadline = time.monotonic() + self._batch_size * LINGER_SECONDS
            while self._prompts_waiting() < self._batch_size and time.monotonic() < deadline:
                if not self._arrival.wait(LINGER_SECONDS):
                    break
            batch, size = [], 0
            while self._waiting and size < self._batch_size:
                request = self._waiting.popleft()
                if request.reply.set_running_or_notify_cancel():
                    batch.append(request)
                    size += len(request.prompts)
            return batch

    def _answer(self, label: Callable[[Sequence[Prompt]], list[Label]], batch: list[_Request]) -> None:
        try:
            labels = iter(label([prompt for request in batch for prompt in request.prompts]))
        except Exception as error:  # noqa: BLE001 - it becomes the request's reply
            if len(batch) == 1:
                batch[0].reply.set_exception(error)
                return
            for request in batch:  # so that one client's bad prompt doesn't fail the others
                self._answer(label, [request])
        else:
            for request in batch:
                request.reply.set_result([next(labels) for _ in request.prompts])


# The server's routes.


log = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 << 20
_COME_BACK = {"Retry-After": "1"}
_LOADING = {"Retry-After": "15"}


class LabelService:
    """It answers 503 until `reader` is set, which marks the model as loaded."""

    def __init__(self, spec: LabellerSpec, name: str, batcher: Batcher, token: str | None) -> None:
        self._spec, self._name, self._batcher, self._token = spec, name, batcher, token
        self._digest = sha256_of_json(spec.model_copy(update={"every": 1}).identity())[:24]
        self.reader: RequestReader | None = None

    def app(self) -> Starlette:
        routes = [
            Route("/health", self._health),
            Route("/identity", self._guarded(self._identity)),
            Route("/get_hidden_state", self._guarded(self._one), methods=["POST"]),
            Route("/get_hidden_states", self._guarded(self._many), methods=["POST"]),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _as_json})

    async def _health(self, _: Request) -> JSONResponse:
        if self.reader is None:
            return JSONResponse({"status": "loading", "model": self._name}, 503, _LOADING)
        return JSONResponse({"status": "ready", "model": self._name})

    async def _identity(self, _: Request) -> Any:
        return {
            "labeller": self._spec.model_dump(mode="json"),
            "digest": self._digest,
            "max_prompts": self._batcher.capacity,
        }

    async def _one(self, request: Request) -> Any:
        body = await _read_body(request)
        [label] = await self._label([await run_in_threadpool(self._loaded().from_observation, body)])
        return _reply(label)

    async def _many(self, request: Request) -> Any:
        body, reader = await _read_body(request), self._loaded()
        if body.get("digest", self._digest) != self._digest:
            raise HTTPException(409, "The server's labeller is no longer the one that you connected to.")
        entries = body.get("prompts", body.get("observations"))
        if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
            raise BadInput('The request needs "prompts" or "observations", as a list of one or more objects.')
        if len(entries) > self._batcher.capacity:
            raise HTTPException(413, f"A request may hold at most {self._batcher.capacity} prompts.")
        read = reader.from_prompt if "prompts" in body else reader.from_observation
        labels = await self._label(await run_in_threadpool(lambda: [read(entry) for entry in entries]))
        return {
            "labels": [
                _reply(label) | {"generated_tokens": label.generation.tokens if label.generation else ()}
                for label in labels
            ]
        }

    def _loaded(self) -> RequestReader:
        if self.reader is None:
            raise HTTPException(503, "The model is still loading.", _LOADING)
        return self.reader

    async def _label(self, prompts: Sequence[Prompt]) -> list[Label]:
        try:
            return await asyncio.wrap_future(self._batcher.submit(prompts))
        except QueueFull:
            raise HTTPException(503, "The queue is full. Try again shortly.", _COME_BACK) from None

    def _guarded(self, handle: Callable[[Request], Awaitable[Any]]) -> Callable[[Request], Awaitable[JSONResponse]]:
        async def guarded(request: Request) -> JSONResponse:
            offered = request.headers.get("authorization", "").encode()
            if self._token and not hmac.compare_digest(offered, f"Bearer {self._token}".encode()):
                raise HTTPException(
                    401, "Send the token as: Authorization: Bearer TOKEN", {"WWW-Authenticate": "Bearer"}
                )
            if "origin" in request.headers:  # any web page can send requests to loopback
                raise HTTPException(403, "Requests from web pages are not accepted.")
            try:
                return JSONResponse(await handle(request))
            except HTTPException:
                raise
            except (BadInput, ClientDisconnect) as error:
                raise HTTPException(400, str(error)) from None
            except Exception as error:  # noqa: BLE001 - one failed request must not stop the server
                cause = error.message if isinstance(error, CraftlineError) else one_line(error)
                log.error("A request failed: %s", cause)
                raise HTTPException(500, cause) from None

        return guarded


async def _read_body(request: Request) -> dict[str, Any]:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send fewer prompts at once.")
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"The body is not JSON ({one_line(error)}).") from None
    if not isinstance(body, dict):
        raise BadInput('The body must be a JSON object, such as {"obs": [...]}.')
    return body


def _reply(label: Label) -> dict[str, Any]:
    vector = label.vectors[0]
    text = label.generation.text if label.generation else ""
    return {"hidden_state": vector.tolist(), "shape": [len(vector)], "generated_text": text}


def _as_json(_: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, HTTPException)
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)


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
