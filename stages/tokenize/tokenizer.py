"""Trains a byte-level BPE tokenizer or loads an existing one, and encodes text with it."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from pipeline.data.default_templates import EOS, PAD, PLAIN_CHAT_TEMPLATE, TURN_TOKENS
from pipeline.data.filters import FilterChain
from pipeline.data.layouts import read_outcomes
from pipeline.io.files import DataFile
from pipeline.store.folders import load_error, trust_remote_code

_MIN_SAMPLED_FILES = 256
# GPT-2's pre-tokenizer regex, except that combining marks, such as Hindi's vowel signs, are part of a word.
_PRE_TOKEN = r"'s|'t|'re|'ve|'m|'ll|'d| ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"

# Unicode's White_Space, which is what `\s` matches in `tokenizers`. Python's `\s` matches four more characters.
SPACE = r"\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_WORD = re.compile(f"[{SPACE}]*+[^{SPACE}]++|[{SPACE}]++")
# The word cache takes about 50 MB. Common words appear early, so a full cache stops growing instead of evicting.
_CACHED_WORDS = 2**18
_LONGEST_CACHED = 40


def sample_text(files: Sequence[DataFile], size: int, filters: Sequence[FilterChain] = ()) -> Iterator[str]:
    """Yield about `size` characters of tokenizer training text, from the starts of files spread across the corpus."""
    needed = math.ceil(len(files) * size / max(1, sum(file.size for file in files)))
    chosen = sorted(files[:: max(1, len(files) // max(needed, _MIN_SAMPLED_FILES))], key=lambda file: file.size)
    for index, file in enumerate(chosen):
        # The budget that smaller files leave unused goes to the larger ones.
        budget = size // (len(chosen) - index)
        for outcome in read_outcomes(file, "text"):
            filtered = filters[file.source](outcome) if filters else outcome
            if not filtered.kept:
                continue
            text = filtered.result.text[:budget]
            yield text
            budget -= len(text)
            size -= len(text)
            if budget <= 0:
                break


def _pre_tokenizer() -> Any:
    split = pre_tokenizers.Split(Regex(_PRE_TOKEN), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def train_tokenizer(texts: Iterator[str], vocab_size: int) -> Any:
    """Train a byte-level BPE tokenizer, with Baton's special tokens and default chat template."""
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = _pre_tokenizer()
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[EOS, PAD, *TURN_TOKENS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        eos_token=EOS,
        pad_token=PAD,
        extra_special_tokens=TURN_TOKENS,
        chat_template=PLAIN_CHAT_TEMPLATE,
    )


def load_and_extend_tokenizer(folder: Path) -> Any:
    """Load a tokenizer, and add EOS, a pad token and a chat template if it lacks them. Existing ids do not change."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code())
    except (OSError, ValueError) as error:
        raise load_error("a tokenizer", folder, error) from None
    missing = {name: token for name, token in (("eos_token", EOS), ("pad_token", PAD)) if not getattr(tokenizer, name)}
    tokenizer.add_special_tokens(missing)
    if not tokenizer.chat_template:
        tokenizer.add_tokens(TURN_TOKENS, special_tokens=True)
        tokenizer.chat_template = PLAIN_CHAT_TEMPLATE
    return tokenizer


def encodes_word_by_word(tokenizer: Tokenizer) -> bool:
    """Whether encoding each word separately, with its leading whitespace, gives the same ids as encoding the text.

    GPT-2's pre-tokenizer regex, like Baton's, ends a pre-token wherever whitespace begins, never looks behind, and
    looks ahead only from inside whitespace. BPE sees one pre-token at a time. So this holds unless another step edits
    or splits text.
    """
    config = json.loads(tokenizer.to_str())
    pre_tokenizer = config["pre_tokenizer"] or {}
    is_gpt2s = pre_tokenizer.items() >= {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False}.items()
    return (
        (is_gpt2s or pre_tokenizer == json.loads(_pre_tokenizer().__getstate__()))
        and not config["normalizer"]
        and not config["model"].get("dropout")
        and all(token["special"] for token in config["added_tokens"])
    )


class _WordCache(dict[str, bytes]):
    """Maps a word to its encoded ids, computing them on a miss."""

    def __init__(self, encode: Callable[[str], bytes]) -> None:
        self._encode = encode

    def __missing__(self, word: str) -> bytes:
        ids = self._encode(word)
        if len(self) < _CACHED_WORDS and len(word) <= _LONGEST_CACHED:
            self[word] = ids
        return ids


@lru_cache(maxsize=1)
def encoder(path: Path, dtype: np.dtype) -> Callable[[str], bytes]:
    """Return a function from text to token ids as stored bytes. A process reuses it, and its cache, across tasks."""
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # Despite the name, this treats spelled-out special tokens as plain text.

    def encode(text: str) -> bytes:
        return np.array(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids, dtype).tobytes()

    if not encodes_word_by_word(tokenizer):
        return encode
    look_up = _WordCache(encode).__getitem__
    return lambda text: b"".join(map(look_up, _WORD.findall(text)))
