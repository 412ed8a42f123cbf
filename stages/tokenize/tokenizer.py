"""Training a byte-level BPE tokenizer or adopting one, and encoding text with it."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from pipeline.core.files import DataFile
from pipeline.data.chat_template import EOS, PAD, TURN_TOKENS, TURNS
from pipeline.data.layouts import read_rows
from pipeline.data.stats import DataStats
from pipeline.store.folders import load_error, trust_remote_code

_SAMPLED_FILES = 256

# Unicode's White_Space, which is what `\s` means to `tokenizers`. To Python it means four characters more.
SPACE = r"\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_WORD = re.compile(f"[{SPACE}]*+[^{SPACE}]++|[{SPACE}]++")
# About 50 MB. Common words come early, so a full cache just takes no more.
_CACHED_WORDS, _LONGEST_CACHED = 2**18, 40


def sample(files: Sequence[DataFile], size: int) -> Iterator[str]:
    """About `size` characters, from the starts of files all across the corpus."""
    chosen = sorted(files[:: len(files) // _SAMPLED_FILES + 1], key=lambda file: file.size)
    for index, file in enumerate(chosen):
        # What the smaller files could not supply goes to the larger.
        allowed = size // (len(chosen) - index)
        for document in read_rows([file], "text", DataStats()):
            yield (text := document.text[:allowed])
            allowed, size = allowed - len(text), size - len(text)
            if allowed <= 0:
                break


def train_tokenizer(texts: Iterator[str], vocab_size: int) -> Any:
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[EOS, PAD, *TURN_TOKENS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token=EOS, pad_token=PAD, extra_special_tokens=TURN_TOKENS, chat_template=TURNS
    )


def adopt_tokenizer(folder: Path) -> Any:
    """Its ids stay as they are, and whatever it lacks comes after them."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code())
    except (OSError, ValueError) as error:
        raise load_error("a tokenizer", folder, error) from None
    lacking = {name: token for name, token in (("eos_token", EOS), ("pad_token", PAD)) if not getattr(tokenizer, name)}
    tokenizer.add_special_tokens(lacking)
    if not tokenizer.chat_template:
        tokenizer.add_tokens(TURN_TOKENS, special_tokens=True)
        tokenizer.chat_template = TURNS
    return tokenizer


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
