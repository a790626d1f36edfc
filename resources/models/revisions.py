"""A model's name is resolved here to the exact weights that it means, without importing torch.

The *hub* is Hugging Face's. A model's *traits* are its kind, the width of each layer, and how it is usually pooled. The
*home*, the folder of Craftline's results, remembers revisions and traits so that it can plan offline.
"""

import functools
import json
import logging
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from resources.errors import BadInput, one_line
from resources.files import list_folder, sha256_of_files, sha256_of_json
from resources.home.layout import Record
from resources.models.traits import INSPECTION_VERSION, Traits, TraitsQuery, cached_traits, traits_of
from resources.runtime.addresses import bypass_proxy_if_nearby, without_passwords

log = logging.getLogger(__name__)

HUB_TIMEOUT_SECONDS = 10

_COMMIT = re.compile(r"[0-9a-f]{40}")
_MODEL_SUFFIXES = (".safetensors", ".json", ".model", ".txt", ".jinja")
_CODE_SUFFIXES = (".py", ".tiktoken")

# For guessing a model's size.
_USUAL_WIDTH = 768
_USUAL_LAYERS = 12
_LARGE_VOCABULARY = 150_000


@dataclass(frozen=True)
class ResolvedModel:
    """A `ResolvedModel` is the exact revision that a model's name stands for, with the shape in its `config.json`."""

    revision: str  # a hub commit, or the digest of a folder's files
    width: int | None  # None if config.json doesn't say. `Traits` has the true width and layers
    layers: int | None

    @property
    def chat_model_traits(self) -> Traits | None:
        """A chat model of this shape would have these traits. They are None if the shape is unknown."""
        if not (self.width and self.layers):
            return None
        widths = (self.width,) * (self.layers + 1)
        return Traits(kind="decoder", widths=widths, pooling="last", has_chat_template=True)

    @property
    def typical_bytes(self) -> int:
        """A transformer of this shape, with a large vocabulary, takes about so many bytes in float32."""
        width = self.width or _USUAL_WIDTH
        layers = self.layers or _USUAL_LAYERS
        # A layer has 4 width² weights in its attention, and about 12 width² in a gated feed-forward block.
        parameters = 16 * layers * width**2 + _LARGE_VOCABULARY * width
        return 4 * parameters


class NotOnHub(BadInput):
    """The hub doesn't have the model, won't give it, or can't be reached."""


class ModelResolver:
    """A `ModelResolver` finds models' revisions and traits, starting from what a home remembers in `record`.

    Unless it is `online`, it asks the hub nothing. It writes nothing to the home: the caller records `learned`.
    """

    def __init__(self, record: Record, *, online: bool) -> None:
        self._remembered = record.read()
        self._online = online
        self.learned: dict[str, Any] = {}  # entries for the home's record, as JSON
        self.resolved: dict[str, ResolvedModel] = {}  # every model that `resolve` has returned, by its setting
        self.traits_used: dict[str, Traits] = {}  # all that `traits` has returned, by their keys in the record

    def resolve(self, model: str, revision: str | None, field: str = "labeller.model") -> ResolvedModel | None:
        """Resolve a hub name or a folder. Errors name the setting `field`.

        The result is None only when offline, for a hub model that this machine has never seen.
        """
        resolved: ResolvedModel | None
        if is_folder(model):
            folder = Path(model)
            files = _model_files(folder, field)
            key = f"{model}@{_listing_digest(files)}"
            resolved = self._recall(key) or _read_config(folder / "config.json", sha256_of_files(folder, files), field)
        else:
            key = hub_key(model, revision)
            resolved = self._resolve_hub_name(model, revision or "main", self._recall(key), field)
            if resolved is not None:  # a kept run asks for this commit, after the name has moved on
                self.learned[hub_key(model, resolved.revision)] = asdict(resolved)

        if resolved is not None:
            self.learned[key] = asdict(resolved)
            self.resolved[field] = resolved
        return resolved

    def assume(self, model: str, revision: str | None, resolved: ResolvedModel) -> None:
        """Act as if the home remembered that a hub name stands for `resolved`."""
        self._remembered[hub_key(model, revision)] = asdict(resolved)

    def traits(self, question: TraitsQuery, resolved: ResolvedModel, *, is_served: bool) -> Traits | None:
        """Return a resolved model's traits. `is_served` says that something other than transformers will run it.

        The result is None only when offline, for a hub model that this machine has never inspected.
        """
        key = f"traits {INSPECTION_VERSION} of {resolved.revision}"
        if question.reads_images:
            key += " for images"

        traits = self._recall_traits(key, question, resolved)
        if traits is None and (self._online or is_folder(question.model)):
            traits = _inspect(question, resolved, is_served)
            self.learned[key] = asdict(traits) | {"widths": list(traits.widths)}
        if traits is not None:
            self.traits_used[key] = traits
        return traits

    def _recall(self, key: str) -> ResolvedModel | None:
        return ResolvedModel(**self._remembered[key]) if key in self._remembered else None

    def _recall_traits(self, key: str, question: TraitsQuery, resolved: ResolvedModel) -> Traits | None:
        """Return the traits that the home remembers or, when offline, whatever else is known without inspecting."""
        if key in self._remembered:
            return Traits.from_json(self._remembered[key])
        if self._online:
            return None

        traits = cached_traits(question)
        if traits is None and asdict(resolved) in self._remembered.values():
            # An older Craftline took only decoders, and recorded a model's revision without its traits.
            return resolved.chat_model_traits
        return traits

    def _resolve_hub_name(
        self, model: str, revision: str, remembered: ResolvedModel | None, field: str
    ) -> ResolvedModel | None:
        is_settled = remembered is not None and _COMMIT.fullmatch(revision) is not None  # a commit never moves
        if is_settled or not self._online:
            return remembered or _from_download_cache(model, revision, field)

        from huggingface_hub import HfApi, constants, hf_hub_download

        bypass_proxy_if_nearby(constants.ENDPOINT)
        try:
            commit = HfApi().model_info(model, revision=revision, timeout=HUB_TIMEOUT_SECONDS).sha
            if remembered and remembered.revision == commit:
                return remembered
            config_path = Path(hf_hub_download(model, "config.json", revision=commit))
        except Exception as error:  # the hub's client raises its own, HTTP and OS errors
            fallback = remembered or _from_download_cache(model, revision, field)
            if fallback is None:
                raise NotOnHub(
                    f"{field}: can't get {model} at revision {revision} ({without_passwords(one_line(error))}). "
                    "Check the name and your connection, set HF_TOKEN for a gated model, or give a local folder.",
                    field=field,
                ) from error
            if not constants.HF_HUB_OFFLINE:
                log.warning("The hub gave no answer for %s; using revision %s.", model, fallback.revision)
            return fallback
        return _read_downloaded_config(config_path, field)


def is_folder(model: str) -> bool:
    """Say whether a model is named by a local folder, whose path is always absolute, and not by a hub name."""
    return Path(model).is_absolute()


@functools.cache
def hub_options(model: str, revision: str | None) -> dict[str, Any]:
    """Return the keyword arguments that tell `from_pretrained` where to get a model's files.

    With no network, it would retry each file that a model lacks for minutes. So if the hub gives no answer, it is
    kept to the files that are already downloaded.
    """
    if is_folder(model):
        return {}
    from huggingface_hub import HfApi, constants

    bypass_proxy_if_nearby(constants.ENDPOINT)
    try:
        HfApi().model_info(model, revision=revision, timeout=HUB_TIMEOUT_SECONDS)
    except Exception as error:  # noqa: BLE001 - any refusal is left for the load itself to explain
        is_unreachable = getattr(error, "response", None) is None
        if is_unreachable and _downloaded_config(model, revision or "main"):
            return {"revision": revision, "local_files_only": True}
    return {"revision": revision}


def downloaded_folder(model: str, revision: str | None) -> Path | None:
    """Return the folder of a hub model in the download cache, or None if it has not been downloaded."""
    config_path = _downloaded_config(model, revision or "main")
    return config_path.parent if config_path else None


def hub_key(model: str, revision: str | None) -> str:
    """Return the key under which a hub model is remembered, as it was asked for."""
    return f"{model}@{revision or 'main'}"


def _inspect(question: TraitsQuery, resolved: ResolvedModel, is_served: bool) -> Traits:
    try:
        return traits_of(question)
    except BadInput as error:
        if not (is_served and resolved.chat_model_traits):  # a server may run what this machine's libraries can't
            raise
        log.warning("%s It is taken for a chat model.", error.message)
        return resolved.chat_model_traits


def _from_download_cache(model: str, revision: str, field: str) -> ResolvedModel | None:
    config_path = _downloaded_config(model, revision)
    return _read_downloaded_config(config_path, field) if config_path else None


def _downloaded_config(model: str, revision: str) -> Path | None:
    """Return the path of a hub model's `config.json` in the download cache, if it is there."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config_path = try_to_load_from_cache(model, "config.json", revision=revision)
    except ValueError:  # not a possible hub name
        return None
    return Path(config_path) if isinstance(config_path, str) else None


def _model_files(folder: Path, field: str) -> list[Path]:
    """List the files in a model's folder that decide what it computes."""
    files = _files_with_suffixes(folder, _MODEL_SUFFIXES)
    if folder / "config.json" not in files or not any(path.suffix == ".safetensors" for path in files):
        raise BadInput(
            f"{field}: {folder} needs a config.json and .safetensors weights. "
            "Give a folder that save_pretrained wrote, or a hub name.",
            file=folder,
            field=field,
        )

    # Only through this key does transformers run code that comes with a model.
    if any(b'"auto_map"' in path.read_bytes() for path in list_folder(folder, "*config.json")):
        files += _files_with_suffixes(folder, _CODE_SUFFIXES)
    return files


def _files_with_suffixes(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [path for path in list_folder(folder) if path.suffix in suffixes and path.is_file()]


def _listing_digest(files: list[Path]) -> str:
    """Hash the files' sizes and times of change, so that gigabytes of weights need be hashed only when they change."""
    stats = {path.name: path.stat() for path in files}
    return sha256_of_json({name: (stat.st_size, stat.st_ctime_ns) for name, stat in stats.items()})[:16]


def _read_downloaded_config(path: Path, field: str) -> ResolvedModel:
    commit = path.parent.name  # the download cache has a folder for each commit
    return _read_config(path, commit, field)


def _read_config(path: Path, revision: str, field: str) -> ResolvedModel:
    try:
        config = json.loads(path.read_bytes())
        text_config = config.get("text_config", config)
        width = text_config.get("hidden_size") or text_config.get("n_embd")
        layers = text_config.get("num_hidden_layers") or text_config.get("n_layer")
    except (ValueError, AttributeError) as error:
        raise BadInput(
            f"{field}: {path} is not a model's configuration. Save it again.", file=path, field=field
        ) from error
    return ResolvedModel(revision, width, layers)
