"""The zip archive of an xlsx workbook, with the size of each XML part checked before openpyxl, which has no limits.

Deflate packs a gigabyte of repetitive XML into a megabyte, so the file's own size says nothing.
"""

import zipfile
from contextlib import suppress
from typing import IO, Any, BinaryIO
from xml.parsers import expat

from pipeline.core import limits
from pipeline.core.limits import Unreadable

_CHUNK_BYTES = 2**20
# The root element of each part that openpyxl streams, and its record: the element that is freed once it is read.
_RECORDS = {"worksheet": "row", "sst": "si"}


class CheckedArchive(zipfile.ZipFile):
    """Checks a part when it is first opened. Parts that openpyxl skips, such as pivot caches, may be large."""

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream)
        self._checked: set[str] = set()
        loaded_whole = [part for part in self.infolist() if "worksheets/" not in part.filename]
        if any(part.file_size > limits.WORKBOOK_TEXT_BYTES for part in loaded_whole):
            raise Unreadable(f"whose text unpacks to over {limits.WORKBOOK_TEXT_BYTES:,} bytes. Save it as CSV")

    def open(self, name: Any, *args: Any, **kwargs: Any) -> IO[bytes]:
        if name not in self._checked:
            with super().open(name) as part:
                _PartCheck(name).scan(part)
            self._checked.add(name)
        return super().open(name, *args, **kwargs)


class _PartCheck:
    """Streams through XML, and limits what openpyxl would hold at once: one record, and all that is outside records."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._record: str | None = None
        self._records = self._elements = self._freed_bytes = 0
        self._record_start: tuple[int, int] | None = None  # The byte offset and element count where it began.
        self._parser = expat.ParserCreate(namespace_separator=" ")
        self._parser.StartElementHandler = self._start
        self._parser.EndElementHandler = self._end
        self._parser.EntityDeclHandler = self._reject_entity

    def scan(self, part: IO[bytes]) -> None:
        size = 0
        while chunk := part.read(_CHUNK_BYTES):
            with suppress(expat.ExpatError):  # The part may be an image. If it is broken XML, openpyxl reports that.
                self._parser.Parse(chunk)
            size += len(chunk)
            if size - self._freed_bytes > 4 * limits.ROW_CHARACTERS:
                raise self._too_large(f"a row or other content of over {4 * limits.ROW_CHARACTERS:,} bytes")

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        name = tag.rpartition(" ")[2]
        if not self._elements:
            self._record = _RECORDS.get(name)
        elif name == self._record:
            self._record_start = self._parser.CurrentByteIndex, self._elements
            self._records += 1
            limit, unit = (limits.SHEET_ROWS, "rows") if name == "row" else (limits.WORKBOOK_STRINGS, "strings")
            # openpyxl yields an empty row for each row number that is skipped.
            if max(self._records, float(attributes.get("r", 0))) > limit:
                raise self._too_large(f"over {limit:,} {unit}")
        self._elements += 1
        if self._elements > limits.XML_ELEMENTS:
            raise self._too_large(f"a row or other content of over {limits.XML_ELEMENTS:,} XML elements")

    def _end(self, tag: str) -> None:
        if self._record_start and tag.rpartition(" ")[2] == self._record:
            offset, self._elements = self._record_start
            self._freed_bytes += self._parser.CurrentByteIndex - offset
            self._record_start = None

    def _reject_entity(self, *_: Any) -> None:
        raise Unreadable(f"whose {self._name} declares an XML entity, which no spreadsheet does. Save it again")

    def _too_large(self, what: str) -> Unreadable:
        return Unreadable(f"whose {self._name} has {what}, the most that Baton reads")
