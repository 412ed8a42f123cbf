"""Passing a record that holds secrets to a Ray job.

Others may read the store, and Ray shows a job's environment to all who can list jobs. So the store gets the record
encrypted, and the job's environment gets the key. Neither tells anything without the other.
"""

import os
from typing import TypeVar

from cryptography.fernet import Fernet

from pipeline.core.secrets import redacted
from pipeline.io.paths import AnyPath
from pipeline.store.records import Record

R = TypeVar("R", bound=Record)

_KEY_VARIABLE = "BATON_SUBMISSION_KEY"


class _Encrypted(Record):
    ciphertext: str


def create_for_job(record: Record, path: AnyPath) -> dict[str, str]:
    """Write the record, and return the environment variables that a job needs to read it."""
    content = record.model_dump(mode="json")
    if redacted(content) == content:
        record.create(path)
        return {}
    key = Fernet.generate_key()
    ciphertext = Fernet(key).encrypt(record.model_dump_json().encode())
    _Encrypted(ciphertext=ciphertext.decode()).create(path)
    return {_KEY_VARIABLE: key.decode()}


def read_in_job(record_class: type[R], path: AnyPath) -> R | None:
    key = os.environ.get(_KEY_VARIABLE)
    if not key:
        return record_class.read(path)
    encrypted = _Encrypted.read(path)
    return record_class.model_validate_json(Fernet(key).decrypt(encrypted.ciphertext)) if encrypted else None
