"""Runs each stage beside its baseline, and prints medians with their ranges."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.race import Outcome, apart
from benchmarks.speed.suite import STAGES, WHOLE_COMMANDS
from benchmarks.speed.workload import Workload
from ops.display.text import table

ROUNDS = 5


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)}; else all")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--quick", action="store_true", help="tiny, on Classic: it shows only that the stages run")
    parser.add_argument("--rounds", type=int, help=f"timed rounds of each stage; else {ROUNDS}, or 1 with --quick")
    parser.add_argument("--folder", type=Path, help="keep the policies and data here, for the next time")
    given = parser.parse_args()
    if unknown := [name for name in given.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}. Choose from {', '.join(STAGES)}")
    if given.rounds is not None and given.rounds < 1:
        parser.error("--rounds must be at least 1")
    return given


def as_json(name: str, outcome: Outcome, is_quick: bool) -> dict[str, object]:
    stage = STAGES[name]
    spreads = {side: spread and spread._asdict() for side, spread in outcome._asdict().items()}
    met = None if is_quick else stage.is_met(outcome)
    return {"stage": name, "unit": stage.unit, **spreads, "target": stage.target, "met": met}


def as_row(name: str, outcome: Outcome, is_quick: bool) -> tuple[str, ...]:
    stage = STAGES[name]
    target = f"{'at most ' * stage.is_ceiling}{stage.target:g}×" if outcome.ratio else f"under {stage.target:g}"
    verdict = "" if is_quick else "met" if stage.is_met(outcome) else "missed"
    return (name, stage.unit, *(str(spread or "") for spread in outcome), target, verdict)


def main() -> None:
    given, outcomes = options(), {}
    with tempfile.TemporaryDirectory() as scratch:
        workload = Workload((given.folder or Path(scratch)).absolute(), given.quick)
        machine = apart("benchmarks.speed.machine:describe")
        if set(given.stages or STAGES) - WHOLE_COMMANDS.keys():
            apart("benchmarks.speed.workload:prepare", workload)
        for name in given.stages or STAGES:
            outcomes[name] = STAGES[name].measure(workload, given.rounds or (1 if given.quick else ROUNDS))
            print("  ".join(as_row(name, outcomes[name], given.quick)), file=sys.stderr, flush=True)
    if given.json:
        stages = [as_json(name, outcome, given.quick) for name, outcome in outcomes.items()]
        print(json.dumps({"hardware": machine, "quick": given.quick, "stages": stages}, indent=1))
    else:
        rows = [as_row(name, outcome, given.quick) for name, outcome in outcomes.items()]
        print(machine, table(("stage", "unit", "baseline", "craftline", "ratio", "target", ""), rows), sep="\n\n")


if __name__ == "__main__":
    main()
