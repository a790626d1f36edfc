"""Sentences that the page and the terminal share."""

from collections.abc import Mapping
from typing import Any


def power_sentence(summary: Mapping[str, Any]) -> str:
    if (effect := summary["detectable_effect"]) is None:
        return ""
    units = {"seeds": "training seeds", "episodes": "episodes"}
    best, other = (
        (f"{study[study['more']]} {units[study['more']]}", _figure(study["detectable_effect"]))
        for study in summary["larger_studies"]
    )
    return (
        f"A true lead of {_figure(effect)} over every comparison that ran would be found four times in five. "
        f"More {units[summary['larger_studies'][0]['more']]} would shrink that most: "
        f"to {best[1]} with {best[0]}, against {other[1]} with {other[0]}."
    )


def _figure(value: float) -> str:
    """Two decimals, unless that would show a small number as zero."""
    return format(value, ".2g" if value < 0.005 else ".2f")
