"""The frozen encoder embeds texts and frames. Each distinct one is embedded once, for all arms and seeds in a home.

The encoder is a CLIP or SigLIP model. An *arm* is one agent of the CLIP study. Some are trained to match the
embeddings, and `frozen_clip` sees them in place of frames. The *home* is Craftline's working folder, with the cache.
"""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ops.envs.vector import VectorEnv, VectorEnvWrapper, VectorStep
from ops.execution.settings import ExecutionSettings
from ops.job import Job
from ops.studies.clip.settings import ClipRecipe, EncoderSettings
from resources.files import sha256_of_json
from resources.plugins import Locations
from resources.store.label_cache import NO_CACHE, LabelCache

if TYPE_CHECKING:
    from resources.models.dual_encoder import DualEncoder

_MAX_KEPT_IN_MEMORY = 50_000  # embeddings

TextOrFrame = str | np.ndarray
"""The encoder takes a description, or an (H, W, 3) uint8 frame."""


def content_hash(content: TextOrFrame) -> str:
    """Return the SHA-256 of a text or a frame, in hexadecimal."""
    if isinstance(content, str):
        return hashlib.sha256(content.encode()).hexdigest()
    return hashlib.sha256(b"\xff" + content.tobytes()).hexdigest()  # no UTF-8 text starts with that byte


class Embedder:
    """An `Embedder` looks for an embedding in its memory, then in the home's cache, and only then runs the encoder."""

    def __init__(
        self,
        settings: EncoderSettings,
        locations: Locations,
        execution: ExecutionSettings,
        cache: LabelCache = NO_CACHE,
    ) -> None:
        self._model = locations.get(settings.model, settings.model)
        self._revision = settings.revision
        self._device = execution.device
        self._identity = settings.identity()
        self._batch_size = execution.label_batch_size
        self._cache = cache
        self._in_memory: dict[str, np.ndarray] = {}  # by the content's hash
        self._encoder: DualEncoder | None = None

    @classmethod
    def for_job(cls, job: Job[Any], settings: EncoderSettings) -> Self:
        """Return an embedder that uses the cache of the job's home."""
        return cls(settings, job.locations, job.execution, job.label_cache)

    def load_encoder(self) -> "DualEncoder":
        """Return the encoder. It is loaded when it is first asked for, and leaves the device with this embedder."""
        if self._encoder is None:
            from resources.models.dual_encoder import DualEncoder  # torch is not loaded where every embedding is cached

            self._encoder = DualEncoder(self._model, self._revision, self._device, "clip.encoder.model")
        return self._encoder

    def embed(self, contents: Sequence[TextOrFrame]) -> np.ndarray:
        """Return (N, width) embeddings of length 1. `contents` must be all texts, or all frames."""
        if len(self._in_memory) > _MAX_KEPT_IN_MEMORY:
            self._in_memory.clear()

        hashes = [content_hash(content) for content in contents]
        content_by_hash = dict(zip(hashes, contents, strict=True))
        missing = []
        for digest, content in content_by_hash.items():
            if digest in self._in_memory:
                continue
            cached = self._cache.get(self._cache_key(digest, content))
            if cached:
                self._in_memory[digest] = np.frombuffer(cached, np.float32)
            else:
                missing.append(digest)

        for start in range(0, len(missing), self._batch_size):
            batch_hashes = missing[start : start + self._batch_size]
            self._run_encoder(batch_hashes, [content_by_hash[digest] for digest in batch_hashes])
        return np.stack([self._in_memory[digest] for digest in hashes])

    def features(self, observations: np.ndarray) -> np.ndarray:
        """Turn (N, H, W, 3 * stack) frames into the (N, width * stack) observations of the arm `frozen_clip`.

        The embeddings of a stack's frames are set side by side, and scaled so that their values are near ±1.
        """
        stack = observations.shape[-1] // 3
        frames = [frame for observation in observations for frame in np.split(observation, stack, axis=-1)]
        embeddings = self.embed(frames)
        scale = np.float32(embeddings.shape[1] ** 0.5)
        return (embeddings * scale).reshape(len(observations), -1)

    def _run_encoder(self, hashes: Sequence[str], batch: Sequence[Any]) -> None:
        """Embed one batch of texts or of frames, and keep the results in memory and in the cache."""
        encoder = self.load_encoder()
        embeddings = encoder.embed_texts(batch) if isinstance(batch[0], str) else encoder.embed_images(batch)
        for digest, content, embedding in zip(hashes, batch, embeddings, strict=True):
            self._in_memory[digest] = embedding
            self._cache.put(self._cache_key(digest, content), embedding.tobytes())

    def _cache_key(self, digest: str, content: TextOrFrame) -> str:
        # Under "embedding", an older cache may hold texts that were cut to fit.
        namespace = "whole text" if isinstance(content, str) else "embedding"
        return sha256_of_json([namespace, self._identity, digest])


def observation_embedder(job: Job[Any], policy_recipe: ClipRecipe) -> Embedder | None:
    """Return the embedder that the arm `frozen_clip` sees through, or None for an arm that is shown frames."""
    if policy_recipe.encoder and policy_recipe.arm == "frozen_clip":
        return Embedder.for_job(job, policy_recipe.encoder)
    return None


class EmbeddedEnv(VectorEnvWrapper):
    """An `EmbeddedEnv` shows the agent the encoder's embeddings in place of frames."""

    def __init__(self, envs: VectorEnv, embedder: Embedder) -> None:
        super().__init__(envs)
        self._embedder = embedder

    def reset(self, slots: np.ndarray) -> np.ndarray:
        """Start new episodes, and return the embeddings of their first frames."""
        return self._embedder.features(self._envs.reset(slots))

    def step(self, actions: np.ndarray, slots: np.ndarray) -> VectorStep:
        """Take a step, and embed the frames that it leads to."""
        stepped = self._envs.step(actions, slots)
        return stepped._replace(observations=self._embedder.features(stepped.observations))
