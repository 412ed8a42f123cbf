"""Baton's inner packages have common names. If a user's file would be imported in place of one, say so."""

from importlib.util import find_spec
from pathlib import Path

# Each is known by a file in it, since a job's packages are unpacked into separate folders.
_MARKS = {"pipeline": "store/manifest.py", "stages": "own/task.py", "jobs": "ray_internals.py"}

for _name, _mark in _MARKS.items():
    if (_spec := find_spec(_name)) and _spec.origin and not (Path(_spec.origin).parent / _mark).exists():
        raise ImportError(
            f"{_spec.origin} hides Baton's own `{_name}` package. Rename it, or start Python with -P. "
            "The `baton` command is not affected."
        )
