"""The labeller, as a user names it and as it is pinned."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ops.llm.text.settings import PromptSettings
from ops.settings import AddedLater, AnyCase, Conflict, Count, NonNegative, Seed, Settings, Whole, changed_settings
from resources import plugins
from resources.store.artifact import Artifact

# Names of the files in the label artifacts.


GENERATIONS, STATS, MASK = "generations.parquet", "stats.safetensors", "present.zarr"


def layer_suffix(first_saved: int, layer: int) -> str:
    """The first saved layer has the plain names, and each other has its number in them."""
    return "" if layer == first_saved else f"-{layer}"


def suffix_in(hidden_states: Artifact, layer: int) -> str:
    return layer_suffix(hidden_states.manifest.settings["labeller"]["layer"], layer)


def vectors_file(suffix: str = "") -> str:
    return f"vectors{suffix}.zarr"


BUILT_IN_BACKENDS = {
    "transformers": "resources.models.transformers_labeller:load_labeller",
    "vllm": "resources.models.vllm_labeller:VllmLabeller",
    "vllm_server": "resources.models.vllm_server:VllmServerLabeller",
    "http": "resources.models.http_labeller:HttpLabeller",
}
LEXICAL_BACKEND = "lexical"
LEAST_LEXICAL_WIDTH = 256  # a narrower code can't hold a prompt's words, and would be too easy to beat
VLLM_BACKENDS = ("vllm", "vllm_server")


class LabellerSettings(PromptSettings):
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
        """For people."""
        model = self.model if self.is_built_in else self.backend
        return model if self.random_weights is None else f"{model} with random weights"

    @property
    def is_built_in(self) -> bool:
        return self.backend in BUILT_IN_BACKENDS

    @property
    def is_users_own(self) -> bool:
        """Tell whether the back end is a user's class or function."""
        return not self.is_built_in and self.backend != LEXICAL_BACKEND

    @property
    def is_in_process(self) -> bool:
        return self.backend not in ("http", "vllm_server")

    @property
    def pooled_part(self) -> str:
        if self.pool_over == "auto":
            return "generated" if self.generate_tokens else "prompt"
        return self.pool_over

    @property
    def generates_apart(self) -> bool:
        """Whether generating is a step of its own. Behind `http`, the server generates and pools in one request."""
        return self.generate_tokens > 0 and self.backend != "http"

    @property
    def sends_observations(self) -> bool:
        """An older server writes its own prompt, from the observation."""
        return self.backend == "http" and self.inputs == "text"

    @model_validator(mode="after")
    def _can_be_computed(self) -> Self:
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
        if self.backend == "vllm_server" and self.layer != -1 and not isinstance(self, LabellerSpec):
            raise Conflict("layer", "must be -1 with vllm_server, which gives only the last. Use vllm or transformers")
        if (
            self.backend == "vllm_server"
            and self.reads_images
            and self.generate_tokens
            and self.pooled_part != "prompt"
        ):
            raise Conflict(
                "pool_over",
                "must be prompt when the vllm_server back end reads images, because `vllm serve` pools an image only "
                "with text, and generated text does not always split back into the tokens that were generated. "
                "The vllm back end can pool over them",
            )
        return self


class LabellerSpec(LabellerSettings):
    """The labeller's identity: the same keys, with every name pinned to content and layers counted from 0."""

    width: Count
    pooling: Literal["last", "mean", "first", "sentence"] = "last"
    chat: bool = True

    @property
    def saved_layers(self) -> tuple[int, ...]:
        return self.layers or (self.layer,)

    def for_saving(self) -> Self:
        """The same whichever of the saved layers is the one in use."""
        saved = tuple(sorted({self.layer, *self.layers}))
        return self._with(layer=saved[0], layers=saved if len(saved) > 1 else ())

    def for_using(self) -> Self:
        return self._with(layers=())

    def for_generating(self) -> Self:
        """The same for every layer and pooling."""
        return self._with(layer=-1, layers=(), pooling="last", pool_over="generated")

    def untrained(self, seed: int) -> Self:
        """Its twin with random weights, which only transformers can make, here or behind a server."""
        return self._with(random_weights=seed, backend="http" if self.backend == "http" else "transformers")

    def lexical(self) -> Self:
        """Give the labeller of the same prompts with nothing left of the model, so that other models share it."""
        prompts = PromptSettings.part_of(self)
        width = max(self.width, LEAST_LEXICAL_WIDTH)
        return type(self).part_of(prompts, backend=LEXICAL_BACKEND, model=LEXICAL_BACKEND, width=width)

    def differences(self, other: Self) -> dict[str, str]:
        """What would make `other`'s labels differ. Built-in back ends agree, and canaries test that they do."""
        if self.is_built_in or other.is_built_in:
            other = other._with(backend=self.backend)
        before, after = (spec._with(pool_over=spec.pooled_part).model_dump(mode="json") for spec in (self, other))
        return changed_settings({"labeller": before}, {"labeller": after})

    def _with(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class LabelsRecipe(Settings):
    labeller: LabellerSpec
    kept: Annotated[bool, AddedLater(old_behaviour=False)] = False  # taken from the import, not computed
