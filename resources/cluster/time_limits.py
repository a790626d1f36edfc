"""Time limits, as SLURM writes them or with a unit."""

import re

_UNITS = {"m": 60, "h": 3600, "d": 86_400}
# For each form that sbatch takes, the seconds in each of its numbers.
_FORMS = {
    "n": (60,),
    "n:n": (60, 1),
    "n:n:n": (3600, 60, 1),
    "n-n": (86_400, 3600),
    "n-n:n": (86_400, 3600, 60),
    "n-n:n:n": (86_400, 3600, 60, 1),
}


def seconds_in(limit: str) -> int | None:
    """None if `limit` is not a time."""
    form = re.sub(r"[0-9]{1,6}", "n", limit)
    numbers = re.findall(r"[0-9]+", limit)
    sizes = (_UNITS[form[1].lower()],) if re.fullmatch(r"n[mhdMHD]", form) else _FORMS.get(form)
    if sizes is None or len(sizes) != len(numbers):
        return None
    return sum(int(number) * size for number, size in zip(numbers, sizes, strict=True))
