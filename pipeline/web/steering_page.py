"""The page of `craftline steer` shows a policy playing, and sends it whatever a person types.

The page asks for each step, so the game waits while no tab is open.
"""

import functools
import socket
from collections.abc import Callable, Sequence
from typing import Any

from ops.display.pages import picture_uri, render_page
from ops.evaluation.steered_game import SteeredGame
from pipeline.web.local_page import serve_page
from resources.errors import BadInput

_MAX_INSTRUCTION_LENGTH = 500


def serve_steering(
    game: SteeredGame, name: str, examples: Sequence[str], listener: socket.socket, on_ready: Callable[[str], None]
) -> None:
    """Serve the page until interrupted, after giving its address to `on_ready`. It suggests `examples` to type."""
    game.step()  # which compiles the game now, and not at the page's first request
    _page_state(game)
    html = render_page(
        "evaluation/steered_game.html.jinja", name=name, examples=examples, max_length=_MAX_INSTRUCTION_LENGTH
    )
    serve_page(listener, html, functools.partial(_handle_request, game), on_ready)


def _handle_request(game: SteeredGame, request: Any) -> dict[str, Any]:
    """Do what the page asks for, and return what it is to show next."""
    match request:
        case {"step": True}:
            game.step()
        case {"instruction": str(text)} if len(text) <= _MAX_INSTRUCTION_LENGTH:
            game.ask(text.encode(errors="replace").decode().strip())  # JSON can hold half of a character
        case {"new_game": True}:
            game.next_world()
        case {"look": True}:
            pass
        case _:
            raise BadInput(
                f"Send step, an instruction of at most {_MAX_INSTRUCTION_LENGTH} characters, new_game or look."
            )
    return _page_state(game)


def _page_state(game: SteeredGame) -> dict[str, Any]:
    """Describe the game for the page. One that can't be drawn is shown as its scene."""
    can_draw = game.env.can_draw
    last_step = game.last_step
    return {
        "picture": picture_uri(game.world.pictures([0])[0]) if can_draw else None,
        "scene": None if can_draw else str(game.env.describe(game.world.observations)[0]),
        "instruction": game.instruction,
        "steps": game.steps,
        "action": last_step.action if last_step else None,
        "events": last_step.events if last_step else [],
        "earned": game.earned,
        "end": game.end,
    }
