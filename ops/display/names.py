"""A paper may call its agents and conditions something other than Craftline does, as in `real=Ours`.

Tables, plots and methods all take the same `DisplayNames`. A *player* is an agent that was evaluated, and a *condition*
is a change that trained policies meet only in evaluation.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from ops.settings import closest_match
from resources.errors import BadInput

_FIELD = "names"
_ONLINE = "online_"


@dataclass(frozen=True)
class DisplayNames:
    """`DisplayNames` hold the text to show for some players and conditions. The others keep their names."""

    texts: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def checked(cls, texts: Mapping[str, str] | None, known: Collection[str]) -> Self:
        """Refuse a name that is not among the `known`, a blank text, and two names that would look the same."""
        if texts is None:
            return cls()
        if not isinstance(texts, Mapping):
            raise BadInput("names must be a dictionary, as in {'real': 'Ours'}.", field=_FIELD)

        for name, text in texts.items():
            if name not in known:
                problem = f"There is no arm or condition {name} to rename."
                raise BadInput(f"{problem} Did you mean {closest_match(str(name), known)}?", field=_FIELD)
            if not isinstance(text, str) or not text.strip():
                raise BadInput(f"The display name of {name} must be some text, as in {name}=Ours.", field=_FIELD)

        names = cls({name: " ".join(text.split()) for name, text in texts.items()})
        for name in texts:
            twins = [other for other in known if other != name and names.of(other) == names.of(name)]
            if twins:
                problem = f"{name} and {twins[0]} would both be shown as {names.of(name)}. Give each its own name."
                raise BadInput(problem, field=_FIELD)
        return names

    def of(self, name: str) -> str:
        """Return the text for one name. An online arm that has none follows its offline arm."""
        if name in self.texts:
            return self.texts[name]
        offline_arm = name.removeprefix(_ONLINE)
        if offline_arm in self.texts:
            return f"{self.texts[offline_arm]}, online"
        return name

    def within(self, label: str) -> str:
        """Rename each word of a label that is made of names, such as "real - baseline", and give it a true minus."""
        return " ".join("−" if word == "-" else self.of(word) for word in label.split(" "))


def parse_names(assignments: Iterable[str]) -> dict[str, str]:
    """Read the values of `--name`, each of which is written as in `real=Ours`."""
    texts = {}
    for assignment in assignments:
        name, equals_sign, text = assignment.partition("=")
        if not equals_sign:
            raise BadInput(f'--name {assignment} has no "=". Write it as in --name "real=Our agent".', field=_FIELD)
        texts[name.strip()] = text
    return texts
