"""Sentences that the page and the terminal share."""

from collections.abc import Mapping
from typing import Any


def power_sentence(summary: Mapping[str, Any], seeds: str = "training seeds") -> str:
    """`seeds` says what the rows of the study's tables are."""
    if (effect := summary["detectable_effect"]) is None:
        return ""
    units = {"seeds": seeds, "episodes": "episodes"}
    best, other = (
        (f"{study[study['more']]} {units[study['more']]}", _figure(study["detectable_effect"]))
        for study in summary["larger_studies"]
    )
    return (
        f"A true gain of {_figure(effect)} would be found four times in five. "
        f"More {units[summary['larger_studies'][0]['more']]} would shrink that most: "
        f"to {best[1]} with {best[0]}, against {other[1]} with {other[0]}."
    )


def _figure(value: float) -> str:
    """Two decimals, unless that would show a small number as zero."""
    return format(value, ".2g" if value < 0.005 else ".2f")
