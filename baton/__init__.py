"""Baton's public Python API. The subpackages are the CLI, the servers and the HTML report."""

from baton import _neighbours  # noqa: F401
from baton.artifacts import Artifact, open_artifact
from baton.recipes import Recipe, load_recipe, run
from pipeline.core.errors import BatonError, GateFailed, Stopped, UsageError
from stages.own.config import Stage

__all__ = [
    "Artifact",
    "BatonError",
    "GateFailed",
    "Recipe",
    "Stage",
    "Stopped",
    "UsageError",
    "load_recipe",
    "open_artifact",
    "run",
]
