"""Raises a clear error if a user's module shadows one of Baton's top-level packages, which have common names."""

from importlib.util import find_spec
from pathlib import Path

# A marker file identifies each package. Its location cannot, since a Ray job unpacks them into separate folders.
_MARKER_FILES = {"pipeline": "store/manifest.py", "stages": "own/task.py", "jobs": "run/supervisor.py"}

for _name, _marker in _MARKER_FILES.items():
    _spec = find_spec(_name)
    if _spec and _spec.origin and not (Path(_spec.origin).parent / _marker).exists():
        raise ImportError(
            f"{_spec.origin} hides Baton's own `{_name}` package. Rename it, or start Python with -P. "
            "The `baton` command is not affected."
        )
