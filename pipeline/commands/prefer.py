"""`craftline prefer`: asking a person about the pairs of clips that runs are waiting for."""

from collections.abc import Callable

from assets.experiment.sweeps import variants_of
from assets.planner.status import status_of
from assets.settings import Experiment
from pipeline.web.preference_page import serve_preferences
from resources.errors import BadInput
from resources.home.inbox import Inbox
from resources.home.layout import Home


def collect_preferences(experiment: Experiment | None, home: Home, port: int, on_ready: Callable[[str], None]) -> None:
    """Shows that experiment's pairs, or else all that wait in the home."""
    askers = _askers(experiment, home) if experiment else None
    home.require_writable()
    serve_preferences(Inbox(home.store.inbox), askers, port, on_ready)


def _askers(experiment: Experiment, home: Home) -> set[str]:
    steps = [step for variant in variants_of(experiment) for step in status_of(variant, home).plan.steps.values()]
    if not (askers := {s.fingerprint for s in steps if (s.settings.get("feedback") or {}).get("teacher") == "person"}):
        raise BadInput(
            f"{experiment.name} asks no person. Set preferences.teacher to person.", field="preferences.teacher"
        )
    return askers
