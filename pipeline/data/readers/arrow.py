"""Reads Parquet and Arrow files with pyarrow, a few hundred rows at a time."""

import json
from collections.abc import Iterator
from typing import Any, BinaryIO

from pipeline.core import limits
from pipeline.core.limits import Unreadable
from pipeline.io.files import DataFile
from pipeline.io.text import decompressed

_BATCH_ROWS = 256
# Arrow pads an object with nulls for the keys of the others in its column. Under these keys, they would be trained on.
_UNPADDED = ("arguments", "tools", "functions", "tool_calls")


def arrow_records(raw: BinaryIO, file: DataFile) -> Iterator[tuple[str, Any]]:
    """Yield (location, record)."""
    import pyarrow as pa

    number = 0
    try:
        for batch in _batches(decompressed(raw), file):
            _check_row_sizes(batch, first_number=number + 1)
            to_restore = [column for column in batch.schema if _needs_restoring(column.name, column.type)]
            for record in batch.to_pylist():
                for column in to_restore:
                    record[column.name] = _restore(record[column.name], column.type, column.name.lower() in _UNPADDED)
                number += 1
                yield f"row {number}", record
    except MemoryError:  # Arrow's is also an ArrowException, but the file is valid.
        raise
    except (pa.ArrowException, UnicodeDecodeError, json.JSONDecodeError) as error:
        raise Unreadable(f"which is not a valid {file.container} file ({error})") from None


def _batches(stream: Any, file: DataFile) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if file.container == "parquet":
        batches = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False).iter_batches(_BATCH_ROWS)
    elif stream.peek(6).startswith(b"ARROW1"):
        reader = pa.ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(stream)
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            yield batch.slice(start, _BATCH_ROWS)


def _check_row_sizes(batch: Any, first_number: int) -> None:
    if batch.nbytes <= limits.ROW_CHARACTERS:
        return
    for index in range(len(batch)):
        if batch.slice(index, 1).nbytes > 4 * limits.ROW_CHARACTERS:
            raise limits.too_long(first_number + index, "row")


def _needs_restoring(name: str, arrow_type: Any) -> bool:
    return any(word in f"{name.lower()} {arrow_type}" for word in ("arrow.json", *_UNPADDED))


def _restore(value: Any, arrow_type: Any, unpad: bool) -> Any:
    """Undo how Arrow stores objects whose keys differ: as JSON, which `datasets` chooses, or padded with nulls."""
    if isinstance(value, str) and getattr(arrow_type, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_restore(item, arrow_type.value_type, unpad) for item in value]
    if isinstance(value, dict) and hasattr(arrow_type, "field"):
        kept = ((key, item) for key, item in value.items() if item is not None or not unpad)
        return {key: _restore(item, arrow_type.field(key).type, unpad or key in _UNPADDED) for key, item in kept}
    return value
