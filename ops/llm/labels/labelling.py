"""From prompts to checked vectors, through the cache. Datasets, evaluation and the server all come through here."""

import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from ops.execution.settings import ExecutionSettings
from ops.llm.labels.backends import UsersBackend, start_backend
from ops.llm.labels.canaries import COUNT, Canaries
from ops.llm.labels.settings import LEXICAL_BACKEND, LabellerSpec
from ops.llm.text.template import Template, load_template
from ops.randomness import evenly_spaced
from resources import plugins
from resources.errors import BadInput, CraftlineError
from resources.files import sha256_of_json
from resources.models.labeller import Generation, Generator, Labeller, Prompt
from resources.store.label_cache import NO_CACHE, LabelCache


class Label(NamedTuple):
    vectors: np.ndarray  # (saved layers, width) float32; no rows where only the generation was asked for
    generation: Generation | None


Compute = Callable[[list[Prompt]], list[Label]]


def canaries_of(prompts: Sequence[Prompt], labels: Sequence[Label]) -> Canaries:
    written = [replace(prompt, generation=label.generation) for prompt, label in zip(prompts, labels, strict=True)]
    return Canaries(written, np.stack([label.vectors for label in labels]))


@dataclass(frozen=True)
class Labelling:
    spec: LabellerSpec
    template: Template
    backend: Labeller
    cache: LabelCache
    _cache_versions: dict[str, str] = field(default_factory=dict, init=False)
    _largest_checked_batch: dict[str, int] = field(default_factory=dict, init=False)  # by identity

    def without_cache(self) -> Self:
        return replace(self, cache=NO_CACHE)

    def try_out(self, *, only_generating: bool = False) -> None:
        """Some back ends load on first use, and one that can't label must not be called ready."""
        if self.spec.backend != "http":  # that one has already asked its server
            frame = np.full((64, 64, 3), 99, np.uint8) if self.spec.reads_images else None
            fresh = self.without_cache()
            (fresh.generate if only_generating else fresh.label)([Prompt("A first prompt.", frame)])

    def vectors(self, prompts: Sequence[Prompt]) -> np.ndarray:
        """(prompts, width), from the first saved layer."""
        return np.stack([label.vectors[0] for label in self.label(prompts)])

    def label(self, prompts: Sequence[Prompt]) -> list[Label]:
        """Generates first, for prompts that should have a generation and don't."""
        if self.spec.generates_apart:
            written = iter(self.generate([prompt for prompt in prompts if prompt.generation is None]))
            prompts = [p if p.generation else replace(p, generation=next(written).generation) for p in prompts]
        return self._through_cache(prompts, self.spec, self._compute_labels)

    def generate(self, prompts: Sequence[Prompt]) -> list[Label]:
        return self._through_cache(prompts, self.spec.for_generating(), self._compute_generations)

    def uncached_vectors(self, prompts: Sequence[Prompt]) -> np.ndarray:
        """(prompts, saved layers, width) for canaries: past the cache, and one at a time."""
        return np.stack([self._ask_alone(prompt, self._compute_labels).vectors for prompt in prompts])

    def has_changed(self, canaries: Canaries, rounding: str | None = None) -> bool:
        """Not if it differs from itself too, as a server does that samples without a seed."""
        dtype, now = rounding or self.spec.dtype, self._again(canaries)
        return not canaries.agrees_with(now, dtype) and now.agrees_with(self._again(canaries), dtype)

    def _again(self, canaries: Canaries) -> Canaries:
        if canaries.vectors.size:
            return Canaries(canaries.prompts, self.uncached_vectors(canaries.prompts))
        unwritten = [replace(prompt, generation=None) for prompt in canaries.prompts]
        return canaries_of(unwritten, [self._ask_alone(prompt, self._compute_generations) for prompt in unwritten])

    def _ask_alone(self, prompt: Prompt, compute: Compute) -> Label:
        return compute([prompt])[0]

    def _cache_version(self, identity: str, sample: Sequence[Prompt], compute: Compute) -> str:
        """Part of every key. The cache keeps canaries with it, and a labeller that fails them starts a new one."""
        if identity in self._cache_versions or not (sample and self.cache.is_on):
            return self._cache_versions.get(identity, "")
        stored = self.cache.get(identity)
        version, _, canaries = (stored or b"").partition(b"\n")
        if not stored or self.has_changed(Canaries.from_bytes(canaries)):
            sample = sample[:COUNT]
            fresh = canaries_of(sample, [self._ask_alone(prompt, compute) for prompt in sample])
            if not stored and self.cache.get(identity):  # a worker that started at the same time was first
                return self._cache_version(identity, sample, compute)
            version = uuid.uuid4().hex.encode()
            self.cache.put(identity, version + b"\n" + fresh.to_bytes())
        return self._cache_versions.setdefault(identity, version.decode())

    def _through_cache(self, prompts: Sequence[Prompt], spec: LabellerSpec, compute: Compute) -> list[Label]:
        # The template and the schedule decide which prompts there are, not what a prompt's label is.
        identity = sha256_of_json([compute.__name__, spec.model_copy(update=_PROMPT_ONLY).identity()])
        version = self._cache_version(identity, prompts, compute)
        keys = [
            sha256_of_json([identity, version, p.key, p.generation.tokens if p.generation else None]) for p in prompts
        ]
        distinct = dict(zip(keys, prompts, strict=True))
        known = {key: self._decode(value) for key in distinct if (value := self.cache.get(key))}
        if missing := [key for key in distinct if key not in known]:
            batch = [distinct[key] for key in missing]
            labels = compute(batch)
            if spec.is_users_own and len(batch) > self._largest_checked_batch.get(identity, 1):
                self._require_same_alone(batch, labels)
                self._largest_checked_batch[identity] = len(batch)
            for key, label in zip(missing, labels, strict=True):
                known[key] = label
                self.cache.put(key, _encode(label))
        return [known[key] for key in keys]

    def _require_same_alone(self, batch: Sequence[Prompt], labels: Sequence[Label]) -> None:
        """Refuse a back end that answers in another order, or lets a batch's prompts affect each other."""
        rows = evenly_spaced(len(batch), COUNT)
        sample = canaries_of([batch[row] for row in rows], [labels[row] for row in rows])
        if self.has_changed(sample, "bfloat16"):  # the coarsest rounding, since a batch's size changes it
            raise CraftlineError(
                f"The labeller gives a prompt one answer in a batch of {len(batch)}, and another alone. Nothing of "
                "that batch was stored. The back end must answer in the order asked, and must not normalise over "
                "the batch or pool over padding.",
                field="labeller.backend",
            )

    def _compute_generations(self, prompts: list[Prompt]) -> list[Label]:
        assert isinstance(self.backend, Generator)
        generations = self.backend.generate(prompts)
        if len(generations) != len(prompts) or not all(generation.tokens for generation in generations):
            raise CraftlineError(f"The labeller did not generate for all of {len(prompts)} prompts. None was stored.")
        return [Label(np.empty((0, self.spec.width), np.float32), generation) for generation in generations]

    def _compute_labels(self, prompts: list[Prompt]) -> list[Label]:
        labels = self.backend.label(prompts)
        layers = [labels.vectors]
        for layer in self.spec.saved_layers[1:]:
            if layer not in labels.extra_layers:
                raise CraftlineError(
                    f"The labeller gave no layer {layer}. Have it fill Labels.extra_layers, or remove labeller.layers.",
                    field="labeller.layers",
                )
            layers.append(labels.extra_layers[layer])
        vectors = np.stack([self._checked(layer, len(prompts)) for layer in layers], axis=1)
        generations: Sequence[Generation | None] = labels.generations or [prompt.generation for prompt in prompts]
        if len(generations) != len(prompts):
            raise CraftlineError(
                f"The labeller gave {len(generations)} generations for {len(prompts)} prompts. None was stored.",
                field="labeller.backend",
            )
        return [Label(*label) for label in zip(vectors, generations, strict=True)]

    def _checked(self, given: np.ndarray, count: int) -> np.ndarray:
        with np.errstate(over="ignore"):
            vectors = np.asarray(given, np.float32)
        if vectors.shape != (count, self.spec.width):
            problem = f"shape {vectors.shape} for {count} prompts, where labeller.width is {self.spec.width}"
        elif not np.isfinite(vectors).all():
            problem = "a NaN, or a value too large for float32"
        elif not vectors.any(axis=1).all():
            problem = "a label of all zeros, which marks a failure"
        else:
            return vectors
        raise CraftlineError(
            f"The labeller gave {problem}. Nothing of that batch was stored. Check the model and the back end.",
            field="labeller.backend",
        )

    def _decode(self, value: bytes) -> Label:
        header, _, numbers = value.partition(b"\n")
        written = json.loads(header)
        generation = Generation(written[0], tuple(written[1])) if written else None
        return Label(np.frombuffer(numbers, "<f4").reshape(-1, self.spec.width), generation)


_PROMPT_ONLY = {"template": "", "every": 1, "history": 0}


def _encode(label: Label) -> bytes:
    written = [label.generation.text, label.generation.tokens] if label.generation else None
    return json.dumps(written).encode() + b"\n" + label.vectors.astype("<f4").tobytes()


def load_labelling(
    spec: LabellerSpec, locations: plugins.Locations, execution: ExecutionSettings, cache: LabelCache = NO_CACHE
) -> Labelling:
    template = load_template(spec.template, locations)
    backend = start_backend(spec, template.fixed_prefix, locations, execution)
    if spec.generates_apart and not isinstance(backend, Generator):
        raise BadInput(
            f"labeller.generate_tokens is set, but {spec.backend} has no generate method. Add one, or set it to 0.",
            field="labeller.generate_tokens",
        )
    if spec.is_users_own:
        backend = UsersBackend(backend, locations[spec.backend])
    if spec.backend == "http":
        _require_same_server(spec, getattr(backend, "identity", None), execution.server_url)
    is_cheap = spec.backend == LEXICAL_BACKEND  # its labels would evict costly ones
    return Labelling(spec, template, backend, NO_CACHE if is_cheap else cache)


def _require_same_server(spec: LabellerSpec, served: dict[str, object] | None, url: str | None) -> None:
    if served is None:
        if spec.inputs == "both" or spec.history:
            key = "labeller.history" if spec.history else "labeller.inputs"
            raise BadInput(
                f"{url} takes one frame or one observation, so it can't follow {key}. Use `craftline serve`.", field=key
            )
    elif changes := spec.differences(LabellerSpec.model_validate(served | {"every": spec.every})):
        raise BadInput(
            f"{url} serves another labeller than this one: {'; '.join(changes.values())}. "
            "Start the server with the same labeller settings.",
            field=next(iter(changes)),
        )
