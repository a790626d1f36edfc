"""The label server answers HTTP requests with the hidden states of one experiment's labeller.

`serve_labeller` starts it. On the web thread, a `LabelService` takes each request, and a `RequestReader` turns its JSON
into prompts. A `Batcher` merges the prompts of concurrent requests for the model, which runs on the main thread.

The *labeller* is the model that reads a prompt about the game, and a *label* is the vector that it gives, with any text
that it generated. A `LabellerSpec` is its settings, with the model's revision and the template's text filled in. The
*home* is Craftline's data folder.
"""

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
from pipeline.web.label_server.addresses import publishing_address
from pipeline.web.listening import listen, web_server
from resources.errors import BadInput, CraftlineError, one_line
from resources.files import sha256_of_json
from resources.home.layout import Home
from resources.models.bearer_token import read_token
from resources.models.http_labeller import MAX_IMAGE_SIDE, WirePrompt
from resources.models.labeller import Prompt
from resources.models.revisions import ModelResolver
from resources.runtime.progress import say
from resources.store.label_cache import LabelCache

log = logging.getLogger(__name__)

_MAX_BODY_BYTES = 32 << 20
_LINGER_SECONDS = 0.003  # requests that were sent together arrive about this far apart
_IDLE_SECONDS = 0.2  # how often an idle batcher asks whether to keep going
_RETRY_SOON = {"Retry-After": "1"}
_RETRY_AFTER_LOADING = {"Retry-After": "15"}

_LabelPrompts = Callable[[Sequence[Prompt]], list[Label]]


@dataclass(frozen=True)
class RequestReader:
    """The reader turns a request's JSON into prompts, and raises `BadInput` for whatever is wrong with it."""

    env: Environment
    spec: LabellerSpec
    template: Template

    def from_observation(self, body: dict[str, Any]) -> Prompt:
        """Make the prompt for one observation.

        `obs` is the symbolic observation. If the labeller reads images, it is the frame, and that is `symbolic_obs`.
        """
        if self.spec.history:
            raise BadInput("This labeller reads earlier steps too. Send whole prompts to /get_hidden_states.")
        if self.spec.has_writer:
            raise BadInput("This labeller reads what a writer wrote. Send that text to /get_hidden_states.")
        frame = _to_frame(_read_numbers(body, "obs")) if self.spec.reads_images else None
        observation = self._symbolic_observation(body)
        text = prompt_texts(self.env, self.template, self.spec, observation[None])[0]
        return Prompt(text, frame)

    def from_prompt(self, entry: Any) -> Prompt:
        """Check a prompt that the client made itself, and return it."""
        try:
            prompt = WirePrompt.model_validate(entry).prompt()
        except ValidationError as error:
            first_error = error.errors()[0]
            field = ".".join(map(str, ("prompts", *first_error["loc"])))
            raise BadInput(f"{field}: {first_error['msg']}.") from None

        if self.spec.reads_images and prompt.image is None:
            raise BadInput("Each prompt must have an image.")
        if not self.spec.reads_images and prompt.image is not None:
            raise BadInput("Each prompt must not have an image.")
        if prompt.generation and not 0 < len(prompt.generation.tokens) <= self.spec.generate_tokens:
            raise BadInput(f"This labeller takes generations of at most {self.spec.generate_tokens} tokens.")
        return prompt

    def _symbolic_observation(self, body: dict[str, Any]) -> np.ndarray:
        if self.spec.inputs == "image":
            return np.zeros(0)  # it is never read, since the labeller is shown only the frame

        key = "symbolic_obs" if self.spec.reads_images else "obs"
        size = self.env.spec.observation_size
        observation = _read_numbers(body, key)
        if observation.shape != (size,):
            raise BadInput(f"{key} has shape {observation.shape}, but must be a flat list of {size} numbers.")
        return observation


def _read_numbers(body: dict[str, Any], key: str) -> np.ndarray:
    """Return the nested lists under a key of the request as a float32 array."""
    if key not in body:
        raise BadInput(f'The request has no "{key}".')
    try:
        array = np.array(body[key])
    except ValueError:
        raise BadInput(f"{key} has rows of different lengths.") from None
    if array.dtype.kind not in "fiu" or not (np.abs(array) < 1e30).all():
        raise BadInput(f"{key} must hold only finite numbers.")
    return array.astype(np.float32)


def _to_frame(array: np.ndarray) -> np.ndarray:
    """Return (H, W, 3) uint8, from values that run to 1 or to 255."""
    if array.ndim != 3 or array.shape[2] != 3 or not all(8 <= side <= MAX_IMAGE_SIDE for side in array.shape[:2]):
        raise BadInput(f"obs has shape {array.shape}, but must be H × W × 3, with sides of 8 to {MAX_IMAGE_SIDE}.")
    if array.min() < 0 or array.max() > 255.5:
        raise BadInput("obs must hold values from 0 to 1, or from 0 to 255.")
    if array.max() <= 1.001:
        array = array * 255
    return np.round(array).clip(0, 255).astype(np.uint8)


class BatcherFull(Exception):
    """A request's prompts would take the batcher's queue beyond its capacity."""


class _WaitingRequest(NamedTuple):
    prompts: Sequence[Prompt]
    reply: Future[list[Label]]


class Batcher:
    """The batcher merges concurrent requests into batches for one model.

    Any thread may `submit`. One thread calls `run`, and only that one touches the model.
    """

    def __init__(self, batch_size: int, capacity: int) -> None:
        """Start with an empty queue. Both sizes count prompts."""
        self._batch_size = batch_size
        self.capacity = capacity
        self._queue: deque[_WaitingRequest] = deque()
        self._arrival = threading.Condition()  # which also guards the queue

    def submit(self, prompts: Sequence[Prompt]) -> Future[list[Label]]:
        """Queue a request's prompts and return the future of their labels, or raise `BatcherFull`."""
        request = _WaitingRequest(prompts, Future())
        with self._arrival:
            if self._queued_prompt_count() + len(prompts) > self.capacity:
                raise BatcherFull
            self._queue.append(request)
            self._arrival.notify()
        return request.reply

    def run(self, label_prompts: _LabelPrompts, keep_going: Callable[[], bool]) -> None:
        """Answer the queued requests, a batch at a time, for as long as `keep_going` says to."""
        while keep_going():
            batch = self._next_batch()
            if batch:
                self._answer(label_prompts, batch)

    def _queued_prompt_count(self) -> int:
        return sum(len(request.prompts) for request in self._queue)

    def _next_batch(self) -> list[_WaitingRequest]:
        """Take whole requests until they fill a batch. The list is empty if none comes for a while."""
        with self._arrival:
            if not self._arrival.wait_for(lambda: self._queue, timeout=_IDLE_SECONDS):
                return []
            self._wait_for_more_requests()

            batch = []
            prompt_count = 0
            while self._queue and prompt_count < self._batch_size:
                request = self._queue.popleft()
                if request.reply.set_running_or_notify_cancel():  # which is false if it has been cancelled
                    batch.append(request)
                    prompt_count += len(request.prompts)
            return batch

    def _wait_for_more_requests(self) -> None:
        """Linger while the batch is short and requests keep arriving. The caller holds the condition."""
        deadline = time.monotonic() + self._batch_size * _LINGER_SECONDS
        while self._queued_prompt_count() < self._batch_size and time.monotonic() < deadline:
            if not self._arrival.wait(_LINGER_SECONDS):
                return

    def _answer(self, label_prompts: _LabelPrompts, batch: list[_WaitingRequest]) -> None:
        prompts = [prompt for request in batch for prompt in request.prompts]
        try:
            labels = iter(label_prompts(prompts))
        except Exception as error:  # noqa: BLE001 - it becomes the request's reply
            if len(batch) == 1:
                batch[0].reply.set_exception(error)
            else:
                for request in batch:  # one by one, so that one client's bad prompt doesn't fail the others
                    self._answer(label_prompts, [request])
            return

        for request in batch:
            request.reply.set_result([next(labels) for _ in request.prompts])


class LabelService:
    """The service has the server's routes. It gives no labels, only 503, until `reader` is set by the loaded model."""

    def __init__(self, spec: LabellerSpec, model_name: str, batcher: Batcher, token: str | None) -> None:
        self._spec = spec
        self._model_name = model_name
        self._batcher = batcher
        self._token = token
        # A client sends this back, to be sure of its labeller. How often it asks for labels is no part of that.
        self._digest = sha256_of_json(spec.model_copy(update={"every": 1}).identity())[:24]
        self.reader: RequestReader | None = None

    def app(self) -> Starlette:
        """Return the ASGI app. Only `/health` is open to those without the token."""
        routes = [
            Route("/health", self._health),
            Route("/identity", self._endpoint(self._identity)),
            Route("/get_hidden_state", self._endpoint(self._get_hidden_state), methods=["POST"]),
            Route("/get_hidden_states", self._endpoint(self._get_hidden_states), methods=["POST"]),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _error_as_json})

    async def _health(self, _: Request) -> JSONResponse:
        if self.reader is None:
            return JSONResponse({"status": "loading", "model": self._model_name}, 503, _RETRY_AFTER_LOADING)
        return JSONResponse({"status": "ready", "model": self._model_name})

    async def _identity(self, _: Request) -> dict[str, Any]:
        return {
            "labeller": self._spec.model_dump(mode="json"),
            "digest": self._digest,
            "max_prompts": self._batcher.capacity,
        }

    async def _get_hidden_state(self, request: Request) -> dict[str, Any]:
        """Label one observation."""
        body = await _read_json_object(request)
        prompt = await run_in_threadpool(self._require_reader().from_observation, body)
        [label] = await self._label([prompt])
        return _label_json(label)

    async def _get_hidden_states(self, request: Request) -> dict[str, Any]:
        """Label a list of `prompts`, or of `observations`."""
        body = await _read_json_object(request)
        reader = self._require_reader()
        if body.get("digest", self._digest) != self._digest:
            raise HTTPException(409, "The server's labeller is no longer the one that you connected to.")

        entries = body.get("prompts", body.get("observations"))
        if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
            raise BadInput('The request needs "prompts" or "observations", as a list of one or more objects.')
        if len(entries) > self._batcher.capacity:
            raise HTTPException(413, f"A request may hold at most {self._batcher.capacity} prompts.")

        to_prompt = reader.from_prompt if "prompts" in body else reader.from_observation
        prompts = await run_in_threadpool(lambda: [to_prompt(entry) for entry in entries])
        replies = []
        for label in await self._label(prompts):
            reply = _label_json(label)
            reply["generated_tokens"] = label.generation.tokens if label.generation else ()
            replies.append(reply)
        return {"labels": replies}

    def _require_reader(self) -> RequestReader:
        if self.reader is None:
            raise HTTPException(503, "The model is still loading.", _RETRY_AFTER_LOADING)
        return self.reader

    async def _label(self, prompts: Sequence[Prompt]) -> list[Label]:
        try:
            return await asyncio.wrap_future(self._batcher.submit(prompts))
        except BatcherFull:
            raise HTTPException(503, "The queue is full. Try again shortly.", _RETRY_SOON) from None

    def _endpoint(self, handler: Callable[[Request], Awaitable[Any]]) -> Callable[[Request], Awaitable[JSONResponse]]:
        """Wrap a handler, so that its client is checked first, and its result or its error is sent as JSON."""

        async def endpoint(request: Request) -> JSONResponse:
            self._require_allowed_client(request)
            try:
                return JSONResponse(await handler(request))
            except HTTPException:
                raise
            except (BadInput, ClientDisconnect) as error:
                raise HTTPException(400, str(error)) from None
            except Exception as error:  # noqa: BLE001 - one failed request must not stop the server
                cause = error.message if isinstance(error, CraftlineError) else one_line(error)
                log.error("A request failed: %s", cause)
                raise HTTPException(500, cause) from None

        return endpoint

    def _require_allowed_client(self, request: Request) -> None:
        authorization = request.headers.get("authorization", "").encode()
        if self._token and not hmac.compare_digest(authorization, f"Bearer {self._token}".encode()):
            raise HTTPException(401, "Send the token as: Authorization: Bearer TOKEN", {"WWW-Authenticate": "Bearer"})
        if "origin" in request.headers:  # any web page can send requests to loopback
            raise HTTPException(403, "Requests from web pages are not accepted.")


async def _read_json_object(request: Request) -> dict[str, Any]:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > _MAX_BODY_BYTES:
            limit = f"{_MAX_BODY_BYTES >> 20} MiB"
            raise HTTPException(413, f"The body is larger than {limit}. Send fewer prompts at once.")

    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"The body is not JSON ({one_line(error)}).") from None
    if not isinstance(body, dict):
        raise BadInput('The body must be a JSON object, such as {"obs": [...]}.')
    return body


def _label_json(label: Label) -> dict[str, Any]:
    vector = label.vectors[0]
    text = label.generation.text if label.generation else ""
    return {"hidden_state": vector.tolist(), "shape": [len(vector)], "generated_text": text}


def _error_as_json(_: Request, error: Exception) -> JSONResponse:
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
    """Serve the experiment's labeller until interrupted.

    It listens before it loads the model, so that `/health` can say that the model is loading. Once it is ready, it
    publishes its address in the home. `own_token` takes the place of the user's token, and is published too. Unless
    `needs_token` is false, a server without any token may listen only on loopback.
    """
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
        model_name = experiment.labeller.name if spec.is_built_in else spec.backend.partition("@")[0]
        batcher = Batcher(execution.label_batch_size, execution.server_queue)
        service = LabelService(spec, model_name, batcher, token)

        # The model stays on the main thread, where Ctrl-C arrives and where vLLM expects to start.
        server = web_server(service.app())
        web_thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        web_thread.start()
        bound_port = listener.getsockname()[1]
        on_listening(_url(host, bound_port))

        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `kill` ends it as cleanly as Ctrl-C
        try:
            with suppress(KeyboardInterrupt):
                env = load_environment(pinned.described_env, pinned.locations, execution.device)
                cache = LabelCache(home.store.label_cache, execution.label_cache_bytes)
                labelling = load_labelling(spec, pinned.locations, execution, cache)
                labelling.try_out()
                service.reader = RequestReader(env, spec, labelling.template)

                reachable_host = socket.gethostname() if host in ("0.0.0.0", "::") else host
                with publishing_address(home, experiment.name, _url(reachable_host, bound_port), own_token):
                    say(f"{model_name} is ready.")
                    batcher.run(labelling.label, keep_going=web_thread.is_alive)
        finally:
            server.should_exit = True
            web_thread.join(timeout=5)


def _url(host: str, port: int) -> str:
    if ":" in host:  # an IPv6 address
        return f"http://[{host}]:{port}"
    return f"http://{host}:{port}"
