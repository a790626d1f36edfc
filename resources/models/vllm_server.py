"""The wire format of one stock `vllm serve`, which either generates or pools."""

import base64
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from resources.errors import BadInput, CraftlineError, one_line
from resources.models.chat_model import user_messages
from resources.models.json_client import JsonClient, RequestRefused
from resources.models.labeller import Generation, LabellerConfig, Labels, Prompt
from resources.models.revisions import is_folder
from resources.models.vllm_requests import Request, VllmRequests, require_whole

_SNAPSHOT = re.compile(r"/snapshots/([0-9a-f]{40})/?$")
# Token ids that any vocabulary has.
_PROBE_START = [40 + index % 50 for index in range(127)]
_PROBE_ENDS = (100, 101)


class VllmServer:
    def __init__(self, url: str, config: LabellerConfig, field: str) -> None:
        self.client = JsonClient(url, config.connection, field)
        self._config = config
        self._field = field
        with self._reading("/v1/models"):
            cards = self.client.get("/v1/models")["data"]
            card = next((card for card in cards if _serves(card, config)), None)
            if card is None:
                served = ", ".join(str(card.get("root") or card["id"]) for card in cards) or "no model"
                raise self.refuse(f"serves {served}, but labeller.model is {config.model} at {config.revision}")
            self._model = card["id"]
            self._context = int(card["max_model_len"])

    def refuse(self, problem: str) -> BadInput:
        return BadInput(f"{self._field}: {self.client.url} {problem}.", field=self._field)

    def require_fit(self, tokens: int) -> None:
        if tokens > self._context:
            raise self.refuse(
                f"reads at most {self._context} tokens, but a prompt needs {tokens}. "
                "Raise its --max-model-len, or shorten the template"
            )

    def tokenize(self, prompt: Prompt) -> list[int]:
        """What the server makes of a prompt that has an image."""
        with self._reading("/tokenize"):
            return list(self._post("/tokenize", _chat(prompt))["tokens"])

    def complete(self, request: Request, sampling: dict[str, Any]) -> tuple[list[int], str | None]:
        """The generated tokens, and why they ended."""
        if request.prompt.image is None:
            route, body = "/v1/completions", {"prompt": request.tokens}
        else:
            route, body = "/v1/chat/completions", _chat(request.prompt)
        with self._reading(route):
            reply = self._post(route, {**body, **sampling, "return_token_ids": True})
            require_whole(request, reply["usage"]["prompt_tokens"])
            (choice,) = reply["choices"]
            if not all(type(token) is int and token >= 0 for token in choice["token_ids"]):
                raise ValueError("token_ids are not token ids")
            return list(choice["token_ids"]), choice["finish_reason"]

    def states(self, request: Request, rows: int) -> np.ndarray:
        """(rows, width), after the final norm."""
        body = {"input": request.tokens} if request.prompt.image is None else _chat(request.prompt)
        with self._reading("/pooling"):
            reply = self._pool({**body, "encoding_format": "base64", "embed_dtype": "float32", "endianness": "little"})
            require_whole(request, reply["usage"]["prompt_tokens"])
            (item,) = reply["data"]
            return np.frombuffer(base64.b64decode(item["data"], validate=True), "<f4").reshape(rows, self._config.width)

    def pooling_type(self) -> str:
        """ALL, LAST, MEAN or CLS. A server doesn't say, and the wrong one would return plausible vectors."""
        with self._reading("/pooling"):
            if self._probe(_PROBE_ENDS).ndim == 2:
                return "ALL"
            short, long = (
                np.linalg.norm(np.subtract(*(self._probe([*start, end]) for end in _PROBE_ENDS)))
                for start in (_PROBE_START[:1], _PROBE_START)
            )
        # Changing the last token moves the last state about as much in a long input as in a short one.
        # It moves a mean of 128 states about 1/64 as much as a mean of two, and the first state not at all.
        return "CLS" if short == 0 else "LAST" if long > short / 8 else "MEAN"

    def _probe(self, tokens: Sequence[int]) -> np.ndarray:
        (item,) = self._pool({"input": list(tokens)})["data"]
        states = np.asarray(item["data"], np.float64)
        if states.shape[-1] != self._config.width or not np.isfinite(states).all():
            raise ValueError(f"states of shape {states.shape} are not {self._config.width} finite numbers wide")
        return states

    def _pool(self, body: dict[str, Any]) -> Any:
        return self._post("/pooling", {**body, "add_special_tokens": False, "use_activation": False})

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        try:
            return self.client.post(route, {"model": self._model, **body})
        except RequestRefused as error:
            if error.status != 404:
                raise
            runner = "pooling" if route == "/pooling" else "generate"
            raise self.refuse(f"has no {route} for {self._model}. Start it with `--runner {runner}`") from None

    @contextmanager
    def _reading(self, route: str) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise CraftlineError(
                f"{self.client.url}{route} sent a short or malformed reply ({one_line(error)}). "
                f"Check that {self._field} is a `vllm serve`, and its log.",
                field=self._field,
            ) from error


def _serves(card: dict[str, Any], config: LabellerConfig) -> bool:
    """`root` is what the server loaded. A copy in a folder is taken on trust, if it is served under the same name."""
    root = card.get("root") or card["id"]
    if (snapshot := _SNAPSHOT.search(root)) and not is_folder(config.model) and snapshot[1] != config.revision:
        return False
    return root.rstrip("/") == config.model.rstrip("/") or (card["id"] == config.model and is_folder(root))


def _chat(prompt: Prompt) -> dict[str, Any]:
    """An image can only be sent in a conversation, which the server then wraps in the chat template."""
    return {"messages": user_messages(prompt.text, prompt.image), "add_generation_prompt": True}


# Labels from a stock `vllm serve` that pools, and generations from a second one.


class VllmServerLabeller:
    """Tokenises here and sends token ids where it can, so it needs the model's tokenizer but not its weights."""

    def __init__(self, config: LabellerConfig) -> None:
        if config.reads_images and config.generate_tokens and config.pool_over != "prompt":
            raise BadInput("`vllm serve` can't pool over tokens generated from an image.", field="labeller.pool_over")
        self._config, self._requests = config, VllmRequests(config)
        self._wraps_alike: set[VllmServer] = set()
        self._pooler = self._connect(config.connection.url, "execution.server_url", "pooling")
        self._pooling_type = self._pooler.pooling_type()
        if self._pooling_type not in ("ALL", cheapest := _cheapest_pooling_type(config)):
            pooler = {"task": "token_embed" if cheapest == "ALL" else "embed", "pooling_type": cheapest}
            raise self._pooler.refuse(
                f"pools by {self._pooling_type}, but the label is `{config.pooling}` over `{config.pool_over}`. "
                f"Start it with --pooler-config '{json.dumps(pooler)}'"
            )

    def generate(self, prompts: Sequence[Prompt]) -> list[Generation]:
        requests = [self._requests.for_generating(prompt) for prompt in prompts]
        self._check(self._generator, requests, self._config.generate_tokens)
        return self._generator.client.map(self._generate, requests)

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        requests = [self._requests.for_pooling(prompt) for prompt in prompts]
        self._check(self._pooler, requests, 0)
        vectors = self._pooler.client.map(self._label, requests)
        return Labels(np.array(vectors, np.float32).reshape(len(requests), self._config.width))

    def _generate(self, request: Request) -> Generation:
        return self._requests.generation(*self._generator.complete(request, self._requests.sampling(request.prompt)))

    def _label(self, request: Request) -> np.ndarray:
        rows = request.length if self._pooling_type == "ALL" else 1
        return self._requests.pool(request, self._pooler.states(request, rows))

    @cached_property
    def _generator(self) -> VllmServer:
        """Reached only when needed, so that stored generations can be pooled again without it."""
        return self._connect(self._config.connection.generation_url, "execution.generation_url", "generate")

    def _connect(self, url: str | None, field: str, runner: str) -> VllmServer:
        if not url:
            raise BadInput(f"{field} must be the address of a `vllm serve --runner {runner}`.", field=field)
        return VllmServer(url, self._config, field)

    def _check(self, server: VllmServer, requests: Sequence[Request], to_generate: int) -> None:
        for request in requests:
            server.require_fit(request.length + to_generate)
            if request.prompt.image is None or server in self._wraps_alike:
                continue
            if server.tokenize(request.prompt) != self._requests.expanded_tokens(request.prompt):
                raise server.refuse(
                    "turns a prompt with an image into other tokens than the model's own processor does. Start it "
                    "with the model's own chat template, `--chat-template-content-format openai` and "
                    f"`--mm-processor-kwargs '{json.dumps(self._requests.format.image_options)}'`"
                )
            self._wraps_alike.add(server)


def _cheapest_pooling_type(config: LabellerConfig) -> str:
    """ALL suits any label, but sends every token's state over the network."""
    if config.pooling == "last":
        return "LAST"
    return "ALL" if config.pool_over == "generated" else "MEAN"
