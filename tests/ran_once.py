"""Check that CI's two runs of pytest passed every test once between them, other than those marked `long`.

`python -m tests.ran_once PLAIN.xml REMAINING.xml` takes their JUnit reports. The first lists every test.
"""

import sys
from xml.etree import ElementTree

LONG = "long; set LONG=1 to run it"


def read_report(path):
    """Return the tests that ran, and the reason for each of those that were skipped."""
    ran, skipped = set(), {}
    for case in ElementTree.parse(path).iter("testcase"):
        name = f"{case.get('classname')}::{case.get('name')}"
        skip = case.find("skipped")
        if skip is None:
            ran.add(name)
        else:
            skipped[name] = skip.get("message")
    return ran, skipped


def problems_in(plain_report, remaining_report):
    ran_first, skipped_first = read_report(plain_report)
    ran_second, skipped_second = read_report(remaining_report)
    problems = [f"{name} ran twice." for name in sorted(ran_first & ran_second)]
    for name, reason in sorted((skipped_first | skipped_second).items()):
        if reason != LONG and name not in ran_first | ran_second:
            problems.append(f"{name} never ran: {reason}")
    return problems


if __name__ == "__main__":
    problems = problems_in(*sys.argv[1:])
    if problems:
        sys.exit("\n".join(problems))
    print("Every test ran once, other than the long ones, which are left to `make reproduce`.")
