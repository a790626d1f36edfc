"""What every study's report has: `summary.json`, and a page that ends with its lineage."""

from collections.abc import Callable, Iterable
from typing import Any

from ops.algorithms.settings import STEP_KEYS
from ops.display.pages import render_page
from ops.job import Job
from ops.policies.arms import LABEL_SOURCES, MODEL, LabelSource, labels_of
from ops.report.settings import PAGE, SUMMARY
from ops.settings import Settings, flatten
from resources.files import write_json
from resources.runtime.addresses import without_passwords
from resources.store.artifact import Artifact
from resources.store.lineage import Ancestor, lineage

Inputs = Callable[[str], list[Artifact]]
"""A report's, by asset."""

# These differ by partition, or are too long to show. The other settings are the same throughout an experiment.
_LEFT_OUT = (
    *("shard", "arm", "player", "training_seed", "label_width", "labeller", "llm.examples", "world", "steps"),
    *("number", "module", "authoring", "alignment", "encoder", "ppg", "rainbow", "resume"),
    *("sac", "feedback", "judge", "direct", "values_every", "env.wordings"),
)


def write_report(job: Job[Settings], template: str, summary: dict[str, Any], **values: Any) -> None:
    write_json(job.output / SUMMARY, summary)
    ancestors = sorted(lineage(job.store, job.inputs), key=lambda ancestor: job.asset_order.index(ancestor.ref.asset))
    settings = {
        key: value
        for key, value in merged_settings(ancestors).items()
        if key not in _LEFT_OUT and not key.startswith(("network", "other_game.", "authoring.templates", "condition."))
    }
    page = render_page(template, summary=summary, ancestors=ancestors, settings=settings, **values)
    (job.output / PAGE).write_text(page, "utf-8")


def used_settings(recipe: dict[str, Any]) -> dict[str, Any]:
    """Flat. With SAC or Rainbow, most `ppo` keys are unused defaults."""
    own = flatten(recipe)
    for key, value in own.items():
        if isinstance(value, str):
            own[key] = without_passwords(value)  # older homes may hold one
    if any(key.startswith(("sac.", "rainbow.")) for key in own):
        used = [f"ppo.{key}" for key in (*STEP_KEYS, *["gamma"] * (own["arm"] == "rainbow"))]
        return {key: value for key, value in own.items() if key in used or not key.startswith("ppo.")}
    return own


def merged_settings(ancestors: Iterable[Ancestor], labels: LabelSource = MODEL) -> dict[str, Any]:
    """Flat. A later artifact's value wins, but the labeller is always that of `labels`."""
    others = [asset for source in LABEL_SOURCES if source is not labels for asset in (source.states, source.stats)]
    settings: dict[str, Any] = {}
    for ref, artifact in ancestors:
        own = used_settings(artifact.manifest.settings) if artifact and not ref.asset.startswith("imported") else {}
        if ref.asset in others or labels_of(own.get("arm") or own.get("player") or "") not in (None, labels):
            own = {key: value for key, value in own.items() if not key.startswith("labeller.")}
        settings |= own
    return settings
