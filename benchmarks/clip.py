"""The benchmark `robustness` gives the result of the CLIP-PPO demo."""

from pathlib import Path

from benchmarks.measuring import run_and_read_summary
from pipeline.commands.run import results_table


def robustness(folder: Path) -> None:
    """Run the preset `clip-demo`, and print each arm's returns, clean and disturbed, and what its latents hold."""
    summary = run_and_read_summary("clip-demo", folder)
    print(results_table(summary), summary["states"], f"{summary['distinct_starts']} distinct starts", sep="\n")
    for arm, row in summary["arms"].items():
        means = {disturbance: round(estimate["mean"], 2) for disturbance, estimate in row["returns"].items()}
        probe = row["probes"]["embedding"]
        print(arm, "seen in training", row["overlap"])
        print(arm, means)
        print(arm, "clean", row["clean"]["seed_means"], "retrieval", row["retrieval"], "probe", probe)
