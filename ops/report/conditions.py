"""A report, its plots and its methods say in the same words what each condition changes.

A *condition* is a change that trained policies meet only in evaluation, such as another game. An evaluation's
*manifest* has its *recipe*, the settings that shaped it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from ops.evaluation.settings import Start
from ops.settings import changed_settings
from resources.store.manifest import Manifest


def conditions_in_words(manifests: Iterable[Manifest]) -> dict[str, str]:
    """Say what each condition changes. A policy that reads no prompt records only a part of that, so all are asked."""
    changes_by_condition: dict[str, dict[str, str]] = defaultdict(dict)
    for manifest in manifests:
        if manifest.asset == "evaluation_condition":
            changes_by_condition[manifest.settings["condition"]["name"]] |= _changes_in_words(manifest.settings)
    return {
        condition: ", and ".join(changes.values()) or "no effect on these players"
        for condition, changes in changes_by_condition.items()
    }


def _changes_in_words(recipe: Mapping[str, Any]) -> dict[str, str]:
    """Return a phrase for each setting that the condition in a stored recipe changes."""
    condition = recipe["condition"]
    changes = changed_settings({"env": recipe["env"]}, {"env": condition["env"]})
    if condition["labels"] != "live":
        changes["labels"] = f"{condition['labels']} labels"
    if condition["every"]:
        changes["every"] = f"a label every {condition['every']} steps"
    if condition["template"]:
        changes["template"] = "another template"
    if "start" in condition:
        changes["start"] = Start(**condition["start"]).in_words()
    if "env.split" in changes:
        changes["env.split"] = f"the {condition['env'].get('split', 'train')} wordings"
    return changes
