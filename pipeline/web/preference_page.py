"""The page on which a person answers a run's pairs of clips."""

from collections.abc import Callable
from typing import Any

from ops.display.pages import render_page
from pipeline.web.listening import listen_locally
from pipeline.web.local_page import serve_page
from resources.errors import BadInput
from resources.home.inbox import ANSWERS, Inbox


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
