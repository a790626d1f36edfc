"""The `clip_report` asset."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ops.display.pages import data_uri, picture_uri
from ops.display.plot import Plot, estimates
from ops.evaluation.settings import EPISODES
from ops.job import Job
from ops.policies.arms import player_of, seed_of
from ops.policies.card import CURVES
from ops.randomness import generator_for
from ops.report.plots import bands_plot, draw_bands
from ops.report.writing import Inputs, write_report
from ops.settings import Settings
from ops.studies.clip.clip_evaluation import conditions, film_name, filmed_conditions, hashes_of, shares_seen
from ops.studies.clip.clip_states import FACTS
from ops.studies.clip.envs import disturb
from ops.studies.clip.settings import CLEAN, LATENTS, MEASURES, SEEN, STATES, WORLDS, Robustness
from ops.studies.clip.summary import Run, summarise
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tables import read_table
from resources.store.tensors import read_tensors


def build(job: Job[Settings]) -> Summary:
    runs: defaultdict[str, list[Run]] = defaultdict(list)
    films: dict[str, dict[str, str]] = {}
    robustness = Robustness(**job.all("clip_evaluation")[0].manifest.settings["robustness"])
    states = job.one("clip_states")
    probed = read_tensors(states, STATES)
    worlds = read_table(job.all("clip_evaluation")[0], WORLDS)
    measured = {"starts": worlds["start"].to_numpy(), **_held_out(states, probed)}
    for policy, evaluation, latents in zip(
        *map(job.all, ("clip_policy", "clip_evaluation", "clip_latents")), strict=True
    ):
        episodes = read_table(evaluation, EPISODES).group_by("condition", maintain_order=True)
        arm = player_of(policy.manifest.partition)
        runs[arm].append(
            Run(
                curves=read_table(policy, CURVES),
                returns={name: own.sort("world")["return"].to_numpy() for (name,), own in episodes},
                random=read_table(evaluation, WORLDS)["random_return"].to_numpy(),
                latents=read_tensors(latents, LATENTS)["latents"],
                measures=latents.read_json(MEASURES),
                overlap=shares_seen(measured, read_tensors(evaluation, SEEN)),
            )
        )
        if arm not in films:
            films[arm] = {
                c: data_uri(evaluation.read_bytes(film_name(c)), "gif") for c in filmed_conditions(robustness)
            }
    seeds = list(dict.fromkeys(seed_of(policy.manifest.partition) for policy in job.all("clip_policy")))
    counts = {"states": states.manifest.summary, "distinct_starts": worlds["start"].n_unique()}
    summary: dict[str, Any] = summarise(runs, seeds) | counts

    frame = probed["observations"][:1, ..., -3:]
    samples = {
        name: picture_uri(disturb(frame, disturbance, [generator_for("sample frame")])[0])
        for name, disturbance in conditions(robustness).items()
    }
    write_report(
        job,
        "studies/clip/page.html.jinja",
        summary,
        figures=plots_of(summary, job.all),
        samples=samples,
        films=films,
        robustness=robustness,
    )
    return {"verdict": summary["verdict"], **{arm: row["clean"]["mean"] for arm, row in summary["arms"].items()}}


def plots_of(summary: dict[str, Any], inputs: Inputs) -> dict[str, Plot]:
    robustness = Robustness(**inputs("clip_evaluation")[0].manifest.settings["robustness"])
    curves = {arm: row["curve"] for arm, row in summary["arms"].items()}
    return {
        "learning": bands_plot(curves, "step", "environment steps", "return of training episodes"),
        "robustness": _robustness_plot(summary["arms"], robustness),
    }


def _held_out(states: Artifact, probed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Hashes of the `frames` and `targets` of the states that retrieval is measured on."""
    frames = targets = hashes_of(probed["observations"][..., -3:])
    if states.manifest.settings["alignment"]["target"] == "text":
        targets = hashes_of(read_table(states, FACTS)["description"])
    return {"frames": frames[~probed["is_used"]], "targets": targets[~probed["is_used"]]}


def _robustness_plot(arms: Mapping[str, Any], settings: Robustness) -> Plot:
    figure = Figure((8.5, 3.2), layout="constrained")
    labels = (CLEAN, *settings.severities)
    panels = figure.subplots(1, len(settings.kinds), squeeze=False)[0]
    for axes, kind in zip(panels, settings.kinds, strict=True):
        names = (CLEAN, *(f"{kind}/{severity}" for severity in settings.severities))
        series = {arm: [{"at": n, **row["returns"][name]} for n, name in enumerate(names)] for arm, row in arms.items()}
        lines = draw_bands(axes, series, "at")
        axes.set_xticks(range(len(labels)), labels, rotation=60, fontsize=8)
        axes.set_title(kind, fontsize=10)
        axes.tick_params(labelleft=axes is panels[0])
    limits = np.array([axes.get_ylim() for axes in panels])
    for axes in panels:
        axes.set_ylim(limits.min(), limits.max())
    panels[0].set_ylabel("mean return")
    figure.legend(lines, arms, loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    rows = (({"arm": arm, "condition": name}, own) for arm, row in arms.items() for name, own in row["returns"].items())
    return Plot(figure, estimates(rows))
