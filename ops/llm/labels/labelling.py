"""A `Labelling` turns prompts into checked vectors, through the cache, for datasets, evaluation and the server.

A *labeller* is a model with its settings, and its *back end* is the software that runs it. A prompt's *label* is the
model's hidden state after reading it, and a *generation* is text that the model writes first, if it is asked to.
*Canaries* are a few prompts that are kept with their results, and asked again to notice that a model has changed.
"""

import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ops.execution.settings import ExecutionSettings
from ops.llm.labels.backends import UsersBackend, start_backend
from ops.llm.labels.canaries import CANARY_COUNT, Canaries
from ops.llm.labels.settings import LEXICAL_BACKEND, NO_WRITER, LabellerSpec
from ops.llm.labels.writer import Writer
from ops.llm.text.settings import PLAY_TEMPLATE_FIELD
from ops.llm.text.template import Template, load_template
from ops.randomness import evenly_spaced
from resources import plugins
from resources.errors import BadInput, CraftlineError
from resources.files import sha256_of_json
from resources.models.labeller import Generation, Generator, Labeller, Prompt
from resources.store.label_cache import NO_CACHE, LabelCache

# These are hashed into the keys of users' label caches. Changing one would lose all that is cached under it.
_LABELS_NAMESPACE = "_compute_labels"
_GENERATIONS_NAMESPACE = "_compute_generations"

# These settings decide which prompts there are, not what a prompt's label is. Cache keys hold these values for them.
_PROMPT_ONLY_SETTINGS = {
    "template": "",
    "every": 1,
    "history": 0,
    "future": 0,
    "captions": None,
    "play_template": None,
    "writer": NO_WRITER,
    "extract": None,
}


class Label(NamedTuple):
    """A `Label` is what the model gave for one prompt."""

    vectors: np.ndarray  # (saved layers, width) float32; no rows where only the generation was asked for
    generation: Generation | None


Compute = Callable[[list[Prompt]], list[Label]]
"""It asks the back end about a batch of prompts, past the cache."""


def with_generations(prompts: Sequence[Prompt], labels: Sequence[Label]) -> list[Prompt]:
    """Return copies of the prompts, each with the generation of its label."""
    return [replace(prompt, generation=label.generation) for prompt, label in zip(prompts, labels, strict=True)]


def canaries_of(prompts: Sequence[Prompt], labels: Sequence[Label]) -> Canaries:
    """Pair prompts with the labels that they got, so that a labeller can be tested on them later."""
    return Canaries(with_generations(prompts, labels), np.stack([label.vectors for label in labels]))


@dataclass(frozen=True)
class Labelling:
    """A `Labelling` is a started labeller: its settings, its template, its back end, and the cache in front of that."""

    spec: LabellerSpec
    template: Template  # for a policy in play
    training_template: Template  # for stored steps; the same object, unless `play_template` is set
    backend: Labeller
    cache: LabelCache
    writer: Writer | None = None
    # The next two are by `_cache_identity`, since labels and generations each have their own.
    _cache_versions: dict[str, str] = field(default_factory=dict, init=False)
    _largest_checked_batch: dict[str, int] = field(default_factory=dict, init=False)

    def without_cache(self) -> Self:
        """Return a copy that shares the back end, and neither reads nor writes the cache."""
        return replace(self, cache=NO_CACHE)

    def try_out(self, *, only_generating: bool = False) -> None:
        """Send one prompt, since some back ends load on first use, and one that can't label is not ready."""
        if self.spec.backend == "http":  # that one has already asked its server
            return

        frame = np.full((64, 64, 3), 99, np.uint8) if self.spec.reads_images else None
        prompts = [Prompt("A first prompt.", frame)]
        if only_generating:
            self.without_cache().generate(prompts)
        else:
            self.without_cache().label(prompts)

    def texts_to_read(self, prompts: Sequence[str]) -> list[str]:
        """Return what the labeller reads for each prompt: any writer's text, or else the prompt itself."""
        if self.writer is None:
            return list(prompts)
        return [writing.text for writing in self.writer.write(prompts)]

    def vectors(self, prompts: Sequence[Prompt]) -> np.ndarray:
        """Label prompts, and return the first saved layer's vectors, as (prompts, width) float32."""
        return np.stack([label.vectors[0] for label in self.label(prompts)])

    def label(self, prompts: Sequence[Prompt]) -> list[Label]:
        """Return each prompt's label. The model first generates for any that should have a generation and don't."""
        if self.spec.generates_separately:
            prompts = self._fill_in_generations(prompts)
        identity = _cache_identity(_LABELS_NAMESPACE, self.spec)
        return self._through_cache(prompts, identity, self._compute_labels)

    def generate(self, prompts: Sequence[Prompt]) -> list[Label]:
        """Return what the model writes for each prompt, as labels that have no vectors."""
        identity = _cache_identity(_GENERATIONS_NAMESPACE, self.spec.for_generating())
        return self._through_cache(prompts, identity, self._compute_generations)

    def uncached_vectors(self, prompts: Sequence[Prompt]) -> np.ndarray:
        """Label canaries one at a time and past the cache, and return (prompts, saved layers, width) float32."""
        return np.stack([self._ask_alone(prompt, self._compute_labels).vectors for prompt in prompts])

    def has_changed(self, canaries: Canaries, rounding: str | None = None) -> bool:
        """Return whether the labeller now steadily gives the canaries other results.

        One that differs from itself too, as a server does that samples without a seed, doesn't count as changed.
        `rounding` is the dtype whose rounding to allow for, if it is not the labeller's.
        """
        dtype = rounding or self.spec.dtype
        repeated = self._repeat(canaries)
        if canaries.agrees_with(repeated, dtype):
            return False
        return repeated.agrees_with(self._repeat(canaries), dtype)

    def _repeat(self, canaries: Canaries) -> Canaries:
        """Compute the canaries' vectors again, or their generations if they have no vectors."""
        if canaries.vectors.size:
            return Canaries(canaries.prompts, self.uncached_vectors(canaries.prompts))

        prompts = [replace(prompt, generation=None) for prompt in canaries.prompts]
        return self._make_canaries(prompts, self._compute_generations)

    def _make_canaries(self, prompts: Sequence[Prompt], compute: Compute) -> Canaries:
        return canaries_of(prompts, [self._ask_alone(prompt, compute) for prompt in prompts])

    def _ask_alone(self, prompt: Prompt, compute: Compute) -> Label:
        """Compute one prompt in a batch of its own, since a batch's size changes its rounding."""
        return compute([prompt])[0]

    def _fill_in_generations(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        positions = [position for position, prompt in enumerate(prompts) if prompt.generation is None]
        labels = self.generate([prompts[position] for position in positions])

        filled = list(prompts)
        for position, label in zip(positions, labels, strict=True):
            filled[position] = replace(prompts[position], generation=label.generation)
        return filled

    def _through_cache(self, prompts: Sequence[Prompt], identity: str, compute: Compute) -> list[Label]:
        """Return each prompt's label, computing and caching in one batch the distinct ones that are not cached."""
        version = self._cache_version(identity, prompts, compute)
        keys = [_cache_key(identity, version, prompt) for prompt in prompts]
        distinct_prompts = dict(zip(keys, prompts, strict=True))

        labels: dict[str, Label] = {}
        missing: dict[str, Prompt] = {}
        for key, prompt in distinct_prompts.items():
            cached = self.cache.get(key)
            if cached:
                labels[key] = _decode_label(cached, self.spec.width)
            else:
                missing[key] = prompt

        if missing:
            batch = list(missing.values())
            computed = compute(batch)
            if self.spec.has_user_backend and len(batch) > self._largest_checked_batch.get(identity, 1):
                self._require_same_alone(batch, computed)
                self._largest_checked_batch[identity] = len(batch)
            for key, label in zip(missing, computed, strict=True):
                labels[key] = label
                self.cache.put(key, _encode_label(label))
        return [labels[key] for key in keys]

    def _cache_version(self, identity: str, prompts: Sequence[Prompt], compute: Compute) -> str:
        """Return the random version that is part of every cache key, and so retires a changed labeller's entries.

        The cache keeps the version under `identity`, with canaries. A labeller that fails those starts a new version,
        whose canaries are the first of `prompts`.
        """
        if identity in self._cache_versions:
            return self._cache_versions[identity]
        if not prompts or not self.cache.is_on:
            return ""

        entry = self.cache.get(identity)
        if entry:
            version, _, stored_canaries = entry.partition(b"\n")
            if not self.has_changed(Canaries.from_bytes(stored_canaries)):
                return self._cache_versions.setdefault(identity, version.decode())

        canaries = self._make_canaries(prompts[:CANARY_COUNT], compute)
        if not entry and self.cache.get(identity):  # a worker that started at the same time was first
            return self._cache_version(identity, prompts, compute)

        new_version = uuid.uuid4().hex
        self.cache.put(identity, new_version.encode() + b"\n" + canaries.to_bytes())
        return self._cache_versions.setdefault(identity, new_version)

    def _require_same_alone(self, batch: Sequence[Prompt], labels: Sequence[Label]) -> None:
        """Refuse a back end that answers in another order, or lets a batch's prompts affect each other."""
        rows = evenly_spaced(len(batch), CANARY_COUNT)
        sample = canaries_of([batch[row] for row in rows], [labels[row] for row in rows])
        if self.has_changed(sample, rounding="bfloat16"):  # the coarsest rounding, since a batch's size changes it
            raise CraftlineError(
                f"The labeller gives a prompt one answer in a batch of {len(batch)}, and another alone. Nothing of "
                "that batch was stored. The back end must answer in the order asked, and must not normalise over "
                "the batch or pool over padding.",
                field="labeller.backend",
            )

    def _compute_generations(self, prompts: list[Prompt]) -> list[Label]:
        """Ask the back end to generate for a batch, and check its answer."""
        assert isinstance(self.backend, Generator)
        generations = self.backend.generate(prompts)
        _require_one_for_each(generations, prompts)
        if not all(generation.text or generation.tokens for generation in generations):
            raise CraftlineError(
                "The labeller gave a generation with neither text nor tokens, which marks a failure. Nothing of that "
                "batch was stored. For a reply that is really empty, give the model's end token.",
                field="labeller.backend",
            )
        return [Label(np.empty((0, self.spec.width), np.float32), generation) for generation in generations]

    def _compute_labels(self, prompts: list[Prompt]) -> list[Label]:
        """Ask the back end to label a batch, and check its answer."""
        answer = self.backend.label(prompts)

        vectors_by_layer = [answer.vectors]
        for layer in self.spec.saved_layers[1:]:
            if layer not in answer.extra_layers:
                raise CraftlineError(
                    f"The labeller gave no layer {layer}. Have it fill Labels.extra_layers, or remove labeller.layers.",
                    field="labeller.layers",
                )
            vectors_by_layer.append(answer.extra_layers[layer])
        checked = [_checked_vectors(vectors, len(prompts), self.spec.width) for vectors in vectors_by_layer]
        vectors_by_prompt = np.stack(checked, axis=1)

        generations: Sequence[Generation | None] = answer.generations or [prompt.generation for prompt in prompts]
        _require_one_for_each(generations, prompts)
        return [Label(vectors, generation) for vectors, generation in zip(vectors_by_prompt, generations, strict=True)]


def _require_one_for_each(generations: Sequence[Generation | None], prompts: Sequence[Prompt]) -> None:
    if len(generations) != len(prompts):
        raise CraftlineError(
            f"The labeller gave {len(generations)} generations for {len(prompts)} prompts. None was stored.",
            field="labeller.backend",
        )


def _checked_vectors(answer: np.ndarray, prompt_count: int, width: int) -> np.ndarray:
    """Return one layer of a back end's answer as (prompt_count, width) float32, or refuse it."""
    with np.errstate(over="ignore"):
        vectors = np.asarray(answer, np.float32)

    if vectors.shape != (prompt_count, width):
        problem = f"shape {vectors.shape} for {prompt_count} prompts, where labeller.width is {width}"
        check = "rows_line_up"
    elif not np.isfinite(vectors).all():
        problem = "a NaN, or a value too large for float32"
        check = "values_are_finite"
    elif not vectors.any(axis=1).all():
        problem = "a label of all zeros, which marks a failure"
        check = "no_label_is_zero"
    else:
        return vectors
    error = CraftlineError(
        f"The labeller gave {problem}. Nothing of that batch was stored. Check the model and the back end.",
        field="labeller.backend",
    )
    error.check = check
    raise error


def _cache_identity(namespace: str, spec: LabellerSpec) -> str:
    """Return the digest of what is computed and by which labeller, whatever its prompts."""
    return sha256_of_json([namespace, spec.model_copy(update=_PROMPT_ONLY_SETTINGS).identity()])


def _cache_key(identity: str, version: str, prompt: Prompt) -> str:
    generated = None
    if prompt.generation:
        generated = prompt.generation.tokens or prompt.generation.text
    return sha256_of_json([identity, version, prompt.key, generated])


def _encode_label(label: Label) -> bytes:
    """Encode a label for the cache, as a line of JSON for its generation and then its vectors."""
    json_line = json.dumps(generation_to_json(label.generation)).encode()
    return json_line + b"\n" + label.vectors.astype("<f4").tobytes()


def _decode_label(encoded: bytes, width: int) -> Label:
    json_line, _, numbers = encoded.partition(b"\n")
    vectors = np.frombuffer(numbers, "<f4").reshape(-1, width)
    return Label(vectors, generation_from_json(json.loads(json_line)))


def generation_to_json(generation: Generation | None) -> list[Any] | None:
    """Return a generation as `[text, tokens]`, which is how the cache and a job's checkpoints hold it."""
    if generation is None:
        return None
    return [generation.text, generation.tokens]


def generation_from_json(stored: list[Any] | None) -> Generation | None:
    """Return the generation that `generation_to_json` stored."""
    if stored is None:
        return None
    text, tokens = stored
    return Generation(text, tuple(tokens))


def load_labelling(
    spec: LabellerSpec,
    locations: plugins.Locations,
    execution: ExecutionSettings,
    cache: LabelCache = NO_CACHE,
    replies: Path | None = None,
) -> Labelling:
    """Load a labeller's templates and start its back end, refusing one that can't do what the settings ask.

    Any writer keeps its replies in the folder `replies`, or without one in memory.
    """
    training_template = load_template(spec.template, locations)
    template = training_template
    if spec.play_template:
        template = load_template(spec.play_template, locations, PLAY_TEMPLATE_FIELD)

    writer = None
    fixed_prefix = template.fixed_prefix
    if spec.has_writer:
        writer = Writer(spec.writer, spec.extract, locations, execution, replies, fixed_prefix)
        fixed_prefix = ""  # replies share none

    backend = start_backend(spec, fixed_prefix, locations, execution)
    if spec.generates_separately and not isinstance(backend, Generator):
        raise BadInput(
            f"labeller.generate_tokens is set, but {spec.backend} has no generate method. Add one, or set it to 0.",
            field="labeller.generate_tokens",
        )

    if spec.has_user_backend:
        backend = UsersBackend(backend, locations[spec.backend])
    if spec.backend == "http":
        _require_same_server(spec, getattr(backend, "identity", None), execution.server_url)
    if spec.backend == LEXICAL_BACKEND:
        cache = NO_CACHE  # its labels are cheap, and would evict costly ones
    return Labelling(spec, template, training_template, backend, cache, writer)


def _require_same_server(spec: LabellerSpec, served: dict[str, object] | None, url: str | None) -> None:
    """Refuse a label server whose labeller, `served`, is not `spec`. An older server doesn't state its labeller."""
    if served is None:
        if spec.inputs == "both" or spec.history:
            key = "labeller.history" if spec.history else "labeller.inputs"
            raise BadInput(
                f"{url} takes one frame or one observation, so it can't follow {key}. Use `craftline serve`.", field=key
            )
        if not spec.reads_present_prompts or spec.play_template:
            problem = f"{url} writes its own prompts, so it can't read a writer's text, hindsight or a play_template"
            raise BadInput(f"{problem}. Use `craftline serve`.", field="labeller.backend")
        return

    served_spec = LabellerSpec.model_validate(served | {"every": spec.every})  # the client decides how often to ask
    changes = spec.without("play_template").differences(served_spec.without("play_template"))
    if changes:
        raise BadInput(
            f"{url} serves another labeller than this one: {'; '.join(changes.values())}. "
            "Start the server with the same labeller settings.",
            field=next(iter(changes)),
        )
