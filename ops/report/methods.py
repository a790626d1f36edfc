"""The parts of a methods section that every study has are written here: its game, settings, software and compute.

They are told from the manifests of the *artifacts* behind a result, which are the stored outputs of its steps. The
*effective settings* are those that shaped it. A *pinned* name ends in a hash of what it names, as in `game:Maze@3fa2`.
A *variant* is one combination of the values that a sweep tries.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from ops.display.prose import Paragraph, Part
from ops.display.table_files import TextTable
from ops.display.text import counted, listed
from ops.envs.settings import CRAFTAX_GAMES, INSTRUCTION_GAMES, is_gymnasium_game, is_jax
from ops.llm.labels.settings import SERVED_BACKENDS
from ops.llm.text.template import BUILT_IN_TEMPLATES
from ops.report.citations import CRAFTAX, CRAFTLINE
from ops.report.effective_settings import format_setting, section_of
from ops.settings import flatten
from resources import plugins
from resources.store.manifest import Manifest

_LONGEST_VALUE = 120  # characters; a longer one, such as a template, is named by its hash
_HASH_LENGTH = 8
_COSTLIEST_ASSETS = 3
_LIBRARY_NAMES = {"jax": "JAX", "torch": "PyTorch", "vllm": "vLLM", "envpool": "EnvPool"}


@dataclass(frozen=True)
class Facts:
    """`Facts` are what the store records about one finished experiment, or one variant of a sweep."""

    name: str
    settings: Mapping[str, Any]  # the effective ones
    manifests: Sequence[Manifest]

    def text(self, key: str) -> str:
        """Return a setting's value for a sentence, with commas in a large number and "and" in a list."""
        value = self.settings[key]
        if isinstance(value, list):
            return listed(map(format_setting, value))
        return f"{value:,}" if type(value) is int else format_setting(value)

    def has(self, asset: str) -> bool:
        """Say whether the result was made from an asset."""
        return any(manifest.asset == asset for manifest in self.manifests)

    def steps_played(self, section: str) -> str:
        """Return how many steps the PPO of a section played, which is its budget rounded down to whole updates."""
        per_update = self.settings[f"{section}.num_envs"] * self.settings[f"{section}.rollout_steps"]
        return counted(self.settings[f"{section}.total_steps"] // per_update * per_update, "step")

    def game(self) -> list[Part]:
        """Name the game in a sentence, and cite Craftax if it is that."""
        name = self.settings["env.name"]
        if name in CRAFTAX_GAMES or name in INSTRUCTION_GAMES:
            return [f"The game is {name}", CRAFTAX, ". "]
        if plugins.is_pinned(name):
            return [f"The game is {plugins.attribute_of(name)}, from the module {name.rpartition(':')[0]}. "]
        return [f"The game is {name}. "]

    def model(self, section: str) -> str:
        """Name the model that a section sets, with its revision."""
        model = self.settings[f"{section}.model"]
        for manifest in self.manifests:
            if model in manifest.locations:  # only the folder's name, since its path is no reader's business
                return f"{PurePath(manifest.locations[model]).name} (a local copy, {model})"
        revision = self.settings.get(f"{section}.revision")
        return f"{model} (revision {revision})" if revision else f"{model} (revision not recorded)"


def settings_paragraph(settings: Mapping[str, Any]) -> Paragraph:
    """List settings section by section, in as little room as they can have."""
    by_section = defaultdict(list)
    for key, value in settings.items():
        section = section_of(key)
        by_section[section].append(f"{key.removeprefix(f'{section}.')}={short_value(value)}")

    sentences = []
    for section, entries in by_section.items():
        opening = "" if section in settings else f"{section}: "  # `seed` is in no section
        sentences.append(f"{opening}{', '.join(entries)}. ")
    return Paragraph("Settings", sentences, is_fine_print=True)


def settings_table(settings: Mapping[str, Any]) -> TextTable:
    """List settings one in each row, by the keys that `--set` takes."""
    return TextTable(["setting", "value"], [[key, short_value(value)] for key, value in settings.items()], "ll")


def short_value(value: Any) -> str:
    """Format a setting's value for one line. A shipped template gets its name, and any other long text its hash."""
    shipped_name = _shipped_template_name(value)
    if shipped_name:
        return shipped_name
    if not _is_long(value):
        return format_setting(value)
    text = format_setting(value)
    return f"({len(text):,} characters, SHA-256 {hashlib.sha256(text.encode()).hexdigest()[:_HASH_LENGTH]})"


def long_values(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return in full the values that `short_value` only names."""
    texts = {key: format_setting(value) for key, value in settings.items()}
    return {key: text for key, text in texts.items() if text != short_value(settings[key])}


def _is_long(value: Any) -> bool:
    text = format_setting(value)
    return len(text) > _LONGEST_VALUE or "\n" in text


def _shipped_template_name(value: Any) -> str | None:
    if not isinstance(value, str) or "{" not in value:
        return None
    for name, path in BUILT_IN_TEMPLATES.items():
        if path.read_text("utf-8").strip() == value.strip():
            return name
    return None


def shared_settings(variants: Sequence[Facts]) -> dict[str, Any]:
    """Return the settings that have one value in every variant."""
    first, *others = variants
    return {
        key: value for key, value in first.settings.items() if all(other.settings.get(key) == value for other in others)
    }


def sweep_paragraph(variants: Sequence[Facts], *, is_grid: bool) -> Paragraph:
    """Say how a sweep's variants differ: by each key's values if they form a grid, and otherwise one by one."""
    shared = shared_settings(variants)
    varied_keys = dict.fromkeys(key for variant in variants for key in variant.settings if key not in shared)
    opening = f"We ran {counted(len(variants), 'variant')}, and this section describes the first. "
    if not varied_keys:
        return Paragraph("Sweep", [opening, "They differ in no setting that had an effect."])

    entries = []
    if is_grid:
        for key in varied_keys:
            values = dict.fromkeys(
                short_value(variant.settings[key]) for variant in variants if key in variant.settings
            )
            scope = "" if all(key in variant.settings for variant in variants) else ", where it applies"
            entries.append(f"{key} ({', '.join(values)}{scope})")
        return Paragraph("Sweep", [opening, f"They differ in {listed(entries)}."])

    for variant in variants:
        values_set = [f"{key}={short_value(variant.settings[key])}" for key in varied_keys if key in variant.settings]
        entries.append(f"{variant.name} has {', '.join(values_set) or 'only the shared settings'}. ")
    return Paragraph("Sweep", [opening, *entries])


def software_paragraph(variants: Sequence[Facts]) -> Paragraph:
    """Name the software, the hardware and the time that built the artifacts. One that variants share counts once."""
    manifests = distinct_manifests(variants)
    versions = library_versions(manifests)
    commits = dict.fromkeys(manifest.provenance.git_commit for manifest in manifests)
    short_commits = [commit[:_HASH_LENGTH] + commit[40:] for commit in commits if commit]  # which keeps `-dirty`

    craftline = f"We used Craftline {listed(versions.get('craftline', ['of an unknown version']))}"
    if short_commits:
        craftline += f" at commit {listed(short_commits)}"
    libraries = [
        f"{_LIBRARY_NAMES.get(library, library.capitalize())} {'/'.join(versions[library])}"
        for library in _libraries_used(variants)
        if library in versions
    ]
    software = f", with {listed(libraries)}. " if libraries else ". "
    return Paragraph("Software and compute", [craftline, CRAFTLINE, software, _compute_sentence(manifests)])


def distinct_manifests(variants: Sequence[Facts]) -> list[Manifest]:
    """Return the manifests of all the variants, with those that they share once."""
    return list({manifest.fingerprint: manifest for variant in variants for manifest in variant.manifests}.values())


def library_versions(manifests: Sequence[Manifest]) -> dict[str, list[str]]:
    """Return each library's versions, of which there are several if it was upgraded between two steps."""
    versions: dict[str, list[str]] = defaultdict(list)
    for manifest in manifests:
        for library, version in manifest.provenance.libraries.items():
            if version not in versions[library]:
                versions[library].append(version)
    return dict(versions)


def _libraries_used(variants: Sequence[Facts]) -> list[str]:
    """Choose the libraries to name. A manifest records all that were installed, whether they ran or not."""
    libraries = ["python", "jax", "torch"]
    for variant in variants:
        game = variant.settings.get("env.name", "")
        if game in CRAFTAX_GAMES or game in INSTRUCTION_GAMES:
            libraries.append("craftax")
        elif not is_jax(game):
            is_main_study = variant.has("awr_policy")  # which plays no game through envpool
            libraries.append("gymnasium" if is_main_study or is_gymnasium_game(game) else "envpool")

        backends = {value for key, value in variant.settings.items() if key.endswith(".backend")}
        if "transformers" in backends or "clip.encoder.model" in variant.settings or variant.has("untrained_states"):
            libraries.append("transformers")
        if "vllm" in backends:
            libraries.append("vllm")
    return list(dict.fromkeys(libraries))


def seconds_by_hardware(manifests: Sequence[Manifest]) -> dict[str, float]:
    """Add up the steps' times, by the GPU that each had, or else by its processor."""
    seconds: dict[str, float] = defaultdict(float)
    for manifest in manifests:
        provenance = manifest.provenance
        gpus = sorted(set(provenance.devices.values()) - {"cpu"})
        if gpus:
            hardware = listed(gpus)
        elif provenance.processor:
            hardware = f"CPU ({provenance.processor})"
        else:
            hardware = "a CPU whose model was not recorded" if provenance.devices else "unrecorded hardware"
        seconds[hardware] += manifest.timings.seconds
    return dict(seconds)


def _compute_sentence(manifests: Sequence[Manifest]) -> str:
    by_asset: Counter[str] = Counter()
    for manifest in manifests:
        by_asset.update({manifest.asset: manifest.timings.seconds})
    total = sum(by_asset.values()) or 1
    shares = [f"{asset} {seconds / total:.0%}" for asset, seconds in by_asset.most_common(_COSTLIEST_ASSETS)]

    times = [f"{_duration(seconds)} on {hardware}" for hardware, seconds in seconds_by_hardware(manifests).items()]
    sentence = f"Added up, the steps took {listed(times)}: {', '.join(shares)}."
    if any(_asks_a_server(manifest) for manifest in manifests):
        sentence += " That leaves out the hardware of the model's server."
    return sentence


def _asks_a_server(manifest: Manifest) -> bool:
    backends = [value for key, value in flatten(manifest.settings).items() if key.endswith(".backend")]
    return any(backend in SERVED_BACKENDS for backend in backends)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:,.1f} h"


def intervals_sentence(confidence: str, axes: str) -> str:
    """Say how the one comparison makes an interval. `axes` are the things that were drawn, such as "seeds"."""
    return (
        f"Intervals are {confidence} Student intervals from a crossed random-effects model of {axes}, with "
        "Satterthwaite's degrees of freedom and floors for small samples. Differences are paired on the same axes. "
    )
