"""The first release, taken from this repository's history, to run beside the present code."""

import io
import subprocess
import tarfile
from pathlib import Path

from helpers import missing

COMMIT = "312731a"


def unpack_release(folder):
    """Gives a folder to put first on the import path."""
    command = [
        "git",
        "-c",
        "safe.directory=*",
        "-C",
        Path(__file__).parents[1],
        "archive",
        COMMIT,
        "callboard",
    ]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        missing(
            f"The released commit {COMMIT} is not to be had: that takes git and a clone with its history."
        )
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder
