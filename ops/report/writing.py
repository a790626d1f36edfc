"""Every study's report is written here: `summary.json`, and a page that ends with its settings and its lineage.

MLflow and `craftline results` gather the settings behind an artifact in the same way.

An *artifact* is the stored output of one partition of an asset, and its *recipe* is the settings that shaped it. The
*lineage* is the report's *ancestors*: all the artifacts that it was made from. A *labeller* is a model that makes
*labels*, the vectors that some agents read. Agents that serve as controls have labellers of their own.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ops.algorithms.settings import STEP_KEYS
from ops.display.pages import render_page
from ops.job import Job
from ops.llm.labels.settings import LabellerSpec
from ops.policies.arms import LABEL_SOURCES, MODEL, LabelSource, labels_of
from ops.report.effective_settings import effective_settings, format_setting
from ops.report.settings import PAGE, SUMMARY
from ops.settings import Settings, flatten
from resources.files import write_json
from resources.runtime.addresses import without_passwords
from resources.store.artifact import Artifact
from resources.store.lineage import Ancestor, lineage

InputsByAsset = Callable[[str], list[Artifact]]
"""Such a function takes the name of an asset, and returns those of a report's inputs that belong to it."""


def write_report(job: Job[Settings], template: str, summary: Mapping[str, Any], **values: Any) -> None:
    """Write `summary` as JSON, and render the page from `template`, whose path is relative to `ops`.

    The template gets `values`, the `summary`, the report's `ancestors`, and their recipes as flat `settings`. Its
    `effective_settings` are those that had an effect, under their names in an experiment file.
    """
    write_json(job.output / SUMMARY, summary)

    ancestors = sorted(lineage(job.store, job.inputs), key=lambda ancestor: job.asset_order.index(ancestor.ref.asset))
    manifests = [artifact.manifest for _, artifact in ancestors if artifact]
    page = render_page(
        template,
        summary=summary,
        ancestors=ancestors,
        settings=merged_settings(ancestors),
        effective_settings=effective_settings(manifests, job.recipe_types, job.store, job.recipe),
        format_setting=format_setting,
        **values,
    )
    (job.output / PAGE).write_text(page, "utf-8")


def merged_settings(ancestors: Iterable[Ancestor], labels: LabelSource = MODEL) -> dict[str, Any]:
    """Merge the recipes of several artifacts into flat settings, where a later artifact's value wins.

    The keys of `labeller` come only from artifacts that use `labels`, so a control's labeller never hides the model's.
    """
    merged: dict[str, Any] = {}
    for ref, artifact in ancestors:
        if artifact is None or ref.asset.startswith("imported"):
            continue
        settings = used_settings(artifact.manifest.settings)
        if _uses_other_labels(ref.asset, settings, labels):
            settings = {key: value for key, value in settings.items() if not key.startswith("labeller.")}
        merged |= settings
    return merged


def _uses_other_labels(asset: str, settings: Mapping[str, Any], labels: LabelSource) -> bool:
    """Tell whether an artifact holds labels from another source, or belongs to a player that reads such labels."""
    for source in LABEL_SOURCES:
        if source is not labels and asset in (source.states, source.stats):
            return True
    player = settings.get("arm") or settings.get("player") or ""
    return labels_of(player) not in (None, labels)


def used_settings(recipe: dict[str, Any]) -> dict[str, Any]:
    """Flatten a stored recipe, without passwords, a model that no back end loads, or what SAC and Rainbow ignore."""
    settings = flatten(recipe)
    for key, value in settings.items():
        if isinstance(value, str):
            settings[key] = without_passwords(value)  # older homes may hold one
    if _has_no_model(recipe.get("labeller")):
        del settings["labeller.model"]
    if not any(key.startswith(("sac.", "rainbow.")) for key in settings):
        return settings

    used_ppo_keys = [f"ppo.{key}" for key in STEP_KEYS]
    if settings["arm"] == "rainbow":
        used_ppo_keys.append("ppo.gamma")
    return {key: value for key, value in settings.items() if key in used_ppo_keys or not key.startswith("ppo.")}


def _has_no_model(labeller: Mapping[str, Any] | None) -> bool:
    """Say whether a stored labeller has a `model` only because the key has a default, as with a user's own back end."""
    if not labeller or "model" not in labeller:
        return False
    return "model" in LabellerSpec.model_construct(**labeller).unused_keys()
