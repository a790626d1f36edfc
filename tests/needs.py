"""What a test may need from the machine. It says so with a marker, such as `@pytest.mark.needs("qt")`.

A test whose need is not met is skipped, with the way to meet it. With CI=true it fails.
`python -m tests.needs` fails unless every program and library here is absent, which `tests/hidden.sh` relies on.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

AS_ROOT = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]


@dataclass(frozen=True)
class Software:
    packages: str  # Debian's
    programs: tuple = ()
    libraries: tuple = ()

    def found(self):
        """Return the programs that are on the path, and the libraries that load."""
        return [*filter(shutil.which, self.programs), *filter(can_load, self.libraries)]

    def missing(self):
        found = self.found()
        return [name for name in (*self.programs, *self.libraries) if name not in found]


SOFTWARE = {
    "qt": Software("libqt5gui5", libraries=("libQt5Core.so.5", "libQt5Gui.so.5")),
    "opengl": Software("libegl1 libgl1 libgl1-mesa-dri", libraries=("libEGL.so.1", "libGL.so.1")),
    "chromium": Software("chromium", programs=("chromium",)),
    "redis": Software("redis-server", programs=("redis-server",)),
    "slurm": Software("slurm-client openssh-client", programs=("sbatch", "squeue", "ssh")),
    "tex": Software("texlive-latex-recommended lmodern poppler-utils", programs=("pdflatex", "pdftotext")),
}
NAMES = (*SOFTWARE, "root")

# A test that uses one of these fixtures gets its marker from it.
NEEDS_OF_FIXTURES = {"own_redis": ("redis",), "services": ("slurm", "redis")}


def can_load(library):
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def can_be_root():
    if not AS_ROOT:
        return True
    return bool(shutil.which("sudo")) and subprocess.run([*AS_ROOT, "true"], capture_output=True).returncode == 0


def services_are_running():
    folder = os.environ.get("CRAFTLINE_TEST_SERVICES")
    return bool(folder) and Path(folder, "services.json").exists()


def why_unmet(need):
    """Say what is lacking and how to get it, or return None if nothing is."""
    if need == "root":
        return None if can_be_root() else "needs root, or sudo without a password"
    if need == "slurm" and not services_are_running():
        return "needs SLURM; tests/services.sh says how to install and start it"
    missing = SOFTWARE[need].missing()
    if missing:
        return f"needs {' and '.join(missing)}; on Debian, install {SOFTWARE[need].packages}"
    return None


def mark_from_fixtures(item):
    for fixture, needs in NEEDS_OF_FIXTURES.items():
        if fixture in item.fixturenames:
            item.add_marker(pytest.mark.needs(*needs))


def check(item):
    """Skip a test that lacks what it needs, or fail it in CI, which must have everything."""
    for need in (need for marker in item.iter_markers("needs") for need in marker.args):
        assert need in NAMES, f"tests/needs.py doesn't list {need!r}."
        reason = why_unmet(need)
        if reason is None:
            continue
        if os.environ.get("CI") == "true":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


if __name__ == "__main__":
    visible = [name for software in SOFTWARE.values() for name in software.found()]
    if visible:
        sys.exit(f"These are not hidden: {', '.join(visible)}.")
    print(f"Hidden: {', '.join(SOFTWARE)}.")
