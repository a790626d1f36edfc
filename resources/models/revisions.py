"""A model's name is resolved here to the exact weights that it means, without importing torch.

The *hub* is Hugging Face's. A model's *traits* are its kind, the width of each layer, and how it is usually pooled. The
*home*, the folder of Craftline's results, remembers revisions and traits so that it can plan offline.
"""

import functools
import json
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from resources.errors import BadInput, one_line
from resources.files import list_folder, sha256_of_files, sha256_of_json
from resources.home.layout import Record
from resources.models.download_cache import downloaded_file, downloaded_folder, follow_branch, snapshots_for
from resources.models.thinking import Thinking, thinking_of_template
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
        self.thinking_used: dict[str, dict[str, Thinking]] = {}  # likewise for `thinking`, as the record holds it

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

    def thinking(self, model: str, resolved: ResolvedModel, field: str) -> Thinking:
        """Return how a resolved chat model thinks. Errors name the setting `field`.

        One whose chat template is out of reach can't be run here either. It keeps the fingerprints that it had.
        """
        key = f"thinking of {resolved.revision}"
        entry = self.thinking_used.get(key) or self._remembered.get(key)
        if entry is None:
            try:
                template = _chat_template(functools.partial(self._read_file, model, resolved.revision))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                problem = f"{field}: the chat template of {model} can't be read ({one_line(error)}). Save it again."
                raise BadInput(problem, field=field) from error
            if template is None:
                return "none"
            entry = {"thinking": thinking_of_template(template)}
            self.learned[key] = entry
        self.thinking_used[key] = entry
        return entry["thinking"]

    def _read_file(self, model: str, revision: str, name: str) -> str | None:
        """Return the text of one of a model's files, or None if it has none or that is out of reach."""
        path = Path(model, name) if is_folder(model) else downloaded_file(model, revision, name)
        if path is None and self._online:
            from huggingface_hub import errors, hf_hub_download

            with suppress(errors.EntryNotFoundError, OSError):  # loading the model will explain a refusal
                path = Path(hf_hub_download(model, name, **hub_options(model, revision)))
        return path.read_text(encoding="utf-8") if path and path.is_file() else None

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

        from huggingface_hub import constants

        bypass_proxy_if_nearby(constants.ENDPOINT)
        try:
            return _from_hub(model, revision, remembered, field)
        except BadInput:
            raise
        except Exception as error:  # the hub's client raises its own, HTTP and OS errors
            cause = without_passwords(one_line(error))
            fallback = remembered or _from_download_cache(model, revision, field)
            if fallback is None:
                advice = _advice_for_missing(model, revision, field)
                raise NotOnHub(
                    f"{field}: can't get {model} at revision {revision} ({cause}). {advice}", field=field
                ) from error

        if remembered is None and downloaded_folder(model, revision) is None:
            log.warning("Nothing says which commit of %s is main; using the downloaded %s.", model, fallback.revision)
        elif not constants.HF_HUB_OFFLINE:
            log.warning("The hub gave no answer for %s (%s); using revision %s.", model, cause, fallback.revision)
        return fallback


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
        if is_unreachable and downloaded_folder(model, revision):
            return {"revision": revision, "local_files_only": True}
    return {"revision": revision}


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


def _from_hub(model: str, revision: str, remembered: ResolvedModel | None, field: str) -> ResolvedModel:
    """Ask the hub which commit a revision stands for, and bring the download cache up to that commit."""
    from huggingface_hub import HfApi, hf_hub_download

    info = HfApi().model_info(model, revision=revision, timeout=HUB_TIMEOUT_SECONDS)
    commit = str(info.sha)
    if commit != revision:
        earlier_snapshots = snapshots_for(model, revision)
        if remembered:
            earlier_snapshots += snapshots_for(model, remembered.revision)
        files = [sibling.rfilename for sibling in info.siblings or ()]
        follow_branch(model, revision, commit, files, earlier_snapshots)

    if remembered and remembered.revision == commit:
        return remembered
    return _read_downloaded_config(Path(hf_hub_download(model, "config.json", revision=commit)), field)


def _from_download_cache(model: str, revision: str, field: str) -> ResolvedModel | None:
    snapshots = snapshots_for(model, revision)
    return _read_downloaded_config(snapshots[0] / "config.json", field) if len(snapshots) == 1 else None


def _advice_for_missing(model: str, revision: str, field: str) -> str:
    commits = [snapshot.name for snapshot in snapshots_for(model, revision)]
    if commits:
        return f"Set {field.removesuffix('.model')}.revision to one that is downloaded: {', '.join(commits)}."
    return "Check the name and your connection, set HF_TOKEN for a gated model, or give a local folder."


def _chat_template(read: Callable[[str], str | None]) -> str | None:
    """Return a model's chat template, from whichever file holds it. `read` gives a file's text, or None."""
    source = read("chat_template.jinja")
    if source:
        return source
    for name in ("chat_template.json", "tokenizer_config.json"):
        template = json.loads(read(name) or "{}").get("chat_template")
        if isinstance(template, list):  # of named templates
            template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
        if template:
            return template
    return None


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
