"""Turning an example into bytes and back, as MessagePack. Unlike a pickle, the bytes cannot name code to run."""

import sys
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgpack
import numpy as np

from pipeline.core.errors import UsageError

_EXTENSION = 0  # MessagePack's code for what it has no type for, which is stored as [tag, content].
# A row's columns may hold these. Each has its functions to and from a plain value. A subclass comes before its base.
_VALUE_TYPES: dict[type, tuple[Any, Any]] = {
    datetime: (datetime.isoformat, datetime.fromisoformat),
    date: (date.isoformat, date.fromisoformat),
    time: (time.isoformat, time.fromisoformat),
    timedelta: (lambda span: [span.days, span.seconds, span.microseconds], lambda parts: timedelta(*parts)),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    int: (hex, lambda text: int(text, 16)),  # Beyond 64 bits.
    **{container: (list, container) for container in (tuple, set, frozenset, list)},
    dict: (dict, dict),
    str: (str.__str__, str),
    float: (float, float),
}
_DECODERS = {kind.__name__: decode for kind, (_, decode) in _VALUE_TYPES.items()}


def serialize(example: Any) -> bytes:
    return msgpack.packb(example, default=_encode, strict_types=True, unicode_errors="surrogatepass")


def deserialize(content: bytes) -> Any:
    return msgpack.unpackb(content, ext_hook=_decode, strict_map_key=False, unicode_errors="surrogatepass")


def _encode(value: Any) -> msgpack.ExtType:
    return msgpack.ExtType(_EXTENSION, serialize(_tagged(value)))


def _tagged(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray | np.generic):
        return ["ndarray", [value.dtype.str, list(value.shape), value.tobytes()]]
    if is_dataclass(value):
        values = {field.name: getattr(value, field.name) for field in fields(value)}
        return ["dataclass", [type(value).__module__, type(value).__name__, values]]
    for kind, (encode, _) in _VALUE_TYPES.items():
        if isinstance(value, kind):
            return [kind.__name__, encode(value)]
    raise UsageError(f"A row holds {value!r:.80}, and Baton cannot keep a {type(value).__name__}. Store it as text.")


def _decode(code: int, packed: bytes) -> Any:
    tag, content = deserialize(packed)
    if tag == "ndarray":
        dtype, shape, buffer = content
        return np.frombuffer(buffer, dtype).reshape(shape).copy()[()]
    if tag == "dataclass":
        return _instance(*content)
    return _DECODERS[tag](content)


def _instance(module: str, name: str, values: dict[str, Any]) -> Any:
    """Fill in a dataclass of a module that is already imported. None of its code runs."""
    kind = vars(sys.modules[module])[name]
    if not (isinstance(kind, type) and is_dataclass(kind)):
        raise ValueError(f"{module}.{name} is not a dataclass")
    instance = object.__new__(kind)
    vars(instance).update(values)
    return instance
