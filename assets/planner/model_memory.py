"""These functions estimate the GPU memory of each language or vision model that an experiment loads.

A model that is behind a server takes none here. A prompt is a *fixed prefix* and then a *scene*. Their lengths are
allowances and not counts, since counting would take the model's tokenizer and a game.
"""

from typing import NamedTuple

from assets.settings import Experiment
from ops.execution.settings import ExecutionSettings
from ops.llm.chat.settings import ChatSettings
from ops.studies.clip.settings import ClipSettings
from ops.studies.preferences.settings import PreferenceSettings
from ops.studies.skills.settings import SkillsSettings
from resources.models.shapes import ModelShape, shape_of

_LOCAL_BACKENDS = ("transformers", "vllm")
_BYTES_PER_VALUE = {"float32": 4, "bfloat16": 2}

_PREFIX_TOKENS = 3072  # enough for a long manual of the game
_SCENE_TOKENS = 1024  # the full game's whole map, or a frame
_TOKENS_PER_NEARBY_STEP = 64  # for each step of a player's history, or of a writer's future
_ENCODER_TOKENS = 256  # CLIP's and SigLIP's patches of a frame, or their longest text

_VLLM_TOKENS_PER_PASS = 16_384  # on a large GPU
_VLLM_ENGINE_BYTES = 2_000_000_000  # its CUDA context, graphs and sampler


class ModelUse(NamedTuple):
    """A `ModelUse` says how a stage runs one model."""

    model: str
    revision: str | None
    backend: str
    dtype: str
    prompts: int  # at once
    prefix_tokens: int  # which a text model reads once for all prompts
    scene_tokens: int
    generated_tokens: int = 0
    engines: int = 1  # in vLLM, one generates and another pools

    @property
    def is_in_vllm(self) -> bool:
        """vLLM takes a share of the GPU, whatever it needs."""
        return self.backend == "vllm"

    def gpu_bytes(self, execution: ExecutionSettings) -> int | None:
        """Return the memory that this takes on each GPU, or in vLLM the least. It is None if the shape is unknown."""
        shape = shape_of(self.model, self.revision)
        if shape is None:
            return None
        value_bytes = _BYTES_PER_VALUE[self.dtype]
        if not self.is_in_vllm:
            return value_bytes * (shape.parameters + self._values_in_a_batch(shape))

        # An engine runs as many prompts at once as it has room for, so it needs room for one.
        values = shape.parameters + self._all_tokens * _cached_per_token(shape)
        values += _VLLM_TOKENS_PER_PASS * _activations_per_token(shape)
        return self.engines * (value_bytes * values // execution.tensor_parallel + _VLLM_ENGINE_BYTES)

    @property
    def _all_tokens(self) -> int:
        return self.prefix_tokens + self.scene_tokens + self.generated_tokens

    def _values_in_a_batch(self, shape: ModelShape) -> int:
        """Return the activations of one layer, and the keys and values that are held beside them."""
        read_tokens = self.scene_tokens if not shape.vision_parameters else self.prefix_tokens + self.scene_tokens
        activations = self.prompts * read_tokens * _activations_per_token(shape)
        # A GPU's attention gets a copy of the keys and the values for each head.
        one_layers_keys = self.prompts * self._all_tokens * 2 * (shape.key_width + shape.query_width)
        cached_tokens = self.prompts * self._all_tokens if self.generated_tokens else self.prefix_tokens
        return activations + one_layers_keys + cached_tokens * _cached_per_token(shape)


def _activations_per_token(shape: ModelShape) -> int:
    return 3 * shape.feed_forward + 4 * shape.width


def _cached_per_token(shape: ModelShape) -> int:
    return 2 * shape.layers * shape.key_width


def labeller_use(experiment: Experiment, worlds: int | None = None) -> list[ModelUse]:
    """Return the labeller, if it runs here. With `worlds`, it labels those as they are played."""
    labeller = experiment.labeller
    if labeller.backend not in _LOCAL_BACKENDS:
        return []

    prefix_tokens = _PREFIX_TOKENS
    scene_tokens = _SCENE_TOKENS * (1 + labeller.history)
    if labeller.has_writer:  # it then reads only the reply
        prefix_tokens = 0
        scene_tokens = labeller.writer.max_tokens
    use = ModelUse(
        labeller.model,
        labeller.revision,
        labeller.backend,
        labeller.dtype,
        prompts=_batch_size(experiment, worlds),
        prefix_tokens=prefix_tokens,
        scene_tokens=scene_tokens,
        generated_tokens=labeller.generate_tokens,
        engines=2 if labeller.generate_tokens else 1,
    )
    return [use]


def label_writer_use(experiment: Experiment, worlds: int | None = None) -> list[ModelUse]:
    """Return the chat model whose replies the labeller reads, if there is one and it runs here."""
    labeller = experiment.labeller
    if not labeller.has_writer:
        return []
    scene_tokens = _SCENE_TOKENS * (1 + labeller.history) + _TOKENS_PER_NEARBY_STEP * labeller.future
    return _chat_use(labeller.writer, _batch_size(experiment, worlds), scene_tokens, labeller.writer.max_tokens)


def player_use(experiment: Experiment, worlds: int) -> list[ModelUse]:
    """Return the language model that chooses actions in so many worlds, if it runs here."""
    player = experiment.player
    scene_tokens = _SCENE_TOKENS + _TOKENS_PER_NEARBY_STEP * player.history
    return _chat_use(player, _batch_size(experiment, worlds), scene_tokens, player.reasoning_tokens + 1)


def skill_writer_use(experiment: Experiment) -> list[ModelUse]:
    """Return the model that writes skills, if any are written and it runs here. It is asked one thing at a time."""
    skills = experiment.section(SkillsSettings)
    if not skills.proposals:
        return []
    return _chat_use(skills.writer, 1, _PREFIX_TOKENS, skills.writer.max_tokens)


def judge_use(experiment: Experiment) -> list[ModelUse]:
    """Return the model that compares clips, if it is the teacher and runs here."""
    preferences = experiment.section(PreferenceSettings)
    if preferences.teacher != "model":
        return []
    uses = _chat_use(preferences.model, _batch_size(experiment), _SCENE_TOKENS, generated_tokens=1)
    return [use._replace(prefix_tokens=0) for use in uses]  # its question has no manual


def clip_encoder_use(experiment: Experiment) -> list[ModelUse]:
    """Return the CLIP study's frozen encoder."""
    encoder = experiment.section(ClipSettings).encoder
    return [
        ModelUse(
            encoder.model, encoder.revision, "transformers", "float32", _batch_size(experiment), 0, _ENCODER_TOKENS
        )
    ]


def _chat_use(chat: ChatSettings, prompts: int, scene_tokens: int, generated_tokens: int) -> list[ModelUse]:
    if chat.backend not in _LOCAL_BACKENDS:
        return []
    return [
        ModelUse(
            chat.model, chat.revision, chat.backend, chat.dtype, prompts, _PREFIX_TOKENS, scene_tokens, generated_tokens
        )
    ]


def _batch_size(experiment: Experiment, worlds: int | None = None) -> int:
    batch_size = experiment.execution.label_batch_size
    return min(batch_size, worlds or batch_size)
