"""The store's small JSON records: versioned, checksummed, and written atomically."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, PlainSerializer, ValidationError

from pipeline.core.errors import Damaged, UsageError
from pipeline.core.secrets import redact, redacted
from pipeline.io.paths import AnyPath, create, replace

FORMAT = 1
MARKER = b"\n"  # The content of a file whose name says all. Some tools that sync a store drop empty files.

# Fields that keep no secret. They are redacted as they are read too, since earlier releases wrote them whole.
RedactedText = Annotated[str, AfterValidator(redact), PlainSerializer(redact)]
RedactedSettings = Annotated[dict[str, Any], AfterValidator(redacted)]


def digest_of(value: Any) -> str:
    """Return the SHA-256 of a JSON value, independent of key order."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Record(BaseModel):
    """A model that is stored as JSON, in an envelope with the format version and a checksum."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @classmethod
    def read(cls, path: AnyPath) -> Self | None:
        """Read and verify the record at `path`, or return None if there is none."""
        try:
            envelope = json.loads(path.read_bytes())
            if envelope["format"] > FORMAT:
                raise UsageError(
                    f"{path} is in store format {envelope['format']}, and this Baton reads up to format {FORMAT}. "
                    "Upgrade Baton to open it."
                )
            if digest_of(envelope["body"]) != envelope["sha256"]:
                raise Damaged(f"{path} is damaged: its checksum does not match.")
            return cls.model_validate(envelope["body"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError, ValidationError) as error:
            raise Damaged(f"{path} is damaged: it is not a valid record.") from error

    @classmethod
    def read_if_intact(cls, path: AnyPath) -> Self | None:
        """Like `read`, for a record that can be done without: a damaged one counts as absent."""
        with suppress(Damaged):
            return cls.read(path)
        return None

    def create(self, path: AnyPath) -> bool:
        """Write the record atomically and durably. Return False if another already exists at `path`."""
        return create(path, self._serialise())

    def replace(self, path: AnyPath) -> None:
        replace(path, self._serialise())

    def _serialise(self) -> bytes:
        body = self.model_dump(mode="json")
        return json.dumps({"format": FORMAT, "sha256": digest_of(body), "body": body}, indent=1).encode()
