"""The `labeller` settings describe the model that labels, as a user names it and as it is pinned.

The files in the artifacts that hold its labels are named here too.

A *label* is a model's hidden state after it reads a prompt about one step, and a *back end* is the software that runs
the model. To *pin* a name is to tie it to its content, as a branch is to a commit. A *recipe* holds the settings that
shape one *artifact*, the stored output of an asset, such as the labels of one *shard* of the dataset.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ops.llm.text.settings import PromptSettings
from ops.settings import AddedLater, AnyCase, Conflict, Count, NonNegative, Seed, Settings, Whole, changed_settings
from resources import plugins
from resources.store.artifact import Artifact

BUILT_IN_BACKENDS = {  # named as text, so that only the one in use is imported
    "transformers": "resources.models.transformers_labeller:load_labeller",
    "vllm": "resources.models.vllm_labeller:VllmLabeller",
    "vllm_server": "resources.models.vllm_server:VllmServerLabeller",
    "http": "resources.models.http_labeller:HttpLabeller",
}
VLLM_BACKENDS = ("vllm", "vllm_server")
LEXICAL_BACKEND = "lexical"  # which makes a code from a prompt's words, with no model
LEAST_LEXICAL_WIDTH = 256  # a narrower code can't hold a prompt's words, and would be too easy to beat

GENERATIONS = "generations.parquet"  # what the model wrote for each prompt
STATS = "stats.safetensors"  # the labels' count, mean and spread
MASK = "present.zarr"  # which labels an imported shard has


class LabellerSettings(PromptSettings):
    """`LabellerSettings` are the `labeller` section as an experiment file states it."""

    backend: str = Field(
        "transformers",
        description="`transformers`, `vllm`, `vllm_server`, `http`, `lexical` for no model, or your own as "
        "`module:factory`.",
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
        description="Length of a label. Set it for your own back end, or for a server whose model is not on the hub.",
    )
    random_weights: Annotated[Seed | None, AddedLater(old_behaviour=None)] = Field(
        None, description="A seed. The model gets random weights in place of its own, as in the `untrained` arm."
    )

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
        return self.backend not in ("http", "vllm_server")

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
        return self.backend == "http" and self.inputs == "text"

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        self._refuse_conflicts_in_any_backend()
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
        """Return the identity of the stored labels, which is the same whichever of their layers is in use."""
        saved = tuple(sorted({self.layer, *self.layers}))
        return self._with(layer=saved[0], layers=saved if len(saved) > 1 else ())

    def for_using(self) -> Self:
        """Return the identity of the one layer that is in use, whichever others are saved beside it."""
        return self._with(layers=())

    def for_generating(self) -> Self:
        """Return the identity of what the model writes, which is the same for every layer and pooling."""
        return self._with(layer=-1, layers=(), pooling="last", pool_over="generated")

    def untrained(self, seed: int) -> Self:
        """Return this labeller with random weights, which only transformers can make, here or behind a server."""
        backend = "http" if self.backend == "http" else "transformers"
        return self._with(random_weights=seed, backend=backend)

    def lexical(self) -> Self:
        """Return the lexical labeller of the same prompts, with nothing left of the model, so that models share it."""
        prompts = PromptSettings.part_of(self)
        width = max(self.width, LEAST_LEXICAL_WIDTH)
        return type(self).part_of(prompts, backend=LEXICAL_BACKEND, model=LEXICAL_BACKEND, width=width)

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


class LabelsRecipe(Settings):
    """A `LabelsRecipe` holds all that shapes a shard's generations or labels, or the labels' statistics."""

    labeller: LabellerSpec
    kept: Annotated[bool, AddedLater(old_behaviour=False)] = False  # taken from the import, not computed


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
