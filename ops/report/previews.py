"""Dagster's UI shows these previews beside each materialisation. An asset's declaration names its own.

Each preview function takes the *artifact*, which is the folder that the materialisation stored. A *checkpoint* is an
artifact with a trained policy, and a *shard* is one with a piece of the dataset. A *player* is an evaluated agent. A
*probe* is a linear model that reads facts about the game from a language model's hidden states.
"""

import re
from typing import Any

from ops.display.plot import Plot
from ops.evaluation.results import Results
from ops.evaluation.settings import VIDEO
from ops.llm.labels.settings import GENERATIONS, WRITINGS
from ops.llm.text.settings import FRAMES, PROMPTS
from ops.policies.card import CURVES
from ops.probes.settings import PROBES
from ops.report.plots import frame_image, histogram, interval_plot, likelihood_plot, ppo_plot
from ops.report.settings import SUMMARY
from resources.store.arrays import StoredArray
from resources.store.artifact import Artifact
from resources.store.tables import read_table

Preview = dict[str, Any]
"""A preview is Dagster metadata. Each value is a number, text, `Markdown`, a `Path`, or a dictionary shown as JSON."""


class Markdown(str):
    """`Markdown` is text that the UI renders, where it would show a plain string as it is."""


def as_image(image: Plot | str) -> Markdown:
    """Show a plot, or an image's data URI, as Markdown."""
    return Markdown(f"![plot]({image})")


def as_verbatim(text: str) -> Markdown:
    """Show text in a code block, whose fence is longer than any run of backticks in it, so that it stays text."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return Markdown(f"{fence}text\n{text}\n{fence}")


def ppo_curves(artifact: Artifact) -> Preview:
    """Preview a checkpoint that PPO trained by its training curves. An imported one has none."""
    if CURVES not in artifact:
        return {}
    arm = artifact.manifest.settings.get("arm", "ppo")
    return {"curves": as_image(ppo_plot({arm: [read_table(artifact, CURVES)]}))}


def sample_prompt(artifact: Artifact) -> Preview:
    """Preview a shard of prompts by its middle one, with its frame if it has frames."""
    prompts = read_table(artifact, PROMPTS)["prompt"]
    middle = len(prompts) // 2
    preview: Preview = {"sample_prompt": as_verbatim(prompts[middle])}
    if f"{FRAMES}/zarr.json" in artifact:
        [frame] = StoredArray(artifact, FRAMES)[middle : middle + 1]
        preview["sample_frame"] = as_image(frame_image(frame))
    return preview


def sample_writing(artifact: Artifact) -> Preview:
    """Preview a shard of the writer's replies by its middle one, with the part of it that is read."""
    table = read_table(artifact, WRITINGS)
    middle = table.row(len(table) // 2, named=True)
    return {"sample_reply": as_verbatim(middle["reply"]), "sample_text": as_verbatim(middle["text"])}


def sample_generation(artifact: Artifact) -> Preview:
    """Preview a shard of the model's generations by its middle one."""
    texts = read_table(artifact, GENERATIONS)["text"]
    return {"sample_generation": as_verbatim(texts[len(texts) // 2])}


def awr_curves(artifact: Artifact) -> Preview:
    """Preview a checkpoint that was trained offline by its training and held-out curves."""
    return {"curves": as_image(likelihood_plot(read_table(artifact, CURVES)))}


def episode_returns(artifact: Artifact) -> Preview:
    """Preview an evaluation by a histogram of its returns, and its achievement rates."""
    results = Results.read(artifact)
    return {
        "returns": as_image(histogram(results.returns.tolist(), "return")),
        "achievement_rates": results.achievement_rates,
    }


def mean_returns(artifact: Artifact) -> Preview:
    """Preview a report by each player's mean return, with its interval."""
    summary = artifact.read_json(SUMMARY)
    return {"returns": as_image(interval_plot(summary["arms"] | summary["references"], "mean return"))}


def probe_scores(artifact: Artifact) -> Preview:
    """Preview the probes by their scores on each target."""
    return {"scores": artifact.read_json(PROBES)["targets"]}


def gif(artifact: Artifact) -> Preview:
    """Preview a video by the path of its GIF."""
    return {"gif": artifact.path / VIDEO}
