"""Checks the path that a command is to write, before the command does its work."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.core.errors import UsageError


def check_writable(output: Path) -> None:
    """Raise unless `output` can be written, or created with its folders. It leaves nothing behind."""
    try:
        if not output.exists():
            _try_creating(Path(os.path.normpath(output.absolute())))
        elif not os.access(output, os.W_OK):
            raise UsageError(f"{output} is read-only. Change its permissions, or choose another path.")
    except OSError as error:
        raise UsageError(f"{output} cannot be created: {error.strerror}. Choose another path.") from None


def _try_creating(path: Path) -> None:
    """Create the missing part of the path in a temporary folder, since permissions do not show every refusal."""
    folder = next(parent for parent in path.parents if os.path.lexists(parent))
    if folder.is_file():
        raise UsageError(f"{folder} is a file, so nothing can be written inside it. Choose another path.")
    with TemporaryDirectory(prefix=".", dir=folder) as trial:
        Path(trial, path.relative_to(folder)).mkdir(parents=True)
