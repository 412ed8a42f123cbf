"""Baton's public Python API. The subpackages are the CLI, the servers and the HTML report."""

from baton import _neighbours  # noqa: F401
from baton.artifacts import Artifact, open_artifact
from baton.models import evaluate, generate
from baton.recipes import Recipe, forecast, load_recipe, run, sweep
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
    "evaluate",
    "forecast",
    "generate",
    "load_recipe",
    "open_artifact",
    "run",
    "sweep",
]
