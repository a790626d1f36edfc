"""The server's routes."""

import asyncio
import hmac
import json
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from ops.llm.labels.labelling import Label
from ops.llm.labels.settings import LabellerSpec
from pipeline.web.label_server.batcher import Batcher, QueueFull
from pipeline.web.label_server.requests import RequestReader
from resources.errors import BadInput, CraftlineError, one_line
from resources.files import sha256_of_json
from resources.models.labeller import Prompt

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
