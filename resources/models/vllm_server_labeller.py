"""Labels from a stock `vllm serve` that pools, and generations from a second one."""

import json
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from resources.errors import BadInput
from resources.models.labeller import Generation, LabellerConfig, Labels, Prompt
from resources.models.vllm_requests import Request, VllmRequests
from resources.models.vllm_server import VllmServer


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
