"""`craftline prefer`: asking a person about the pairs of clips that runs are waiting for."""

from collections.abc import Callable
from typing import Any

from assets.experiment.sweeps import variants_of
from assets.planner.status import status_of
from assets.settings import Experiment
from ops.display.pages import render_page
from pipeline.web.listening import listen_locally
from pipeline.web.local_page import serve_page
from resources.errors import BadInput
from resources.home.inbox import ANSWERS, Inbox
from resources.home.layout import Home

# The page on which a person answers a run's pairs of clips.


def serve_preferences(inbox: Inbox, askers: set[str] | None, port: int, on_ready: Callable[[str], None]) -> None:
    """Shows the pairs of the steps whose fingerprints are `askers`, or all pairs."""

    def act_on(request: Any) -> dict[str, Any]:
        match request:
            case {"query": str(name), "answer": answer} if answer in ANSWERS:
                if name in inbox.waiting(askers):  # otherwise another tab came first
                    inbox.answer(name, answer)
            case {"look": True}:
                pass
            case _:
                raise BadInput(f"Send a query with one of {', '.join(ANSWERS)}, or look.")
        for name, file in (waiting := inbox.waiting(askers)).items():
            if clips := inbox.clips(file):
                return {"query": name, "clips": clips, "waiting": len(waiting)}
        return {"query": None}

    with listen_locally(port) as listener:
        serve_page(listener, render_page("studies/preferences/prefer.html.jinja"), act_on, on_ready)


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
