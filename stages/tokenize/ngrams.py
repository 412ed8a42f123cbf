"""Hashes of word n-grams, which ignore case, punctuation, layout and Unicode form. They are alike in every process."""

import re
import unicodedata
import zlib
from collections.abc import Iterator

import numpy as np

# Chinese, Japanese and Thai are written without spaces, so each of their characters counts as a word.
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# `\w` leaves out combining marks, such as the vowel signs of Indic scripts.
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])+")
_VOWEL_MARKS = re.compile(r"[\u0591-\u05bd\u05bf-\u05c7\u064b-\u065f\u0670]")  # Optional in Hebrew and Arabic.
# About how many characters make a word of Thai, of kana and of Han.
_CHARACTERS_PER_WORD = {r"[\u0e00-\u0e7f]": 4, r"[\u3040-\u30ff]": 2.5, r"[\u3400-\u9fff]": 1.5}
# A table for `bytes.translate`, which lowers a word's characters, and turns any other into a space.
_ASCII_WORDS = re.sub(rb"\W", b" ", bytes(range(256)).lower())
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SHIFT = np.uint64(29)


def word_hashes(text: str) -> np.ndarray:
    if text.isascii():  # The same words, several times sooner.
        words = text.encode().translate(_ASCII_WORDS).split()
    else:
        folded = unicodedata.normalize("NFKC", text.replace("\N{SOFT HYPHEN}", "")).lower()
        words = " ".join(_WORD.findall(_VOWEL_MARKS.sub("", folded))).encode().split()
    return np.fromiter(map(zlib.crc32, words), np.uint64, len(words))


def hashes_per_word(text: str, hashes: int) -> float:
    """How many of a text's `word_hashes` make up a real word. It is 1 in scripts with spaces."""
    text = unicodedata.normalize("NFKC", text)
    extra = sum(len(re.findall(script, text)) * (1 - 1 / length) for script, length in _CHARACTERS_PER_WORD.items())
    return hashes / (hashes - extra) if extra else 1


def mixed(hashes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Extend each hash by one value."""
    product = (hashes + values) * _MULTIPLIER
    return product ^ (product >> _SHIFT)


def ngrams_up_to(words: np.ndarray, longest: int) -> Iterator[np.ndarray]:
    """Yield the hashes of the 1-grams, then of the 2-grams, and so on, for as long as there are any."""
    hashes = np.zeros(len(words) + 1, np.uint64)
    for n in range(min(longest, len(words))):
        hashes = mixed(hashes[:-1], words[n:])
        yield hashes


def ngrams(words: np.ndarray, n: int) -> np.ndarray:
    """The hashes of the n-grams. A shorter text is one gram."""
    by_length = list(ngrams_up_to(words, n))
    return by_length[-1] if by_length else words
