"""Episodes in words, for the model that refines a skill and for the report."""

from collections import Counter
from collections.abc import Sequence

from ops.studies.skills.attempts import Attempt, Moment
from ops.studies.skills.chain import Chain

SHOWN = 2  # episodes of each kind
_ENDS = {"death": "died", "timeout": "ran out of time"}


def narrate(chain: Chain, attempts: Sequence[Attempt]) -> str:
    successes = [one for one in attempts if one.end == "success"]
    failures = [one for one in attempts if one.end != "success"]
    lines = [f"{len(successes)} of {len(attempts)} episodes succeeded."]
    for (position, end), count in sorted(Counter((len(one.done), one.end) for one in failures).items()):
        lines.append(f"{count} {_ENDS[end]} on task {position + 1}, {chain.labels[position]}.")
    # The failures that got furthest say most about the new task.
    furthest = sorted(failures, key=lambda one: -len(one.done))
    lines += [f"A success: {_story(chain, one)}" for one in successes[:SHOWN]]
    lines += [f"A failure: {_story(chain, one)}" for one in furthest[:SHOWN]]
    return "\n".join(lines)


def _story(chain: Chain, one: Attempt) -> str:
    parts = [f"finished {label} {_when(moment)}" for label, moment in zip(chain.labels, one.done, strict=False)]
    if one.end != "success":
        needs = ", ".join(f"{need} {one.last.status[need]:g}" for need in ("health", "food", "drink", "energy"))
        parts.append(f"{_ENDS[one.end]} on {chain.labels[len(one.done)]} {_when(one.last)} ({needs})")
    return f"it {'; '.join(parts)}."


def _when(moment: Moment) -> str:
    held = ", ".join(f"{count} {name}" for name, count in moment.inventory.items())
    return f"at step {moment.step}, holding {held or 'nothing'}"
