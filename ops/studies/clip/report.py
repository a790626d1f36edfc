"""The `clip_report` asset gives the verdict on robustness, with curves, probes, sample frames and videos.

Its `summary.json` is a `ClipSummary`. The numbers in it are worked out by `summary.py`.

An *arm* is one agent of the comparison, with a policy for each training seed. A *condition* is a way of disturbing its
evaluation, such as `noise/mild`, or `clean` for none. A *target* is a frozen encoder's embedding of a state, and
*retrieval* is how often a policy's latent picks out the right one, for states that were *held out* of that training.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from ops.display.pages import data_uri, picture_uri
from ops.display.plot import Plot, PlotStyle, estimates_table
from ops.evaluation.settings import EPISODES
from ops.job import Job
from ops.policies.arms import player_of, seed_of
from ops.policies.card import CURVES
from ops.randomness import generator_for
from ops.report.plots import bands_plot, draw_bands
from ops.report.writing import InputsByAsset, write_report
from ops.settings import Settings
from ops.studies.clip.clip_evaluation import conditions_of, filmed_conditions, short_hashes, video_name
from ops.studies.clip.envs import disturb, newest_frame
from ops.studies.clip.results import ClipArmResult, ClipSummary
from ops.studies.clip.settings import CLEAN, FACTS, LATENTS, MEASURES, SEEN, STATES, WORLDS, Robustness
from ops.studies.clip.summary import PolicyResults, compare_arms
from resources.store.artifact import Artifact
from resources.store.manifest import Summary
from resources.store.tables import read_table
from resources.store.tensors import read_tensors


def build(job: Job[Settings]) -> Summary:
    """Write the report's summary and its page, and return the verdict with each arm's clean return."""
    evaluations = job.all("clip_evaluation")
    states = job.one("clip_states")
    state_tensors = read_tensors(states, STATES)
    start_hashes = read_table(evaluations[0], WORLDS)["start"]  # the worlds are the same for every policy
    tested_hashes = {"starts": start_hashes.to_numpy(), **_held_out_hashes(states, state_tensors)}

    policies_by_arm = defaultdict(list)
    policies = job.all("clip_policy")
    for policy, evaluation, latents in zip(policies, evaluations, job.all("clip_latents"), strict=True):
        arm = player_of(policy.manifest.partition)
        policies_by_arm[arm].append(_read_results(policy, evaluation, latents, tested_hashes))
    seeds = list(dict.fromkeys(seed_of(policy.manifest.partition) for policy in policies))

    summary: ClipSummary = {
        **compare_arms(policies_by_arm, seeds),
        "states": states.manifest.summary,
        "distinct_starts": start_hashes.n_unique(),
    }
    robustness = _robustness_of(evaluations[0])
    write_report(
        job,
        "studies/clip/page.html.jinja",
        summary,
        figures=plots_of(summary, job.all),
        samples=_sample_frames(newest_frame(state_tensors["observations"][0]), robustness),
        videos=_videos_by_arm(evaluations, robustness),
        robustness=robustness,
    )
    clean_returns = {arm: result["clean"]["mean"] for arm, result in summary["arms"].items()}
    return {"verdict": summary["verdict"], **clean_returns}


def _robustness_of(evaluation: Artifact) -> Robustness:
    return Robustness(**evaluation.manifest.settings["robustness"])


def _read_results(
    policy: Artifact, evaluation: Artifact, latents: Artifact, tested_hashes: Mapping[str, np.ndarray]
) -> PolicyResults:
    returns = {}
    for (condition,), episodes in read_table(evaluation, EPISODES).group_by("condition", maintain_order=True):
        returns[condition] = episodes.sort("world")["return"].to_numpy()
    return PolicyResults(
        curves=read_table(policy, CURVES),
        returns=returns,
        random_returns=read_table(evaluation, WORLDS)["random_return"].to_numpy(),
        latents=read_tensors(latents, LATENTS)["latents"],
        measures=latents.read_json(MEASURES),
        overlap=shares_seen(tested_hashes, read_tensors(evaluation, SEEN)),
    )


def _held_out_hashes(states: Artifact, state_tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return hashes of the `frames` and the `targets` of the states that retrieval is measured on."""
    frame_hashes = short_hashes(newest_frame(state_tensors["observations"]))
    if states.manifest.settings["alignment"]["target"] == "text":
        target_hashes = short_hashes(read_table(states, FACTS)["description"])
    else:
        target_hashes = frame_hashes
    is_held_out = ~state_tensors["is_used"]
    return {"frames": frame_hashes[is_held_out], "targets": target_hashes[is_held_out]}


def shares_seen(
    tested_hashes: Mapping[str, np.ndarray], training_hashes: Mapping[str, np.ndarray]
) -> dict[str, float | None]:
    """Return, for each kind of hash, the share of those tested on that training saw, or None if there are none."""
    shares = {}
    for name, hashes in tested_hashes.items():
        shares[name] = float(np.isin(hashes, training_hashes[name]).mean()) if len(hashes) else None
    return shares


def _sample_frames(frame: np.ndarray, robustness: Robustness) -> dict[str, str]:
    """Return one (H, W, 3) frame as it looks under each condition, as data URIs."""
    samples = {}
    for condition, disturbance in conditions_of(robustness).items():
        [disturbed] = disturb(frame[None], disturbance, [generator_for("sample frame")])
        samples[condition] = picture_uri(disturbed)
    return samples


def _videos_by_arm(evaluations: Sequence[Artifact], robustness: Robustness) -> dict[str, dict[str, str]]:
    """Return the videos of each arm's first seed, by condition, as data URIs."""
    videos = {}
    for evaluation in evaluations:
        arm = player_of(evaluation.manifest.partition)
        if arm not in videos:
            videos[arm] = {
                condition: data_uri(evaluation.read_bytes(video_name(condition)), "gif")
                for condition in filmed_conditions(robustness)
            }
    return videos


def plots_of(summary: ClipSummary, inputs: InputsByAsset) -> dict[str, Plot]:
    """Return the report's plots by name: each arm's return along training, and under each disturbance."""
    curves = {arm: result["curve"] for arm, result in summary["arms"].items()}
    return {
        "learning": bands_plot(curves, "step", "environment steps", "return of training episodes"),
        "robustness": _robustness_plot(summary["arms"], _robustness_of(inputs("clip_evaluation")[0])),
    }


def _robustness_plot(arms: Mapping[str, ClipArmResult], robustness: Robustness) -> Plot:
    """Plot each arm's return against severity, with a panel for each kind of disturbance, all on one scale."""
    tick_labels = (CLEAN, *robustness.severities)

    def draw(style: PlotStyle) -> Figure:
        across = style.panels_across(len(robustness.kinds), most=5, least_width=1.1)
        down = math.ceil(len(robustness.kinds) / across)
        figure = style.figure(15 * down)
        for panel, kind in enumerate(robustness.kinds):
            axes = figure.add_subplot(down, across, panel + 1)
            conditions = (CLEAN, *(f"{kind}/{severity}" for severity in robustness.severities))
            series = {}
            for arm, result in arms.items():
                series[arm] = [{"tick": tick, **result["returns"][name]} for tick, name in enumerate(conditions)]
            lines = draw_bands(axes, series, "tick")
            axes.set_xticks(range(len(tick_labels)), tick_labels, rotation=90)
            axes.set_title(kind)
            axes.tick_params(labelleft=panel % across == 0)

        limits = np.array([axes.get_ylim() for axes in figure.axes])
        for axes in figure.axes:
            axes.set_ylim(limits.min(), limits.max())
        figure.supylabel("mean return")
        style.add_legend(figure, dict(zip(arms, lines, strict=True)))
        return figure

    rows = []
    for arm, result in arms.items():
        for condition, estimate in result["returns"].items():
            rows.append(({"arm": arm, "condition": condition}, estimate))
    return Plot(draw, estimates_table(rows))
