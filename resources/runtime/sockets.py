"""A place for Unix sockets, whose paths may have only 107 bytes."""

import os
import tempfile

from resources.errors import BadInput

MOST_FOLDER_BYTES = 45  # a private folder of ours adds 19, and libraries up to 40


def short_temporary_folder() -> str:
    """Return the usual temporary folder, or another if its path leaves no room for a socket's name."""
    usual = tempfile.gettempdir()
    for folder in (usual, "/tmp", "/var/tmp", "/dev/shm"):
        if len(os.fsencode(folder)) <= MOST_FOLDER_BYTES and os.access(folder, os.W_OK | os.X_OK):
            return folder
    raise BadInput(
        f"{usual} is too long a path for a socket. Set TMPDIR to a folder of at most {MOST_FOLDER_BYTES} characters.",
        field="TMPDIR",
    )
