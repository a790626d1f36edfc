"""The CLIP report, as text for the terminal."""

from typing import Any

from ops.display.text import spread, table


def results_table(summary: dict[str, Any]) -> str:
    measures = {
        "clean": "clean return",
        "disturbed": "disturbed return",
        "absolute_drop": "drop",
        "drop": "relative drop",
        "retrieval": "retrieval",
    }
    compared = {"drop_differences": "in drop", "differences": "in disturbed return"}
    rows = [(name, *(spread(arm.get(key)) for key in measures)) for name, arm in summary["arms"].items()]
    rows += [(name, spread(row), *"-" * (len(measures) - 1)) for name, row in summary.get("references", {}).items()]
    differences = [
        (name, *(spread(summary.get(key, {}).get(name)) for key in compared)) for name in summary["differences"]
    ]
    parts = [table(("arm", *measures.values()), rows)]
    parts += [table(("difference", *compared.values()), differences)] if differences else []
    verdict = f"Verdict: {summary['verdict']}. {summary['explanation']}\n{summary.get('scope', '')}"
    return "\n\n".join([*parts, verdict.rstrip()])
