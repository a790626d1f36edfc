"""`craftline runs` lists what a home holds. It reads records and manifests alone, so it needs none of a user's files.

A *run* is an experiment as it was once started, which the *home*, the folder that holds the store, keeps under a name.
A *variant* is one combination of the values that a sweep tries. A *step* builds one partition of an asset, and its
*artifact* in the store has a *manifest*, which records its settings and its time. The *verdict* is a report's answer to
whether the model helps, and the *lead* is how much better the arm `real` did than the baseline.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from assets.registry import KINDS
from ops.llm.labels.settings import LEXICAL_BACKEND
from ops.policies.arms import BASELINE, ONLINE, REAL
from ops.report.settings import PAGE, SUMMARY
from ops.settings import flatten
from resources import plugins
from resources.errors import Damage
from resources.home.kept_runs import Fingerprints, KeptRun
from resources.home.last_plan import PlanOwner
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.manifest import split_step_name
from resources.store.store import CachedStore

if TYPE_CHECKING:  # it is slow to import, and the command does without
    import polars as pl

NO_REPORT = "no report"
DAMAGED_REPORT = "damaged report"


@dataclass(frozen=True)
class ListedRun:
    """A `ListedRun` is a row of the list: a run, or one variant of a sweep's run. It tells only of what is built."""

    name: str
    date: datetime  # when it was last started
    game: str | None
    model: str | None
    verdict: str | None  # None for a sweep as a whole, and for a study that gives none
    lead: float | None
    lead_low: float | None
    lead_high: float | None
    lead_in: str | None  # what the verdict measures, such as `return under zeroed`
    compute_seconds: float  # that the steps behind its report took, with those that it shares with other runs
    report: Path | None  # the page
    sweep: str | None  # for a variant, the name of its sweep's run
    source: str
    overrides: Sequence[str]


def runs(home: Path | str | None = None) -> "pl.DataFrame":
    """Return a table with a row for each run in the home, and for each variant of a sweep. The latest comes last."""
    import polars as pl

    schema: dict[str, Any] = {
        "name": pl.String,
        "date": pl.Datetime(time_zone="UTC"),
        **dict.fromkeys(("game", "model", "verdict"), pl.String),
        **dict.fromkeys(("lead", "lead_low", "lead_high"), pl.Float64),
        "lead_in": pl.String,
        "compute_seconds": pl.Float64,
        **dict.fromkeys(("report", "sweep", "source"), pl.String),
        "overrides": pl.List(pl.String),
    }
    rows = []
    for run in list_runs(Home.at(home)):
        row = asdict(run)
        if run.report:
            row["report"] = str(run.report)
        rows.append(row)
    return pl.DataFrame(rows, schema)


def list_runs(home: Home) -> list[ListedRun]:
    """List the runs in the order in which they were last started. A sweep is followed by its variants."""
    home.require_present()
    lister = _Lister(home)
    listed = []
    planned_by_runs: set[str] = set()
    for run in KeptRun.all(home):
        steps_by_position = run.fingerprints()
        listed += lister.rows_of_run(run, steps_by_position)
        for steps in steps_by_position.values():
            planned_by_runs.update(steps.values())

    listed += lister.rows_of_plans_without_runs(planned_by_runs)
    return sorted(listed, key=lambda row: row.date)


class _Lister:
    """A `_Lister` makes the rows of one home. It reads each manifest once, however many runs share it."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._store = CachedStore(home.root)

    def rows_of_run(self, run: KeptRun, steps_by_position: Mapping[int, Fingerprints]) -> list[ListedRun]:
        """Return the run's row, and then those of its variants if it is a sweep."""
        record = run.record

        def row(name: str, plans: Iterable[Fingerprints]) -> ListedRun:
            return self._row(name, record.last_started, plans, record.source, record.overrides)

        whole_run = row(run.name, steps_by_position.values())
        if whole_run.game is None:  # nothing is built
            whole_run = replace(whole_run, game=_short_name(record.settings["env"]["name"]))
        if not record.variants:
            return [whole_run]

        rows = [replace(whole_run, **_NO_FINDINGS)]
        for position, variant in enumerate(record.variants):
            variant_row = row(run.numbered(variant), [steps_by_position.get(position, {})])
            rows.append(replace(variant_row, sweep=run.name))
        return rows

    def rows_of_plans_without_runs(self, planned_by_runs: set[str]) -> Iterator[ListedRun]:
        """Yield a row for each last plan that no run has, as in a home from before runs were kept."""
        for owner in PlanOwner.all(self._home):
            entries = owner.latest.entries
            steps = {name: entry.fingerprints[0] for name, entry in entries.items() if not entry.is_dropped}
            if not planned_by_runs.issuperset(steps.values()):
                date = datetime.fromtimestamp(owner.latest.path.stat().st_mtime, UTC)
                yield self._row(owner.name, date, [steps], owner.source, overrides=[])

    def _row(
        self, name: str, date: datetime, plans: Iterable[Fingerprints], source: str, overrides: Sequence[str]
    ) -> ListedRun:
        artifacts = self._built(plans)
        reports = [artifact for artifact in artifacts if KINDS[artifact.manifest.asset].is_report]
        behind_report = [artifact for artifact in artifacts if not KINDS[artifact.manifest.asset].is_report]
        models = dict.fromkeys(model for artifact in artifacts for model in _models_behind(artifact))

        findings: dict[str, Any] = _NO_FINDINGS | {"verdict": NO_REPORT}
        if reports:
            findings = _findings_in(reports[0])
        return ListedRun(
            name=name,
            date=date,
            game=_game_played_in(artifacts),
            model=", ".join(models) or None,
            compute_seconds=sum(artifact.manifest.timings.seconds for artifact in behind_report),
            sweep=None,
            source=source,
            overrides=overrides,
            **findings,
        )

    def _built(self, plans: Iterable[Fingerprints]) -> list[Artifact]:
        """Return each of the plans' artifacts once. One whose manifest is damaged is left to `craftline verify`."""
        artifacts = {}
        for steps in plans:
            for step, fingerprint in steps.items():
                asset, _ = split_step_name(step)
                try:
                    artifact = self._store.find(asset, fingerprint)
                except Damage:
                    continue
                if artifact and artifact.manifest.asset in KINDS:
                    artifacts[artifact.path] = artifact
        return list(artifacts.values())


_NO_FINDINGS: dict[str, Any] = dict.fromkeys(("verdict", "lead", "lead_low", "lead_high", "lead_in", "report"))


def _findings_in(report: Artifact) -> dict[str, Any]:
    """Return the fields of a `ListedRun` that come from its report."""
    try:
        summary = report.read_json(SUMMARY)
    except Damage:
        return _NO_FINDINGS | {"verdict": DAMAGED_REPORT}

    findings = _NO_FINDINGS | {"verdict": summary.get("verdict"), "report": report.path / PAGE}
    differences = summary.get("differences", {})
    online_lead = differences.get(f"{ONLINE}{REAL.name} - {ONLINE}{BASELINE.name}")
    is_about_online_arms = any(arm.startswith(ONLINE) for arm in summary.get("arms", ()))
    lead = online_lead if is_about_online_arms else differences.get(f"{REAL.name} - {BASELINE.name}")
    if lead:
        low, high = lead["interval"] or (None, None)
        findings |= {"lead": lead["mean"], "lead_low": low, "lead_high": high, "lead_in": _measure_of(summary)}
    return findings


def _measure_of(summary: dict[str, Any]) -> str:
    if summary.get("is_about_steering"):
        return "lift"
    if summary.get("verdict_under"):
        return f"return under {summary['verdict_under']}"
    return "return"


def _game_played_in(artifacts: Iterable[Artifact]) -> str | None:
    """Return the first game that a step played. A later one may be a condition's."""
    for artifact in artifacts:
        game = artifact.manifest.settings.get("env", {}).get("name")
        if game:
            return _short_name(game)
    return None


def _short_name(name: str) -> str:
    """Name a user's code as `module:name`, without its folder or its hash. Any other name stays as it is."""
    if not plugins.is_pinned(name) and not plugins.is_reference(name):
        return name
    module = Path(name.rpartition(":")[0].removesuffix("/__init__.py")).name.removesuffix(".py")
    return f"{module}:{plugins.attribute_of(name)}"


def _models_behind(artifact: Artifact) -> Iterator[str]:
    """Yield the models that a step ran. A user's back end is named in place of its model, which it may ignore."""
    manifest = artifact.manifest
    settings = flatten(manifest.settings)
    for key, model in settings.items():
        section, _, word = key.rpartition(".")
        if word != "model" or not model:
            continue
        backend = str(settings.get(f"{section}.backend"))
        if plugins.is_pinned(backend):
            yield _short_name(backend)
        elif backend == LEXICAL_BACKEND:
            continue
        elif model in manifest.locations:  # a folder
            yield Path(manifest.locations[model]).name
        else:
            yield model
