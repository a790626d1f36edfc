"""The preferences report, as text for the terminal."""

from typing import Any

from ops.display.text import number, share, spread, table


def results_table(summary: dict[str, Any]) -> str:
    measures = {"held_out_accuracy": "held-out accuracy", "correlation": "correlation"}
    rows = [
        (
            name,
            spread(row),
            share(row.get("gap_closed")),
            *(number(row[key]["mean"]) if row.get(key) else "-" for key in measures),
        )
        for name, row in (summary["arms"] | summary["references"]).items()
    ]
    notes = [*summary["problems"], summary["explanation"], summary["scope"]]
    return "\n".join([table(("method", "true return", "gap closed", *measures.values()), rows), "", *notes])
