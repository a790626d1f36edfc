"""The frozen encoder's embeddings. Each distinct text or frame is embedded once, for all arms and seeds in a home."""

import functools
import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ops.envs.vector import Stepped, VectorEnv, VectorEnvWrapper
from ops.execution.settings import ExecutionSettings
from ops.job import Job
from ops.studies.clip.settings import ClipRecipe, EncoderSettings
from resources.files import sha256_of_json
from resources.plugins import Locations
from resources.store.label_cache import NO_CACHE, LabelCache

if TYPE_CHECKING:
    from resources.models.dual_encoder import DualEncoder

FIELD = "clip.encoder.model"
KEPT_IN_MEMORY = 50_000

Item = str | np.ndarray


def key_of(item: Item) -> str:
    return hashlib.sha256(item.encode() if isinstance(item, str) else b"\xff" + item.tobytes()).hexdigest()


class Embedder:
    def __init__(
        self,
        settings: EncoderSettings,
        locations: Locations,
        execution: ExecutionSettings,
        cache: LabelCache = NO_CACHE,
    ) -> None:
        self._source = (locations.get(settings.model, settings.model), settings.revision, execution.device)
        self._identity = settings.identity()
        self._batch_size = execution.label_batch_size
        self._cache = cache
        self._known: dict[str, np.ndarray] = {}

    @classmethod
    def for_job(cls, job: Job[Any], settings: EncoderSettings) -> Self:
        return cls(settings, job.locations, job.execution, job.label_cache)

    @property
    def encoder(self) -> "DualEncoder":
        return _load(*self._source)

    def embed(self, items: Sequence[Item]) -> np.ndarray:
        """All texts, or all (H, W, 3) uint8 frames."""
        if len(self._known) > KEPT_IN_MEMORY:
            self._known.clear()
        keys = list(map(key_of, items))
        missing: list[tuple[str, Any]] = []
        for key, item in dict(zip(keys, items, strict=True)).items():
            if key not in self._known and (stored := self._cache.get(self._cache_key(key, item))):
                self._known[key] = np.frombuffer(stored, np.float32)
            elif key not in self._known:
                missing.append((key, item))
        for start in range(0, len(missing), self._batch_size):
            own_keys, batch = zip(*missing[start : start + self._batch_size], strict=True)
            embed = self.encoder.embed_texts if isinstance(batch[0], str) else self.encoder.embed_images
            for key, item, vector in zip(own_keys, batch, embed(batch), strict=True):
                self._known[key] = vector
                self._cache.put(self._cache_key(key, item), vector.tobytes())
        return np.stack([self._known[key] for key in keys])

    def features(self, observations: np.ndarray) -> np.ndarray:
        """For the arm `frozen_clip`: each stacked frame's embedding, side by side, with values near ±1."""
        frames = [frame for stacked in observations for frame in np.split(stacked, stacked.shape[-1] // 3, axis=-1)]
        vectors = self.embed(frames)
        return (vectors * np.float32(vectors.shape[1] ** 0.5)).reshape(len(observations), -1)

    def _cache_key(self, key: str, item: Item) -> str:
        # Under "embedding", a cache may hold texts that were cut to fit.
        return sha256_of_json(["whole text" if isinstance(item, str) else "embedding", self._identity, key])


@functools.lru_cache(maxsize=1)
def _load(model: str, revision: str | None, device: str) -> "DualEncoder":
    from resources.models.dual_encoder import DualEncoder  # torch is not loaded where every embedding is known

    return DualEncoder(model, revision, device, FIELD)


def frozen_encoder_of(job: Job[Any], agent: ClipRecipe) -> Embedder | None:
    """What the agent sees through, if it is not shown frames."""
    return Embedder.for_job(job, agent.encoder) if agent.encoder and agent.arm == "frozen_clip" else None


class EmbeddedEnv(VectorEnvWrapper):
    """Observations are the encoder's view of the frames."""

    def __init__(self, envs: VectorEnv, embedder: Embedder) -> None:
        super().__init__(envs)
        self._embedder = embedder

    def reset(self, slots: np.ndarray) -> np.ndarray:
        return self._embedder.features(self._envs.reset(slots))

    def step(self, actions: np.ndarray, slots: np.ndarray) -> Stepped:
        stepped = self._envs.step(actions, slots)
        return stepped._replace(observations=self._embedder.features(stepped.observations))
