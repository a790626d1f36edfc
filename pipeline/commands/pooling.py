"""Finding the variants of a sweep that differ in `seed` alone, and pooling them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from assets.experiment.sweeps import mixes_of, name_of, variants_of
from assets.settings import Experiment

if TYPE_CHECKING:
    from ops.evaluation.results import ByPlayer


def seed_groups(experiment: Experiment) -> dict[str, list[Experiment]]:
    """One for each mix of the other swept keys. Imported data is the same whatever the seed, and so has none."""
    groups = defaultdict(list)
    for mix, variant in zip(mixes_of(experiment), variants_of(experiment), strict=True):
        if variant.study == "main" and variant.dataset.is_played:
            others = {key: value for key, value in mix.items() if key != "seed"}
            groups[name_of(experiment.name, others)].append(variant)
    return {name: variants for name, variants in groups.items() if len(variants) > 1}


def pooled_verdicts(experiment: Experiment, finished: Mapping[str, "ByPlayer"]) -> dict[str, dict[str, Any]]:
    """For each group with two or more variants that are `finished`."""
    from ops.report.summary import pooled_verdict

    verdicts = {}
    for name, variants in seed_groups(experiment).items():
        if len(studies := [finished[variant.name] for variant in variants if variant.name in finished]) > 1:
            retrains = variants[0].dataset.played_by != "player" and not variants[0].ppo.checkpoint
            verdicts[name] = pooled_verdict(
                studies, retrains_teacher=retrains, under=variants[0].evaluation.verdict_under
            )
    return verdicts
