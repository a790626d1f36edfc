"""The `vllm_server` back end gets labels from a stock `vllm serve` that pools, and generations from a second one.

A *label* is a prompt's vector, pooled from the model's hidden states. A *generation* is what the model wrote in reply
to the prompt. A server's *pooling type* says what it returns: every token's state (ALL), the last (LAST), the first
(CLS) or their mean (MEAN).
"""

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
from resources.models.vllm_requests import VllmRequest, VllmRequests

_SNAPSHOT_FOLDER = re.compile(r"/snapshots/(?P<commit>[0-9a-f]{40})/?$")  # in the hub's download cache

# A server's way of pooling is found with these token ids, which any vocabulary has.
_PROBE_START = [40 + index % 50 for index in range(127)]
_PROBE_ENDS = (100, 101)


class VllmServerLabeller:
    """A `VllmServerLabeller` labels prompts through vLLM's servers.

    It tokenises here and sends token ids where it can, so it needs the model's tokenizer but not its weights.
    """

    def __init__(self, config: LabellerConfig) -> None:
        if config.reads_images and config.generate_tokens and config.pool_over != "prompt":
            raise BadInput("`vllm serve` can't pool over tokens generated from an image.", field="labeller.pool_over")
        self._config = config
        self._requests = VllmRequests(config)
        self._servers_checked_on_images: set[_VllmServer] = set()

        self._pooling_server = self._connect(config.connection.url, "execution.server_url", "pooling")
        self._pooling_type = self._pooling_server.find_pooling_type()
        self._require_suitable_pooling()

    def generate(self, prompts: Sequence[Prompt]) -> list[Generation]:
        """Return what the model writes in reply to each prompt, from the server at `execution.generation_url`."""
        requests = [self._requests.for_generating(prompt) for prompt in prompts]
        self._require_readable(self._generating_server, requests, self._config.generate_tokens)
        return self._generating_server.client.map(self._generate_one, requests)

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        """Return the pooled states of each prompt, from the server at `execution.server_url`."""
        requests = [self._requests.for_pooling(prompt) for prompt in prompts]
        self._require_readable(self._pooling_server, requests, tokens_to_generate=0)
        vectors = self._pooling_server.client.map(self._label_one, requests)
        return Labels(np.array(vectors, np.float32).reshape(len(requests), self._config.width))

    def _generate_one(self, request: VllmRequest) -> Generation:
        sampling_options = self._requests.sampling_options(request.prompt)
        tokens, finish_reason = self._generating_server.complete(request, sampling_options)
        return self._requests.decode_generation(tokens, finish_reason)

    def _label_one(self, request: VllmRequest) -> np.ndarray:
        rows = request.length if self._pooling_type == "ALL" else 1
        return self._requests.pool(request, self._pooling_server.states(request, rows))

    @cached_property
    def _generating_server(self) -> "_VllmServer":
        """The second server is reached only when needed, so that stored generations can be pooled again without it."""
        return self._connect(self._config.connection.generation_url, "execution.generation_url", "generate")

    def _connect(self, url: str | None, field: str, runner: str) -> "_VllmServer":
        if not url:
            raise BadInput(f"{field} must be the address of a `vllm serve --runner {runner}`.", field=field)
        return _VllmServer(url, self._config, field)

    def _require_suitable_pooling(self) -> None:
        config = self._config
        cheapest = _cheapest_pooling_type(config)
        if self._pooling_type in ("ALL", cheapest):
            return
        pooler_config = {"task": "token_embed" if cheapest == "ALL" else "embed", "pooling_type": cheapest}
        raise self._pooling_server.error(
            f"pools by {self._pooling_type}, but the label is `{config.pooling}` over `{config.pool_over}`. "
            f"Start it with --pooler-config '{json.dumps(pooler_config)}'"
        )

    def _require_readable(
        self, server: "_VllmServer", requests: Sequence[VllmRequest], tokens_to_generate: int
    ) -> None:
        """Refuse a request that is too long for a server, and a server that would tokenise an image differently."""
        for request in requests:
            server.require_fit(request.length + tokens_to_generate)
            if request.prompt.image is None or server in self._servers_checked_on_images:
                continue
            if server.tokenize(request.prompt) != self._requests.expanded_tokens(request.prompt):
                raise server.error(
                    "turns a prompt with an image into other tokens than the model's own processor does. Start it "
                    "with the model's own chat template, `--chat-template-content-format openai` and "
                    f"`--mm-processor-kwargs '{json.dumps(self._requests.format.image_options)}'`"
                )
            self._servers_checked_on_images.add(server)


class _VllmServer:
    """A `_VllmServer` speaks the routes of one `vllm serve`, which either generates or pools.

    `field` is the setting that holds `url`.
    """

    def __init__(self, url: str, config: LabellerConfig, field: str) -> None:
        self.client = JsonClient(url, config.connection, field)
        self._config = config
        self._field = field

        with self._explaining_bad_reply("/v1/models"):
            card = self._find_model_card(self.client.get("/v1/models")["data"])
            self._served_name = card["id"]
            self._context = int(card["max_model_len"])

    def error(self, problem: str) -> BadInput:
        """Make the error for a server that can't be used. `problem` carries on from its address."""
        return BadInput(f"{self._field}: {self.client.url} {problem}.", field=self._field)

    def require_fit(self, tokens: int) -> None:
        """Refuse a request that needs more tokens than the server reads."""
        if tokens > self._context:
            raise self.error(
                f"reads at most {self._context} tokens, but a prompt needs {tokens}. "
                "Raise its --max-model-len, or shorten the template"
            )

    def tokenize(self, prompt: Prompt) -> list[int]:
        """Return the tokens that the server makes of a prompt that has an image."""
        with self._explaining_bad_reply("/tokenize"):
            return list(self._post("/tokenize", _chat_body(prompt))["tokens"])

    def complete(self, request: VllmRequest, sampling_options: dict[str, Any]) -> tuple[list[int], str | None]:
        """Return the tokens that the server generates for a request, and its reason for ending them."""
        if request.prompt.image is None:
            route = "/v1/completions"
            body = {"prompt": request.tokens}
        else:
            route = "/v1/chat/completions"
            body = _chat_body(request.prompt)

        with self._explaining_bad_reply(route):
            reply = self._post(route, {**body, **sampling_options, "return_token_ids": True})
            request.require_fully_read(reply["usage"]["prompt_tokens"])
            (choice,) = reply["choices"]
            if not all(type(token) is int and token >= 0 for token in choice["token_ids"]):
                raise ValueError("token_ids are not token ids")
            return list(choice["token_ids"]), choice["finish_reason"]

    def states(self, request: VllmRequest, rows: int) -> np.ndarray:
        """Return a request's (rows, width) states after the final norm: one for each token, or one that is pooled."""
        body = {"input": request.tokens} if request.prompt.image is None else _chat_body(request.prompt)
        encoding = {"encoding_format": "base64", "embed_dtype": "float32", "endianness": "little"}

        with self._explaining_bad_reply("/pooling"):
            reply = self._post_pooling({**body, **encoding})
            request.require_fully_read(reply["usage"]["prompt_tokens"])
            (item,) = reply["data"]
            states = np.frombuffer(base64.b64decode(item["data"], validate=True), "<f4")
            return states.reshape(rows, self._config.width)

    def find_pooling_type(self) -> str:
        """Find whether the server pools by ALL, LAST, MEAN or CLS.

        A server doesn't say, and the wrong one would return plausible vectors.
        """
        with self._explaining_bad_reply("/pooling"):
            if self._probe(_PROBE_ENDS).ndim == 2:
                return "ALL"
            effect_in_short_input = self._effect_of_last_token(_PROBE_START[:1])
            effect_in_long_input = self._effect_of_last_token(_PROBE_START)

        # Changing the last token moves the last state about as much in a long input as in a short one.
        # It moves a mean of 128 states about 1/64 as much as a mean of two, and the first state not at all.
        if effect_in_short_input == 0:
            return "CLS"
        return "LAST" if effect_in_long_input > effect_in_short_input / 8 else "MEAN"

    def _effect_of_last_token(self, start: Sequence[int]) -> float:
        """Return how far the pooled vector moves when the one token after `start` is changed."""
        first_vector, second_vector = [self._probe([*start, end]) for end in _PROBE_ENDS]
        return float(np.linalg.norm(first_vector - second_vector))

    def _probe(self, tokens: Sequence[int]) -> np.ndarray:
        (item,) = self._post_pooling({"input": list(tokens)})["data"]
        states = np.asarray(item["data"], np.float64)
        if states.shape[-1] != self._config.width or not np.isfinite(states).all():
            raise ValueError(f"states of shape {states.shape} are not {self._config.width} finite numbers wide")
        return states

    def _find_model_card(self, cards: list[dict[str, Any]]) -> dict[str, Any]:
        config = self._config
        for card in cards:
            if _describes_model(card, config):
                return card
        served = ", ".join(str(_loaded_from(card)) for card in cards) or "no model"
        raise self.error(f"serves {served}, but labeller.model is {config.model} at {config.revision}")

    def _post_pooling(self, body: dict[str, Any]) -> Any:
        return self._post("/pooling", {**body, "add_special_tokens": False, "use_activation": False})

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        try:
            return self.client.post(route, {"model": self._served_name, **body})
        except RequestRefused as refusal:
            if refusal.status != 404:
                raise
            runner = "pooling" if route == "/pooling" else "generate"
            raise self.error(f"has no {route} for {self._served_name}. Start it with `--runner {runner}`") from None

    @contextmanager
    def _explaining_bad_reply(self, route: str) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise CraftlineError(
                f"{self.client.url}{route} sent a short or malformed reply ({one_line(error)}). "
                f"Check that {self._field} is a `vllm serve`, and its log.",
                field=self._field,
            ) from error


def _loaded_from(card: dict[str, Any]) -> Any:
    """Return the hub name or folder that a server loaded. A card's `id` is only the name that it is served under."""
    return card.get("root") or card["id"]


def _describes_model(card: dict[str, Any], config: LabellerConfig) -> bool:
    """Say whether a card is of the wanted model. A copy in a folder is taken on trust, if it has the same name."""
    source = _loaded_from(card)
    snapshot = _SNAPSHOT_FOLDER.search(source)
    if snapshot and not is_folder(config.model) and snapshot["commit"] != config.revision:
        return False
    if source.rstrip("/") == config.model.rstrip("/"):
        return True
    return card["id"] == config.model and is_folder(source)


def _chat_body(prompt: Prompt) -> dict[str, Any]:
    """Put a prompt as a conversation, the only way to send an image. The server then applies the chat template."""
    return {"messages": user_messages(prompt.text, prompt.image), "add_generation_prompt": True}


def _cheapest_pooling_type(config: LabellerConfig) -> str:
    """Return the pooling that gives this label with the least traffic. ALL suits any, but sends every token's state."""
    if config.pooling == "last":
        return "LAST"
    return "ALL" if config.pool_over == "generated" else "MEAN"
