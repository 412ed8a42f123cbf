"""Copying a version to another store, with all that its recipe needs to be cached there."""

from pipeline.store.copy.versions import Copied, copy_version

__all__ = ["Copied", "copy_version"]
