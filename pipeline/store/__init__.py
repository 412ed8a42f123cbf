"""The store: artifacts, checkpoints, runs and leases. docs/store.md specifies the format."""

from pipeline.store.store import Store

__all__ = ["Store"]
