"""Artifacts, checkpoints, runs and leases. docs/store.md gives the format."""

from pipeline.store.store import Store

__all__ = ["Store"]
