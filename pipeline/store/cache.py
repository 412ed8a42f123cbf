"""A remote store's file, in this machine's cache."""

import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pipeline.core.errors import Damaged
from pipeline.io.cache import evict_to_fit, exclusive_lock, folder_for, pin, pin_until_exit
from pipeline.io.paths import RemotePath
from pipeline.store.records import digest_of_file


@dataclass(frozen=True)
class CachedFile:
    """A remote file that is downloaded into the cache, and checksummed, on first use."""

    source: RemotePath
    prefix: str
    name: str
    size: int
    sha256: str

    @property
    def _folder(self) -> Path:
        return folder_for(self.prefix)

    def path(self) -> Path:
        """Return the path of the local copy, which stays pinned until this process exits."""
        pin_until_exit(self._folder)
        return self._fetch()

    def open(self) -> BinaryIO:
        """Open the local copy. An open file survives eviction, so it does not stay pinned."""
        with pin(self._folder):
            return self._fetch().open("rb")

    def redownload(self) -> None:
        """Download the file even if it is cached, to verify the store's copy."""
        with pin(self._folder):
            self._download()

    def _fetch(self) -> Path:
        path = self._folder / self.name
        if not path.exists():
            # Download once: a machine's workers all request the same file at about the same time.
            with exclusive_lock(self.sha256[:2]):
                if not path.exists():
                    self._download()
        os.utime(self._folder)
        return path

    def _download(self) -> None:
        evict_to_fit(self.size)
        path = self._folder / self.name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            self.source.download(partial)
            if digest_of_file(partial) != self.sha256:
                raise Damaged(f"{self.source} fails its checksum")
            partial.replace(path)
        except FileNotFoundError:
            raise Damaged(f"{self.source} is missing") from None
        finally:
            partial.unlink(missing_ok=True)
