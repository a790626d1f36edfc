"""`craftline prefer` serves a page on which a person compares the pairs of clips that runs are waiting for.

A run leaves each pair in the home's inbox, under the fingerprint of the step that asks, and reads the answer there.

The answers train a reward model, and whoever gives them is the *teacher*. The *home* is Craftline's data folder, and
its *inbox* is a folder of these questions and answers. A *step* builds one partition of an asset, here by training a
policy, and its *fingerprint* is the hash that identifies it.
"""

import functools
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


def collect_preferences(experiment: Experiment | None, home: Home, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve the page until interrupted, with the experiment's pairs, or else with all that wait in the home."""
    fingerprints = _steps_that_ask_a_person(experiment, home) if experiment else None
    home.require_writable()

    handle_request = functools.partial(_handle_request, Inbox(home.store.inbox), fingerprints)
    with listen_locally(port) as listener:
        serve_page(listener, render_page("studies/preferences/prefer.html.jinja"), handle_request, on_ready)


def _steps_that_ask_a_person(experiment: Experiment, home: Home) -> set[str]:
    """Return the fingerprints of the experiment's steps whose teacher is a person."""
    fingerprints = set()
    for variant in variants_of(experiment):
        for step in status_of(variant, home).plan.steps.values():
            feedback = step.settings.get("feedback") or {}
            if feedback.get("teacher") == "person":
                fingerprints.add(step.fingerprint)

    if not fingerprints:
        raise BadInput(
            f"{experiment.name} asks no person. Set preferences.teacher to person.", field="preferences.teacher"
        )
    return fingerprints


def _handle_request(inbox: Inbox, fingerprints: set[str] | None, request: Any) -> dict[str, Any]:
    """Save the answer in the page's request, if it has one, and return the next pair to show."""
    match request:
        case {"query": str(name), "answer": answer} if answer in ANSWERS:
            if name in inbox.waiting(fingerprints):  # otherwise another tab came first
                inbox.answer(name, answer)
        case {"look": True}:
            pass
        case _:
            raise BadInput(f"Send a query with one of {', '.join(ANSWERS)}, or look.")

    waiting = inbox.waiting(fingerprints)
    for name, file in waiting.items():
        clips = inbox.clips(file)
        if clips:  # otherwise its run has withdrawn it meanwhile
            return {"query": name, "clips": clips, "waiting": len(waiting)}
    return {"query": None}
