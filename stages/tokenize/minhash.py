"""Near-duplicates, by MinHash with locality-sensitive hashing (Broder, 1997).

A document's signature is the minimum of each of 128 hash functions over its word 3-grams. Two signatures agree in a
place with a probability equal to the documents' Jaccard similarity. Documents that agree in a whole band of 4 places
are candidates. Boilerplate makes many of those, so each is checked against a sketch: two bits of all 128 places.

Each shard has a file of its documents' bands, sorted by key. A task compares one range of keys across all shards.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pipeline.core.rng import seed_of
from stages.tokenize.ngrams import mixed, ngrams, word_hashes

THRESHOLD = 0.6  # The Jaccard similarity from which two documents are near-duplicates.
BANDS = 32
KEY_RANGES = 2**12

_SHINGLE_WORDS = 3
_ROWS = 4  # The places in a band.
_SHINGLES_AT_ONCE = 2**10
_MULTIPLIERS = np.array([seed_of(("minhash", n)) % 2**32 | 1 for n in range(BANDS * _ROWS)], np.uint32)
_BAND = np.dtype([("key", "<u8"), ("document", "<u8"), ("sketch", "<u8", 4)])
_LOW_BITS = np.uint64(0x5555555555555555)


def bands_of(text: str, document: int) -> np.ndarray:
    """One record for each band of the text's signature, or none if it has no words."""
    shingles = (ngrams(word_hashes(text), _SHINGLE_WORDS) >> np.uint64(32)).astype(np.uint32)
    if not len(shingles):
        return np.zeros(0, _BAND)
    chunks = (shingles[start : start + _SHINGLES_AT_ONCE] for start in range(0, len(shingles), _SHINGLES_AT_ONCE))
    signature = np.minimum.reduce([np.multiply.outer(chunk, _MULTIPLIERS).min(0) for chunk in chunks]).astype(np.uint64)
    keys = np.arange(BANDS, dtype=np.uint64) << np.uint64(32)
    for row in signature.reshape(_ROWS, BANDS):
        keys = mixed(keys, row)
    bands = np.zeros(BANDS, _BAND)
    bands["key"] = keys
    bands["document"] = document
    # A minimum's high bits are mostly zero, so the sketch takes two bits of its hash.
    bits = mixed(signature, signature)[:, None] >> np.array([63, 62], np.uint64) & np.uint64(1)
    bands["sketch"] = np.packbits(bits.astype(bool)).view("<u8")
    return bands


def write_bands(path: Path, bands: Sequence[np.ndarray]) -> None:
    """Write the records in order of key, after a table of where each range of keys begins."""
    records = np.concatenate([np.zeros(0, _BAND), *bands])
    records = records[np.argsort(records["key"], kind="stable")]
    offsets = np.searchsorted(records["key"] // np.uint64(2**64 // KEY_RANGES), np.arange(KEY_RANGES + 1))
    with path.open("wb") as file:  # Not by `tofile`, whose error for a full disk has no errno.
        file.write(offsets.astype("<u8").tobytes())
        file.write(records.tobytes())


def read_bands(file: BinaryIO, ranges: range, first_document: int) -> np.ndarray:
    """Read the records in these ranges of keys, and number their documents from `first_document`."""
    offsets = np.frombuffer(file.read(8 * (KEY_RANGES + 1)), "<u8")
    start = int(offsets[ranges.start])
    end = int(offsets[ranges.stop])
    records = np.fromfile(file, _BAND, end - start, offset=start * _BAND.itemsize)
    records["document"] += np.uint64(first_document)
    return records


def later_copies(records: np.ndarray) -> np.ndarray:
    """The documents that are similar to the first, or the previous, of those with which they share a band."""
    order = np.lexsort((records["document"], records["key"]))
    keys = records["key"][order]
    later = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    sketches = records["sketch"][order[later]]
    first = records["sketch"][order[np.searchsorted(keys, keys[later])]]
    previous = records["sketch"][order[later - 1]]
    similarity = np.maximum(_similarity(sketches, first), _similarity(sketches, previous))
    return np.unique(records["document"][order[later[similarity >= THRESHOLD]]])


def _similarity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Estimate the Jaccard similarity. Where signatures differ, their two bits still agree a quarter of the time."""
    differences = first ^ second
    differing = np.bitwise_count((differences | differences >> np.uint64(1)) & _LOW_BITS).sum(1)
    return 1 - differing / (0.75 * BANDS * _ROWS)
