"""What Dagster's UI shows beside each materialisation."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dagster as dg

from ops.evaluation.results import Results
from ops.evaluation.settings import VIDEO
from ops.llm.labels.files import GENERATIONS
from ops.llm.text.settings import FRAMES, PROMPTS
from ops.policies.card import CURVES
from ops.probes.settings import PROBES
from ops.report.plots import frame_image, histogram, interval_plot, likelihood_plot, ppo_plot
from ops.report.settings import PAGE, SUMMARY
from ops.studies.skills.plots import success_plot
from ops.studies.skills.record import SkillRecord
from resources.store.arrays import StoredArray
from resources.store.artifact import Artifact
from resources.store.tables import read_table

Metadata = dict[str, dg.MetadataValue[Any] | str | int | float | None]


def metadata_of(artifact: Artifact) -> Metadata:
    manifest = artifact.manifest
    extras = _EXTRAS[manifest.asset](artifact) if manifest.asset in _EXTRAS else {}
    return {
        "path": dg.MetadataValue.path(artifact.path),
        "fingerprint": manifest.fingerprint,
        "bytes": sum(entry.size for entry in manifest.files.values()),
        "build_seconds": round(manifest.timings.seconds, 2),
        "host": manifest.provenance.host,
        **manifest.summary,
        **extras,
        "settings": dg.MetadataValue.json(manifest.settings),
    }


def job_metadata(about: dict[str, Any]) -> Metadata:
    return {key: dg.MetadataValue.path(value) if isinstance(value, Path) else value for key, value in about.items()}


def _image(data_uri: str) -> dg.MetadataValue[Any]:
    return dg.MetadataValue.md(f"![plot]({data_uri})")


def _verbatim(text: str) -> dg.MetadataValue[Any]:
    # A longer fence than any in the text, so that it stays text.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return dg.MetadataValue.md(f"{fence}text\n{text}\n{fence}")


def _ppo_policy(artifact: Artifact) -> Metadata:
    return {"curves": _image(ppo_plot({artifact.manifest.settings.get("arm", "ppo"): [read_table(artifact, CURVES)]}))}


def _prompts(artifact: Artifact) -> Metadata:
    prompts = read_table(artifact, PROMPTS)["prompt"]
    middle = len(prompts) // 2
    metadata: Metadata = {"sample_prompt": _verbatim(prompts[middle])}
    if f"{FRAMES}/zarr.json" in artifact:
        metadata["sample_frame"] = _image(frame_image(StoredArray(artifact, FRAMES)[middle : middle + 1][0]))
    return metadata


def _generations(artifact: Artifact) -> Metadata:
    texts = read_table(artifact, GENERATIONS)["text"]
    return {"sample_generation": _verbatim(texts[len(texts) // 2])}


def _awr_policy(artifact: Artifact) -> Metadata:
    return {"curves": _image(likelihood_plot(read_table(artifact, CURVES)))}


def _evaluation(artifact: Artifact) -> Metadata:
    results = Results.read(artifact)
    return {
        "returns": _image(histogram(results.returns.tolist(), "return")),
        "achievement_rates": dg.MetadataValue.json(results.achievement_rates),
    }


def _skill(artifact: Artifact) -> Metadata:
    record = SkillRecord.read(artifact)
    metadata: Metadata = {"code": _verbatim(record.validations[-1].code)} if record.validations else {}
    if CURVES in artifact:
        metadata["curves"] = _image(success_plot(record, read_table(artifact, CURVES)))
    return metadata


def _page(artifact: Artifact) -> Metadata:
    return {"page": dg.MetadataValue.path(artifact.path / PAGE)}


def _report(artifact: Artifact) -> Metadata:
    summary = artifact.read_json(SUMMARY)
    return _page(artifact) | {"returns": _image(interval_plot(summary["arms"] | summary["references"], "mean return"))}


_EXTRAS: dict[str, Callable[[Artifact], Metadata]] = {
    "ppo_policy": _ppo_policy,
    "prompts": _prompts,
    "generations": _generations,
    "probes": lambda artifact: {"scores": dg.MetadataValue.json(artifact.read_json(PROBES)["targets"])},
    "awr_policy": _awr_policy,
    "online_policy": _ppo_policy,
    "video": lambda artifact: {"gif": dg.MetadataValue.path(artifact.path / VIDEO)},
    "evaluation": _evaluation,
    "report": _report,
    "skill": _skill,
    "skills_report": _page,
    "clip_report": _page,
    "preferences_report": _page,
}
