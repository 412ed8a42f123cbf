"""Training a byte-level BPE, or taking an existing tokenizer, and giving it a chat template."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from pipeline.core.files import DataFile
from pipeline.data.chat_template import EOS, PAD, TURN_TOKENS, TURNS
from pipeline.data.layouts import read_rows
from pipeline.data.stats import DataStats
from pipeline.models.trust import load_error, trust_remote_code

_SAMPLED_FILES = 256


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
