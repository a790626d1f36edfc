"""Run each benchmark beside its baseline, and print medians with their ranges."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.race import Measurement, Spread, call_in_fresh_process
from benchmarks.speed.suite import BENCHMARKS, COMMAND_BENCHMARKS
from benchmarks.speed.workload import Workload
from ops.display.text import table

_DEFAULT_ROUNDS = 5
_HEADER = ("benchmark", "unit", "baseline", "craftline", "ratio", "target", "")


def _parse_arguments() -> argparse.Namespace:
    choices = ", ".join(BENCHMARKS)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("benchmarks", nargs="*", metavar="BENCHMARK", help=f"any of {choices}; else all")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--quick", action="store_true", help="tiny, on Classic: it shows only that the benchmarks run")
    parser.add_argument(
        "--rounds", type=int, help=f"timed rounds of each benchmark; else {_DEFAULT_ROUNDS}, or 1 with --quick"
    )
    parser.add_argument("--folder", type=Path, help="keep the policies and data here, for the next time")
    arguments = parser.parse_args()

    for name in arguments.benchmarks:
        if name not in BENCHMARKS:
            parser.error(f"there is no benchmark {name}. Choose from {choices}")
    if arguments.rounds is None:
        arguments.rounds = 1 if arguments.quick else _DEFAULT_ROUNDS
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def _as_json(name: str, measurement: Measurement, is_quick: bool) -> dict[str, object]:
    def spread_as_json(spread: Spread | None) -> dict[str, float] | None:
        return spread._asdict() if spread else None

    benchmark = BENCHMARKS[name]
    return {
        "stage": name,
        "unit": benchmark.unit,
        "baseline": spread_as_json(measurement.baseline),
        "craftline": spread_as_json(measurement.craftline),
        "ratio": spread_as_json(measurement.ratio),
        "target": benchmark.target,
        "met": None if is_quick else benchmark.is_met(measurement),
    }


def _as_row(name: str, measurement: Measurement, is_quick: bool) -> tuple[str, ...]:
    benchmark = BENCHMARKS[name]
    if measurement.ratio is None:
        target = f"under {benchmark.target:g}"
    elif benchmark.is_ceiling:
        target = f"at most {benchmark.target:g}×"
    else:
        target = f"{benchmark.target:g}×"

    verdict = ""  # the quick form is too small to say anything about speed
    if not is_quick:
        verdict = "met" if benchmark.is_met(measurement) else "missed"

    figures = [str(spread) if spread else "" for spread in measurement]
    return (name, benchmark.unit, *figures, target, verdict)


def main() -> None:
    """Run the benchmarks that the command line names, with each row on stderr as it comes, and print the results."""
    arguments = _parse_arguments()
    names = arguments.benchmarks or list(BENCHMARKS)

    measurements = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        workload = Workload(folder.absolute(), arguments.quick)
        machine = call_in_fresh_process("benchmarks.speed.machine:describe")
        if any(name not in COMMAND_BENCHMARKS for name in names):
            call_in_fresh_process("benchmarks.speed.workload:prepare", workload)

        for name in names:
            measurements[name] = BENCHMARKS[name].measure(workload, arguments.rounds)
            print("  ".join(_as_row(name, measurements[name], arguments.quick)), file=sys.stderr, flush=True)

    if arguments.json:
        results = [_as_json(name, measurement, arguments.quick) for name, measurement in measurements.items()]
        print(json.dumps({"hardware": machine, "quick": arguments.quick, "stages": results}, indent=1))
    else:
        rows = [_as_row(name, measurement, arguments.quick) for name, measurement in measurements.items()]
        print(machine, table(_HEADER, rows), sep="\n\n")


if __name__ == "__main__":
    main()
