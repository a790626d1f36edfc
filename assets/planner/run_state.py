"""What a run has to do, and how far it has got."""

from dataclasses import replace

from assets.planner.peers import with_peers
from assets.planner.plan import AssetPartition, Plan, Step, make_plan
from assets.planner.selection import Selection
from assets.planner.sources import with_imports
from assets.planner.status import AssetState, PlanStatus
from assets.registry import GRAPH
from assets.settings import Experiment
from resources.errors import CraftlineError
from resources.home.claims import Claim
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from resources.store.artifact import Artifact
from resources.tracking.reported import Reported


class RunState:
    def __init__(
        self, experiment: Experiment, home: Home, until: str | None = None, selection: Selection | None = None
    ) -> None:
        """Plans the run, and records the plan in the home. Until `close`, `gc` leaves its artifacts alone."""
        home.require_writable()
        models = ModelResolver(home.models, online=True)
        plan = make_plan(with_imports(experiment, home), models, until, selection)
        self.plan: Plan = with_peers(plan, models, home.store)
        self.home, self.reported = home, Reported(home, experiment.name)
        home.models.update(models.learned)
        self._claim = Claim(home, self.plan.artifacts)
        self._survey = PlanStatus(self.plan, home)
        self._survey.remember()

        self.errors: dict[AssetPartition, CraftlineError] = {}
        self.states: dict[AssetPartition, AssetState] = {}
        self.to_build = [step for slot, step in self.plan.steps.items() if self._survey.states[slot].state != "fresh"]
        in_doubt = self._in_doubt()
        self.pending = {
            slot: self.plan.steps[slot]
            for slot, artifact in self._survey.present.items()
            if slot in in_doubt or artifact is None or artifact not in self.reported
        }
        for slot, artifact in self._survey.present.items():
            if artifact and slot not in self.pending:
                self.mark_done(self.plan.steps[slot], artifact, was_built=False)
            # Other files are checked when an op reads them, but the report's go straight to the user.
            if artifact and GRAPH[slot.asset].is_report and slot not in in_doubt and (damage := artifact.damage()):
                self.pending.pop(slot, None)
                self.mark_failed(self.plan.steps[slot], damage[0])

    def close(self) -> None:
        self._claim.close()

    def _in_doubt(self) -> set[AssetPartition]:
        """Steps to build, and steps whose inputs may come back with other bytes."""
        in_doubt = {step.slot for step in self.to_build}
        for slot, step in self.plan.steps.items():
            if any(address.slot in in_doubt for address in step.inputs):
                in_doubt.add(slot)
        return in_doubt

    def blocker_of(self, step: Step) -> str | None:
        """Why the step can't run, if one of its inputs has failed or is blocked."""
        for slot, _ in step.inputs:
            if slot in self.errors:
                return f"{slot.name} failed"
            if slot in self.states and self.states[slot].state == "blocked":
                return self.states[slot].reason
        return None

    def mark_done(self, step: Step, artifact: Artifact, was_built: bool) -> None:
        before = self._survey.states[step.slot]
        reason = (before.reason or "an input was rebuilt with other bytes") if was_built else None
        done = replace(before, state="built", built_with={}) if was_built else replace(before, state="reused")
        self.states[step.slot] = replace(done, path=artifact.path, reason=reason)

    def mark_failed(self, step: Step, error: CraftlineError) -> None:
        self.errors[step.slot] = error
        self.states[step.slot] = replace(self._survey.states[step.slot], state="failed", reason=error.message)

    def mark_blocked(self, step: Step, reason: str) -> None:
        self.states[step.slot] = replace(self._survey.states[step.slot], state="blocked", reason=reason)
