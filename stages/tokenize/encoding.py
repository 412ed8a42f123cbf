"""Text to ids, with a cache of encoded words where that cannot change them."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

# Unicode's White_Space, which is what `\s` means to `tokenizers`. To Python it means four characters more.
SPACE = r"\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_WORD = re.compile(f"[{SPACE}]*+[^{SPACE}]++|[{SPACE}]++")
# About 50 MB. Common words come early, so a full cache just takes no more.
_CACHED_WORDS, _LONGEST_CACHED = 2**18, 40


def encodes_word_by_word(tokenizer: Tokenizer) -> bool:
    """Whether a text's ids are those of its words, each with the white space before it.

    GPT-2's pattern ends a piece wherever white space begins, never looks behind, and looks ahead only from inside white
    space. The model sees one piece at a time. So it holds unless something else edits or splits the text.
    """
    parts = json.loads(tokenizer.to_str())
    splitter = parts["pre_tokenizer"] or {}
    return (
        (splitter.get("type"), splitter.get("use_regex"), splitter.get("add_prefix_space"))
        == ("ByteLevel", True, False)
        and not parts["normalizer"]
        and not parts["model"].get("dropout")
        and all(token["special"] for token in parts["added_tokens"])
    )


class _Words(dict[str, bytes]):
    def __init__(self, encode: Callable[[str], bytes]) -> None:
        self._encode = encode

    def __missing__(self, word: str) -> bytes:
        ids = self._encode(word)
        if len(self) < _CACHED_WORDS and len(word) <= _LONGEST_CACHED:
            self[word] = ids
        return ids


@lru_cache(maxsize=1)
def encoder(path: Path, dtype: np.dtype) -> Callable[[str], bytes]:
    """Gives a text's ids as they are stored. A process keeps it, and its words, from one task to the next."""
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # Despite its name: a document that spells one out stays text.

    def whole(text: str) -> bytes:
        return np.array(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids, dtype).tobytes()

    if not encodes_word_by_word(tokenizer):
        return whole
    look_up = _Words(whole).__getitem__
    return lambda text: b"".join(map(look_up, _WORD.findall(text)))
