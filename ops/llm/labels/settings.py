"""The `labeller` settings describe the model that labels, as a user names it and as it is pinned.

The files in the artifacts that hold its labels are named here too.

A *label* is a model's hidden state after it reads a prompt about one step, and a *back end* is the software that runs
the model. To *pin* a name is to tie it to its content, as a branch is to a commit. A *recipe* holds the settings that
shape one *artifact*, the stored output of an asset, such as the labels of one *shard* of the dataset.
"""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ops.llm.chat.settings import ChatSettings
from ops.llm.text.settings import PLAY_TEMPLATE_FIELD, TEMPLATE_FIELD, PromptSettings
from ops.settings import AddedLater, AnyCase, Conflict, Count, NonNegative, Seed, Settings, Whole, changed_settings
from resources import plugins
from resources.store.artifact import Artifact

BUILT_IN_BACKENDS = {  # named as text, so that only the one in use is imported
    "transformers": "resources.models.transformers_labeller:load_labeller",
    "vllm": "resources.models.vllm_labeller:VllmLabeller",
    "vllm_server": "resources.models.vllm_server:VllmServerLabeller",
    "http": "resources.models.http_labeller:HttpLabeller",
    "openai": "resources.models.openai_embeddings:OpenAiEmbeddings",
}
EMBEDDINGS_BACKEND = "openai"
VLLM_BACKENDS = ("vllm", "vllm_server")
SERVED_BACKENDS = ("http", "vllm_server", EMBEDDINGS_BACKEND)
LEXICAL_BACKEND = "lexical"  # which makes a code from a prompt's words, with no model
LEAST_LEXICAL_WIDTH = 256  # a narrower code can't hold a prompt's words, and would be too easy to beat

GENERATIONS = "generations.parquet"  # what the model wrote for each prompt
WRITINGS = "writings.parquet"  # the writer's reply to each prompt, and the part that is read
STATS = "stats.safetensors"  # the labels' count, mean and spread
MASK = "present.zarr"  # which labels an imported shard has

_MODEL_KEYS = ("model", "revision", "layer", "pooling", "chat", "dtype")

WRITER_SECTION = "labeller.writer"

NEWER_KEYS = ("future", "captions", "play_template", "writer", "extract")
"""A checkpoint's card leaves these keys out at their defaults, so that the same weights keep the same digest."""


class WriterSettings(ChatSettings):
    """`WriterSettings` name a chat model that replies to each prompt, so that the labeller reads the reply."""

    model: str | None = Field(  # type: ignore[assignment]
        None, min_length=1, description="A chat model, as for `player.model`. Empty has the labeller read the prompts."
    )
    max_tokens: Count = Field(256, description="The most tokens in a reply.")
    seed: Seed = Field(0, description="With the prompt, it seeds sampling. Another one has every reply written again.")

    @model_validator(mode="after")
    def _require_a_model(self) -> Self:
        if self.model_fields_set and "model" not in self.model_fields_set:
            raise Conflict("model", "must name the model that writes")
        return self

    def unused_keys(self) -> list[str]:
        """Return every key if there is no writer, and the seed if it writes greedily."""
        if self.model is None:
            return list(type(self).model_fields)
        unused = super().unused_keys()
        if not self.temperature:
            unused.append("seed")
        return unused


NO_WRITER = WriterSettings()


class LabellerSettings(PromptSettings):
    """`LabellerSettings` are the `labeller` section as an experiment file states it."""

    backend: str = Field(
        "transformers",
        description="`transformers`, `vllm`, `vllm_server`, `http`, `openai` for an embeddings endpoint, `lexical` for "
        "no model, or your own as `module:factory`.",
    )
    model: str = Field(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        min_length=1,
        description="A Hugging Face name or a local folder: a language or vision-language model, or an "
        "encoder of text or images.",
    )
    revision: str | None = Field(None, description="A branch, tag or commit. Empty follows `main`.")
    layer: Whole = Field(
        -1, description="0 is the embeddings, k the output of layer k, -1 the last, after the final norm."
    )
    layers: Annotated[tuple[Whole, ...], AddedLater(old_behaviour=())] = Field(
        (), description="More layers to save in the same pass. Moving `layer` among them labels nothing again."
    )
    pooling: Annotated[Literal["auto", "last", "mean", "first", "sentence"], AnyCase] = Field(
        "auto",
        description="The `last` or `first` token's state, the `mean` over tokens, or the vector that "
        "`sentence`-transformers gives. `auto` follows the model.",
    )
    pool_over: Annotated[Literal["auto", "prompt", "generated", "both"], AnyCase, AddedLater(old_behaviour="auto")] = (
        Field(
            "auto",
            description="Tokens to pool: `prompt`, `generated` or `both`. `auto` is `generated` if there are any.",
        )
    )
    generate_tokens: Annotated[Whole, AddedLater(old_behaviour=0)] = Field(
        0, ge=0, description="The most tokens that the model writes after each prompt."
    )
    temperature: Annotated[NonNegative, AddedLater(old_behaviour=0)] = Field(0, description="0 generates greedily.")
    generation_seed: Annotated[Seed, AddedLater(old_behaviour=0)] = Field(
        0, description="With the prompt, it seeds sampling."
    )
    chat: bool | None = Field(
        None, description="Send the prompt as a user's turn, in the model's chat template. Empty does if it has one."
    )
    dtype: Annotated[Literal["float32", "bfloat16"], AnyCase] = Field(
        "float32", description="The model's precision: `float32` or `bfloat16`. Labels are stored as float32."
    )
    width: Count | None = Field(
        None,
        description="Length of a label. Set it for your own back end, for `openai`, or for a server whose model is not "
        "on the hub.",
    )
    random_weights: Annotated[Seed | None, AddedLater(old_behaviour=None)] = Field(
        None, description="A seed. The model gets random weights in place of its own, as in the `untrained` arm."
    )
    play_template: Annotated[str | None, AddedLater(old_behaviour=None)] = Field(
        None,
        min_length=1,
        description="The template for a policy in play, which never has a `future`. Empty is `template`, and "
        "`instruction` is only what the policy is asked.",
    )
    writer: Annotated[WriterSettings, AddedLater(old_behaviour=NO_WRITER)] = Field(
        NO_WRITER, description="A chat model that replies to each prompt. The labeller then reads the reply."
    )
    extract: Annotated[str | None, AddedLater(old_behaviour=None)] = Field(
        None,
        min_length=1,
        description="The part of a reply to read: the line after a marker such as `Prediction:`, or the group of a "
        "regular expression. Empty is all of it.",
    )

    @field_validator("extract")
    @classmethod
    def _require_a_pattern(cls, extract: str | None) -> str | None:
        if extract is None:
            return None
        try:
            group_count = re.compile(extract).groups
        except re.error as error:
            raise ValueError(f"must be a regular expression ({error.msg}). Put a backslash before a sign") from None
        if group_count > 1:
            raise ValueError("must have at most one group in round brackets. Write the others as (?:...)")
        return extract

    @property
    def has_writer(self) -> bool:
        """With a writer, the labeller reads what that model writes, and never the prompt."""
        return self.writer.model is not None

    @property
    def template_in_play(self) -> str:
        """A policy in play has its prompts from this template."""
        return self.play_template or self.template

    @property
    def play_field(self) -> str:
        """The template in play comes from this setting."""
        return PLAY_TEMPLATE_FIELD if self.play_template else TEMPLATE_FIELD

    @property
    def reads_present_prompts(self) -> bool:
        """What the labeller reads for a stored step can then be written again, from that step and those before it."""
        return not self.future and not self.has_writer

    @property
    def name(self) -> str:
        """The name is what people are shown: the model's, or else the back end's."""
        name = self.model if self.is_built_in else self.backend
        if self.random_weights is not None:
            return f"{name} with random weights"
        return name

    @property
    def is_built_in(self) -> bool:
        """A built-in back end is one of Craftline's that runs or calls a model, which the lexical one doesn't."""
        return self.backend in BUILT_IN_BACKENDS

    @property
    def has_user_backend(self) -> bool:
        """A back end is a user's own if it is their class or function, named as `module:factory`."""
        return not self.is_built_in and self.backend != LEXICAL_BACKEND

    @property
    def is_in_process(self) -> bool:
        """A back end is in process unless it calls a server."""
        return self.backend not in SERVED_BACKENDS

    @property
    def pooled_part(self) -> str:
        """The pooled part is `pool_over`, with `auto` worked out: `prompt`, `generated` or `both`."""
        if self.pool_over != "auto":
            return self.pool_over
        return "generated" if self.generate_tokens else "prompt"

    @property
    def generates_separately(self) -> bool:
        """Generating is a step of its own, except behind `http`, whose server generates and pools in one request."""
        return self.generate_tokens > 0 and self.backend != "http"

    @property
    def sends_observations(self) -> bool:
        """Text prompts go to an `http` server with their observations, since an older one writes its own prompts."""
        return self.backend == "http" and self.inputs == "text" and self.reads_present_prompts

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        self._refuse_conflicts_in_any_backend()
        self._refuse_conflicts_in_writing()
        if self.backend == EMBEDDINGS_BACKEND:
            self._refuse_conflicts_in_embeddings()
        if self.backend == "vllm_server":
            self._refuse_conflicts_in_vllm_server()
        return self

    def _refuse_conflicts_in_any_backend(self) -> None:
        names = (*BUILT_IN_BACKENDS, LEXICAL_BACKEND)
        if not (self.backend in names or plugins.is_reference(self.backend) or plugins.is_pinned(self.backend)):
            raise Conflict("backend", f"must be {', '.join(names)}, or your own as module:factory")
        if self.random_weights is not None and self.backend not in ("transformers", "http"):
            raise Conflict("random_weights", "must be empty unless labeller.backend is transformers")
        if self.generate_tokens and self.backend == LEXICAL_BACKEND:
            raise Conflict("generate_tokens", "must be 0 with the lexical back end, which has no model")
        if not self.is_built_in and self.width is None:
            raise Conflict("width", "must be set to the length of the vectors that your back end returns")
        if self.pooled_part != "prompt" and not self.generate_tokens:
            raise Conflict("generate_tokens", f"must be at least 1 to pool over {self.pool_over}")
        if self.backend in VLLM_BACKENDS and self.pooling in ("first", "sentence"):
            raise Conflict("pooling", f"must be last or mean with {self.backend}")
        if self.layers and self.backend in (*VLLM_BACKENDS, "http", LEXICAL_BACKEND):
            raise Conflict("layers", f"must be empty with the {self.backend} back end, which gives one layer")

    def _refuse_conflicts_in_writing(self) -> None:
        if self.captions and not self.future:
            raise Conflict("future", "must be at least 1 for labeller.captions, which say what happens next")
        if self.extract and not self.has_writer:
            raise Conflict("extract", "must be empty without labeller.writer.model, since there is no reply")
        if self.has_writer and self.reads_images:
            raise Conflict("inputs", "must be text with labeller.writer")
        if self.has_writer and self.generate_tokens:
            raise Conflict("generate_tokens", "must be 0 with labeller.writer, which does the writing")

    def _refuse_conflicts_in_embeddings(self) -> None:
        if self.width is None:
            raise Conflict("width", "must be set to the length of the endpoint's vectors")
        fixed_values = {"inputs": "text", "layer": -1, "layers": (), "generate_tokens": 0}
        if not isinstance(self, LabellerSpec):  # pinning fills these in
            fixed_values |= {"pooling": "auto", "chat": None}
        for key, value in fixed_values.items():
            if getattr(self, key) != value:
                raise Conflict(key, "must be left out with openai, which gives one vector for a text")

    def _refuse_conflicts_in_vllm_server(self) -> None:
        is_pinned = isinstance(self, LabellerSpec)  # and then the last layer has its number in the place of -1
        if self.layer != -1 and not is_pinned:
            raise Conflict("layer", "must be -1 with vllm_server, which gives only the last. Use vllm or transformers")
        if self.reads_images and self.generate_tokens and self.pooled_part != "prompt":
            raise Conflict(
                "pool_over",
                "must be prompt when the vllm_server back end reads images, because `vllm serve` pools an image only "
                "with text, and generated text does not always split back into the tokens that were generated. "
                "The vllm back end can pool over them",
            )


class LabellerSpec(LabellerSettings):
    """A `LabellerSpec` is the labeller's identity, with every name pinned to content and layers counted from 0."""

    width: Count
    pooling: Literal["last", "mean", "first", "sentence"] = "last"
    chat: bool = True

    @property
    def saved_layers(self) -> tuple[int, ...]:
        """The saved layers are those whose vectors are stored: `layers` if any are set, and else `layer`."""
        return self.layers or (self.layer,)

    def for_saving(self) -> Self:
        """Return the identity of the stored labels, which is the same whatever layer or prompt is used in play."""
        saved = tuple(sorted({self.layer, *self.layers}))
        return self._with(layer=saved[0], layers=saved if len(saved) > 1 else (), play_template=None)

    def for_using(self) -> Self:
        """Return the identity of the one layer that is in use, whichever others are saved beside it."""
        return self._with(layers=())

    def for_generating(self) -> Self:
        """Return the identity of what the model writes, which is the same for every layer and pooling."""
        return self._with(layer=-1, layers=(), pooling="last", pool_over="generated", play_template=None)

    def untrained(self, seed: int) -> Self:
        """Return this labeller with random weights, which only transformers can make, here or behind a server."""
        backend = "http" if self.backend == "http" else "transformers"
        return self._with(random_weights=seed, backend=backend)

    def lexical(self) -> Self:
        """Return the lexical labeller of the same texts, with nothing left of the model, so that models share it."""
        prompts = PromptSettings.part_of(self)
        width = max(self.width, LEAST_LEXICAL_WIDTH)
        return type(self).part_of(
            prompts,
            backend=LEXICAL_BACKEND,
            model=LEXICAL_BACKEND,
            width=width,
            play_template=self.play_template,
            writer=self.writer,
            extract=self.extract,
        )

    def differences(self, other: Self) -> dict[str, str]:
        """Map each key that would make `other`'s labels differ to words such as `labeller.layer changed from 2 to 3`.

        The back end is left out if either is built in. Those agree with each other, and canaries test that they do.
        """
        if self.is_built_in or other.is_built_in:
            other = other._with(backend=self.backend)
        return changed_settings(self._as_comparable_json(), other._as_comparable_json())

    def _as_comparable_json(self) -> dict[str, Any]:
        return {"labeller": self._with(pool_over=self.pooled_part).model_dump(mode="json")}

    def _with(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def unused_keys(self) -> list[str]:
        """Return the keys that this back end ignores. A user's own is taken to read those that were set for it."""
        unused = ["layers"]  # which are only saved beside the one in use
        if not self.generate_tokens:
            unused += ["generate_tokens", "pool_over", "temperature"]
        if not self.temperature:
            unused.append("generation_seed")

        if self.backend == LEXICAL_BACKEND:
            unused += _MODEL_KEYS
        elif self.backend == EMBEDDINGS_BACKEND:
            unused += [key for key in _MODEL_KEYS if key != "model"]
        elif self.has_user_backend:
            unused += self.keys_at_defaults(_MODEL_KEYS)
        return unused


class LabelsRecipe(Settings):
    """A `LabelsRecipe` holds all that shapes a shard's generations or labels, or the labels' statistics."""

    labeller: LabellerSpec
    kept: Annotated[bool, AddedLater(old_behaviour=False)] = False  # taken from the import, not computed

    def unused_keys(self) -> list[str]:
        """Return `kept`, unless the labels came with an import."""
        return [] if self.kept else ["kept"]

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        return {"kept": "dataset.keep_labels"}


class WritingsRecipe(Settings):
    """A `WritingsRecipe` holds all that shapes a shard's writings. The labeller is not in it, so readers share them."""

    writer: WriterSettings
    extract: str | None

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        return {"writer": WRITER_SECTION, "extract": "labeller.extract"}


def layer_suffix(first_saved: int, layer: int) -> str:
    """Return what a layer adds to its files' names: nothing for the first saved layer, and `-7` for another layer 7."""
    return "" if layer == first_saved else f"-{layer}"


def stored_layer_suffix(hidden_states: Artifact, layer: int) -> str:
    """Return what a layer adds to its files' names in a stored shard of labels."""
    first_saved = hidden_states.manifest.settings["labeller"]["layer"]
    return layer_suffix(first_saved, layer)


def vectors_file(suffix: str = "") -> str:
    """Return the name of the array that holds the vectors of the layer with this suffix."""
    return f"vectors{suffix}.zarr"
