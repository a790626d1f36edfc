"""From a model's name to the exact weights that it means, without importing torch."""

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
from resources.models.traits import VERSION, Question, Traits, known_traits, traits_of
from resources.runtime.addresses import bypass_proxy_if_nearby, without_passwords

log = logging.getLogger(__name__)

HUB_TIMEOUT_SECONDS = 10
_COMMIT = re.compile(r"[0-9a-f]{40}")
_USUAL_WIDTH, _USUAL_LAYERS = 768, 12
_MODEL_FILES = (".safetensors", ".json", ".model", ".txt", ".jinja")
_CODE_FILES = (".py", ".tiktoken")


@dataclass(frozen=True)
class ResolvedModel:
    revision: str  # a hub commit, or the digest of a folder's files
    width: int | None  # as config.json has them, if it does. `Traits` has the true ones
    layers: int | None

    @property
    def as_chat_model(self) -> Traits | None:
        if not (self.width and self.layers):
            return None
        return Traits("decoder", (self.width,) * (self.layers + 1), "last", has_chat_template=True)

    @property
    def typical_bytes(self) -> int:
        """Of a transformer of this shape in float32, with a large vocabulary."""
        width, layers = self.width or _USUAL_WIDTH, self.layers or _USUAL_LAYERS
        return 4 * width * (12 * layers * width + 150_000)


class NotOnHub(BadInput):
    """The hub doesn't have the model, won't give it, or can't be reached."""


def is_folder(model: str) -> bool:
    return Path(model).is_absolute()


@functools.cache
def where_from(model: str, revision: str | None) -> dict[str, Any]:
    """For `from_pretrained`. With no network, it retries each file that a model lacks for minutes."""
    if is_folder(model):
        return {}
    from huggingface_hub import HfApi, constants

    bypass_proxy_if_nearby(constants.ENDPOINT)
    try:
        HfApi().model_info(model, revision=revision, timeout=HUB_TIMEOUT_SECONDS)
    except Exception as error:  # noqa: BLE001 - any refusal is left for the load itself to explain
        if getattr(error, "response", None) is None and _downloaded_config(model, revision or "main"):
            return {"revision": revision, "local_files_only": True}
    return {"revision": revision}


class ModelResolver:
    """Resolves names, starting from what the home remembers. `learned` is for the caller to record."""

    def __init__(self, record: Record, *, online: bool) -> None:
        self._known, self._online = record.read(), online
        self.learned: dict[str, Any] = {}
        self.resolved: list[ResolvedModel] = []
        self.traits_used: dict[str, Traits] = {}

    def resolve(self, model: str, revision: str | None, field: str = "labeller.model") -> ResolvedModel | None:
        """None only when offline, for a hub model that this machine has never seen. Errors name `field`."""
        if is_folder(model):
            folder = Path(model)
            files = _model_files(folder, field)
            key = f"{model}@{_listing_digest(files)}"
            resolved = self._recall(key) or _read_config(folder / "config.json", sha256_of_files(folder, files), field)
        else:
            key = f"{model}@{revision or 'main'}"
            if (found := self._resolve_name(model, revision or "main", self._recall(key), field)) is None:
                return None
            resolved = found
        self.learned[key] = asdict(resolved)
        self.resolved.append(resolved)
        return resolved

    def traits(self, question: Question, resolved: ResolvedModel, *, is_served: bool) -> Traits | None:
        """None only when offline, for a hub model that this machine has never inspected."""
        key = f"traits {VERSION} of {resolved.revision}" + " for images" * question.reads_images
        if found := self._traits(key, question, resolved, is_served):
            self.traits_used[key] = found
        return found

    def _traits(self, key: str, question: Question, resolved: ResolvedModel, is_served: bool) -> Traits | None:
        if key in self._known:
            return Traits.from_json(self._known[key])
        if not self._online:
            if found := known_traits(question):
                return found
            if asdict(resolved) in self._known.values() and resolved.as_chat_model:
                return resolved.as_chat_model  # a home records no traits of those that it used before it took encoders
            if not is_folder(question.model):
                return None
        try:
            found = traits_of(question)
        except BadInput as error:
            if not (is_served and resolved.as_chat_model):  # a server may run what this machine's libraries can't
                raise
            log.warning("%s It is taken for a chat model.", error.message)
            found = resolved.as_chat_model
        self.learned[key] = asdict(found) | {"widths": list(found.widths)}
        return found

    def assume(self, model: str, revision: str | None, resolved: ResolvedModel) -> None:
        self._known[f"{model}@{revision or 'main'}"] = asdict(resolved)

    def _recall(self, key: str) -> ResolvedModel | None:
        return ResolvedModel(**self._known[key]) if key in self._known else None

    def _resolve_name(self, model: str, revision: str, known: ResolvedModel | None, field: str) -> ResolvedModel | None:
        if not self._online or (known and _COMMIT.fullmatch(revision)):
            return known or _from_download_cache(model, revision, field)
        from huggingface_hub import HfApi, constants, hf_hub_download

        bypass_proxy_if_nearby(constants.ENDPOINT)
        try:
            commit = HfApi().model_info(model, revision=revision, timeout=HUB_TIMEOUT_SECONDS).sha
            if known and known.revision == commit:
                return known
            config = Path(hf_hub_download(model, "config.json", revision=commit))
        except Exception as error:  # the hub's client raises its own, HTTP and OS errors
            if fallback := known or _from_download_cache(model, revision, field):
                if not constants.HF_HUB_OFFLINE:
                    log.warning("The hub gave no answer for %s; using revision %s.", model, fallback.revision)
                return fallback
            raise NotOnHub(
                f"{field}: can't get {model} at revision {revision} ({without_passwords(one_line(error))}). "
                "Check the name and your connection, set HF_TOKEN for a gated model, or give a local folder.",
                field=field,
            ) from error
        return _read_config(config, config.parent.name, field)


def _from_download_cache(model: str, revision: str, field: str) -> ResolvedModel | None:
    config = _downloaded_config(model, revision)
    return _read_config(config, config.parent.name, field) if config else None


def downloaded_folder(model: str, revision: str | None) -> Path | None:
    return (config := _downloaded_config(model, revision or "main")) and config.parent


def _downloaded_config(model: str, revision: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model, "config.json", revision=revision)
    except ValueError:  # not a possible hub name
        return None
    return Path(config) if isinstance(config, str) else None


def _model_files(folder: Path, field: str) -> list[Path]:
    files = [path for path in list_folder(folder) if path.suffix in _MODEL_FILES and path.is_file()]
    if folder / "config.json" not in files or not any(path.suffix == ".safetensors" for path in files):
        raise BadInput(
            f"{field}: {folder} needs a config.json and .safetensors weights. "
            "Give a folder that save_pretrained wrote, or a hub name.",
            file=folder,
            field=field,
        )
    # Only through this key does transformers run code that comes with a model.
    if any(b'"auto_map"' in path.read_bytes() for path in list_folder(folder, "*config.json")):
        files += [path for path in list_folder(folder) if path.suffix in _CODE_FILES and path.is_file()]
    return files


def _listing_digest(files: list[Path]) -> str:
    """Changes when any file does, so that gigabytes of weights are hashed only once."""
    stats = {path.name: path.stat() for path in files}
    return sha256_of_json({name: (stat.st_size, stat.st_ctime_ns) for name, stat in stats.items()})[:16]


def _read_config(path: Path, revision: str, field: str) -> ResolvedModel:
    try:
        config = json.loads(path.read_bytes())
        config = config.get("text_config", config)
        width = config.get("hidden_size") or config.get("n_embd")
        layers = config.get("num_hidden_layers") or config.get("n_layer")
    except (ValueError, AttributeError) as error:
        raise BadInput(
            f"{field}: {path} is not a model's configuration. Save it again.", file=path, field=field
        ) from error
    return ResolvedModel(revision, width, layers)
