"""What Dagster's UI shows beside each materialisation."""

import re
from typing import Any

from ops.display.plot import Plot
from ops.evaluation.results import Results
from ops.evaluation.settings import VIDEO
from ops.llm.labels.settings import GENERATIONS
from ops.llm.text.settings import FRAMES, PROMPTS
from ops.policies.card import CURVES
from ops.probes.settings import PROBES
from ops.report.plots import frame_image, histogram, interval_plot, likelihood_plot, ppo_plot
from ops.report.settings import SUMMARY
from resources.store.arrays import StoredArray
from resources.store.artifact import Artifact
from resources.store.tables import read_table

Preview = dict[str, Any]
"""Each value is a number, text, `Markdown`, a `Path`, or a dictionary to show as JSON."""


class Markdown(str):
    """Text that the UI renders."""


def as_image(image: Plot | str) -> Markdown:
    """Of a plot, or a data URI."""
    return Markdown(f"![plot]({image})")


def as_verbatim(text: str) -> Markdown:
    # A longer fence than any in the text, so that it stays text.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return Markdown(f"{fence}text\n{text}\n{fence}")


def ppo_curves(artifact: Artifact) -> Preview:
    if CURVES not in artifact:  # it was imported
        return {}
    return {
        "curves": as_image(ppo_plot({artifact.manifest.settings.get("arm", "ppo"): [read_table(artifact, CURVES)]}))
    }


def sample_prompt(artifact: Artifact) -> Preview:
    prompts = read_table(artifact, PROMPTS)["prompt"]
    middle = len(prompts) // 2
    shown: Preview = {"sample_prompt": as_verbatim(prompts[middle])}
    if f"{FRAMES}/zarr.json" in artifact:
        shown["sample_frame"] = as_image(frame_image(StoredArray(artifact, FRAMES)[middle : middle + 1][0]))
    return shown


def sample_generation(artifact: Artifact) -> Preview:
    texts = read_table(artifact, GENERATIONS)["text"]
    return {"sample_generation": as_verbatim(texts[len(texts) // 2])}


def awr_curves(artifact: Artifact) -> Preview:
    return {"curves": as_image(likelihood_plot(read_table(artifact, CURVES)))}


def episode_returns(artifact: Artifact) -> Preview:
    results = Results.read(artifact)
    return {
        "returns": as_image(histogram(results.returns.tolist(), "return")),
        "achievement_rates": results.achievement_rates,
    }


def mean_returns(artifact: Artifact) -> Preview:
    summary = artifact.read_json(SUMMARY)
    return {"returns": as_image(interval_plot(summary["arms"] | summary["references"], "mean return"))}


def probe_scores(artifact: Artifact) -> Preview:
    return {"scores": artifact.read_json(PROBES)["targets"]}


def gif(artifact: Artifact) -> Preview:
    return {"gif": artifact.path / VIDEO}
