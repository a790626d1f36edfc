"""The labeller's `openai` back end gets its vectors from any endpoint that speaks OpenAI's embeddings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from resources.errors import BadInput, CraftlineError
from resources.models import spending
from resources.models.json_client import OpenAiEndpoint
from resources.models.labeller import LabellerConfig, Labels, Prompt

_URL_FIELD = "execution.embeddings_url"
_KEY_VARIABLE = "CRAFTLINE_EMBEDDINGS_KEY"


class OpenAiEmbeddings:
    """`OpenAiEmbeddings` asks `execution.embeddings_url`, with the key in `CRAFTLINE_EMBEDDINGS_KEY`."""

    def __init__(self, config: LabellerConfig) -> None:
        if not config.connection.url:
            raise BadInput(f"labeller.backend is openai. Set {_URL_FIELD} to the endpoint.", field=_URL_FIELD)
        self._config = config
        self._endpoint = OpenAiEndpoint(
            config.connection.url, "/embeddings", config.connection, _URL_FIELD, _KEY_VARIABLE
        )

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        """Return the endpoint's vector for each prompt's text, asking in batches with several in flight."""
        spending.require_room()  # and not for each batch, since those before it would be paid for and lost
        texts = [prompt.text for prompt in prompts]
        size = self._config.batch_size
        batches = [texts[start : start + size] for start in range(0, len(texts), size)]
        return Labels(np.concatenate(self._endpoint.client.map(self._embed, batches)))

    def _embed(self, texts: list[str]) -> np.ndarray:
        response = self._endpoint.post({"model": self._config.model, "input": texts, "encoding_format": "float"})
        spending.charge(_tokens_used(response, texts))

        vectors = self._vectors_in(response, len(texts))
        if vectors.shape[1] != self._config.width:
            problem = (
                f"labeller.width is {self._config.width}, but {self._config.model} gives {vectors.shape[1]} values"
            )
            raise BadInput(f"{problem}. Set it to that.", field="labeller.width")
        return vectors

    def _vectors_in(self, response: Any, count: int) -> np.ndarray:
        """Return a response's (count, width) vectors. Each says which text it is for, and they may be in any order."""
        try:
            by_index = {entry["index"]: entry["embedding"] for entry in response["data"]}
            return np.array([by_index[index] for index in range(count)], np.float64).reshape(count, -1)
        except (LookupError, TypeError, ValueError):
            problem = f"{self._endpoint.address} did not give a vector for each of {count} texts. Check {_URL_FIELD}."
            raise CraftlineError(problem, field=_URL_FIELD) from None


def _tokens_used(response: Any, texts: Sequence[str]) -> int:
    try:
        return int(response["usage"]["total_tokens"])
    except (ValueError, LookupError, TypeError):  # the server won't say, so take the most that it can be
        return sum(len(text.encode(errors="replace")) for text in texts)
